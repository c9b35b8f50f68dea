"""The `options` dict that gates and layers take."""

from collections.abc import Mapping
from typing import Any

Options = Mapping[str, Any] | None

# These worked around padded buffers, MPI and half-precision gates. There are none, so any value of theirs is met.
_WITHOUT_EFFECT = ("verbose", "fp16_mode", "enable_expert_weight_calculation_optimization", "imbalanced_input_support")
_REFUSED = {
    "deepspeed_zero_optimization": "needs DeepSpeed",
    "nvidia_apex_opt_level": "needs Apex",
    "enable_tutel_cumsum": "needs Tutel",
    "fsdp_zero_optimization": "needs FairScale",
    "enable_dynamic_capacity": "sizes a buffer that is gone (capacity_factor=None drops nothing)",
    "enable_base_layer_shuffling": "shuffles tokens between ranks",
}
_DEFAULTS = {"merged_experts": True, "checkpoint_experts": False}


def read_options(options: Options) -> dict[str, Any]:
    for key, value in (options or {}).items():
        if key in _REFUSED:
            if value.get("enabled", value.get("stage", value)) if isinstance(value, Mapping) else value:
                raise NotImplementedError(f"the option {key} {_REFUSED[key]}, and is not supported")
        elif key not in (*_DEFAULTS, *_WITHOUT_EFFECT):
            raise ValueError(f"there is no option {key!r}; there are {' and '.join(_DEFAULTS)}")
    return _DEFAULTS | dict(options or {})
