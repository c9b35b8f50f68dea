"""Passes torch tensors to a session and back."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch.utils.dlpack import from_dlpack

from ortserve.runtime.session import Buffer, Session


def run_on_host(session: Session, names: Sequence[str], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    arrays = {name: _array(tensor) for name, tensor in zip(names, tensors, strict=True)}
    return list(map(torch.from_numpy, session.run(arrays).values()))


def _array(tensor: torch.Tensor) -> NDArray[Any]:
    try:
        return tensor.numpy()  # `force` dispatches four operators, which shows in a small model's latency
    except (RuntimeError, TypeError):  # it has a gradient, or is on another device
        return tensor.numpy(force=True)


def run_in_place(
    session: Session, names: Sequence[str], tensors: Sequence[torch.Tensor], device: torch.device
) -> list[torch.Tensor]:
    """Through IO binding: ONNX Runtime reads each tensor where it lies, and leaves the outputs on `device`."""
    dense = [tensor.detach().contiguous() for tensor in tensors]  # these must outlive the run
    buffers = {
        name: Buffer(x.device.type, x.device.index or 0, str(x.dtype).removeprefix("torch."), x.shape, x.data_ptr())
        for name, x in zip(names, dense, strict=True)
    }
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # ONNX Runtime has its own stream, which waits for no other
    outputs = session.run_bound(buffers, device.type, device.index or 0)
    # DLPack carries ONNX Runtime's booleans as bytes.
    return [from_dlpack(value).view(torch.bool) if flag else from_dlpack(value) for value, flag in outputs]
