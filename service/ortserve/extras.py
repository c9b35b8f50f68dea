"""Optional dependencies."""

from importlib.util import find_spec

from ortserve.errors import ConfigError

MAIN_EXTRAS = "one of the extras [openvino], [cuda], [webgpu] or [cpu]"  # each has ONNX Runtime and PyTorch


def require_extra(extra: str, feature: str, *modules: str) -> None:
    try:
        is_installed = all(map(find_spec, modules))
    except ModuleNotFoundError:  # the package that one of them is in
        is_installed = False
    if not is_installed:
        raise ConfigError(f"{feature} needs packages that are not installed; install ortserve with the [{extra}] extra")
