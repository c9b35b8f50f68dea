"""Training on ONNX Runtime. The names in `__all__`, and those of `torch_ort`, are its whole public API."""

from ortserve.training.preparing import prepare
from ortserve.training.trainer import Trainer

__all__ = ["Trainer", "prepare"]
