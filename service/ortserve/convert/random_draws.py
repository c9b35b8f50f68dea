"""Python's and NumPy's random numbers, which a trace does not see and so would freeze."""

import pickle
import random
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn
from unittest import mock

import numpy as np

_DRAWS = {random: ("random", "uniform"), np.random: ("random", "rand", "uniform")}
# The special methods through which a model could use a number that it drew.
_USES = (
    *("bool", "float", "int", "index", "eq", "ne", "lt", "le", "gt", "ge"),
    *("hash", "repr", "format", "array", "getattr"),
)


def random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def ignores_its_draws(run: Callable[[], object]) -> bool:
    """Whether `run` never uses the random numbers that it draws, as with LayerDrop in eval mode."""
    uses: list[object] = []

    def use(*arguments: object) -> NoReturn:
        uses.append(arguments)  # in case the model catches the error
        raise TypeError("a random number was used")

    unusable = type("Unusable", (), {f"__{name}__": use for name in _USES})()
    thread = threading.get_ident()

    def draw(real: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return unusable if threading.get_ident() == thread else real(*arguments, **keywords)

    before = random_state()
    with ExitStack() as patches:
        for module, names in _DRAWS.items():
            for name in names:
                patches.enter_context(mock.patch.object(module, name, partial(draw, getattr(module, name))))
        try:
            run()
        except Exception:
            return False
    return not uses and random_state() == before
