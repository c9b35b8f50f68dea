"""A wrapper that passes for the module inside it: the same parameters, state_dict keys, attributes and methods."""

from collections.abc import Callable
from typing import Any, Self, cast

from torch import nn

from ortserve.torch_internals import MODULE_COMPILED_CALL, MODULE_STATE_CONTAINERS


class Transparent(nn.Module):
    _ort_runner: Any

    def __init__(self, runner: Any) -> None:
        """`runner` holds the wrapper's own state, and the wrapped `.module`."""
        super().__init__()
        own = vars(self)
        del own["training"]
        # Sharing these gives the wrapper the module's parameters and state_dict keys, also inside a parent.
        own.update({name: vars(runner.module)[name] for name in MODULE_STATE_CONTAINERS})
        own["_ort_runner"] = runner

    @property
    def _modules(self) -> dict[str, nn.Module | None]:
        """Looked up on each access, since `del sequential[0]` gives the module a new dict."""
        return cast(nn.Module, self._ort_runner.module)._modules

    @_modules.setter
    def _modules(self, value: Any) -> None:
        vars(self)["_modules"] = value

    def __getattr__(self, name: str) -> Any:
        # Special names, such as __deepcopy__, would make the wrapper pass for the module.
        if name.startswith("__") or "_ort_runner" not in vars(self):
            raise AttributeError(name)
        return getattr(self._ort_runner.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name in ("forward", MODULE_COMPILED_CALL):
            vars(self)[name] = value
        else:
            setattr(self._ort_runner.module, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            del vars(self)[name]
        else:
            delattr(self._ort_runner.module, name)

    def __getitem__(self, key: Any) -> Any:
        return cast(Any, self._ort_runner.module)[key]

    def __len__(self) -> int:
        return len(cast(Any, self._ort_runner.module))

    def __bool__(self) -> bool:
        return True

    def train(self, mode: bool = True) -> Self:
        self._ort_runner.module.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._ort_runner.module.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._ort_runner.module._load_from_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        self._ort_runner.module._apply(fn, recurse)
        return self
