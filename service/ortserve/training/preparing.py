"""`prepare`. Each source's libraries are imported only when it is used."""

import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

_LOSSES = ("cross_entropy", "bce_with_logits", "mse", "l1")
_GENERATED_NAME = re.compile(r"(val|onnx::\w+)_\d+")  # as torch.onnx.export calls a weight that it has transposed


def prepare(
    model: Any,
    folder: str | PathLike[str],
    inputs: Any,
    target: Any,
    *,
    loss: str | Callable[..., Any] = "cross_entropy",
    optimizer: str = "adamw",
    weight_decay: float = 0.01,
    frozen: Sequence[str] = (),
) -> None:
    """Writes the new `folder` that a `Trainer` steps, from an `nn.Module` or the path of an .onnx file.

    `inputs` and `target` are a real batch of at least two rows, on which the gradients are checked. `frozen` holds
    patterns such as `encoder.*`. For a module, `loss` may also be a function of its output and the target.
    """
    from ortserve.training.step_graph import OPTIMIZERS, write_folder

    is_file = isinstance(model, str | PathLike)
    loss = loss.lower() if isinstance(loss, str) else loss
    optimizer = optimizer.lower()
    if loss not in _LOSSES and (is_file or not callable(loss)):
        raise ValueError(f"loss must be one of {', '.join(_LOSSES)}; or for a PyTorch module, a function")
    if optimizer not in OPTIMIZERS:
        raise ValueError(f"optimizer must be {' or '.join(OPTIMIZERS)}, not {optimizer!r}")
    if Path(folder).exists() and any(Path(folder).iterdir()):
        raise FileExistsError(f"{folder} is not empty; name a new folder")
    arrays = (
        {name: np.asarray(each) for name, each in inputs.items()} if isinstance(inputs, Mapping) else np.asarray(inputs)
    )
    target = np.asarray(target)
    if not target.ndim or len(target) < 2:
        raise ValueError("the example batch needs at least two rows, or its size would be taken as fixed")
    if isinstance(loss, str):
        if loss == "cross_entropy" and target.dtype.kind not in "iu":
            raise ValueError(f"cross_entropy needs integer class numbers as the target, not {target.dtype}")
        target = target.astype(np.int64 if loss == "cross_entropy" else np.float32)

    def unfrozen(names: Sequence[str]) -> list[str]:
        kept = list(names)
        for pattern in [frozen] if isinstance(frozen, str) else frozen:
            if not any(fnmatchcase(name, pattern) for name in names):
                raise ValueError(f"frozen: {pattern!r} matches none of {', '.join(names[:20])}")
            kept = [name for name in kept if not fnmatchcase(name, pattern)]
        if not kept:
            raise ValueError("the model has no weight left to train")
        if frozen and (nameless := [name for name in kept if _GENERATED_NAME.fullmatch(name)]):
            raise ValueError(
                f"the exporter dropped the names of {len(nameless)} weights, such as {nameless[0]!r}, so `frozen` "
                "cannot tell whether they are meant; prepare the PyTorch module, or export it with optimize=False "
                "(do_constant_folding=False if dynamo=False)"
            )
        return kept

    if is_file:
        from ortserve.training.from_onnx import differentiate_file

        gradients = differentiate_file(Path(model), arrays, target, str(loss), unfrozen)
    else:
        from ortserve.training.from_torch import differentiate_module

        gradients = differentiate_module(model, arrays, target, loss, unfrozen)
    write_folder(gradients, Path(folder), optimizer, weight_decay)
