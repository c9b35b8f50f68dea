"""Tensors as the Open Inference Protocol writes them: in JSON, or in Triton's binary extension."""

import math
import struct
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from ortserve.bundle.manifest import TensorSpec
from ortserve.config.fields import WHOLE
from ortserve.errors import InvalidInputError, MalformedBodyError, quoted
from ortserve.tasks.common.arrays import checked_array
from ortserve.tasks.common.signature import BYTES
from ortserve.web.json_body import unsupported

_LENGTH = struct.Struct("<I")


class InputParameters(BaseModel, strict=True, extra="allow"):
    binary_data_size: NonNegativeInt | None = None
    shared_memory_region: Annotated[None, unsupported()] = Field(None, description="Not supported.")


class InputTensor(BaseModel, strict=True):
    name: str
    shape: Annotated[list[Annotated[PositiveInt, WHOLE]], Field(max_length=32)]
    datatype: str
    parameters: InputParameters | None = None
    data: Any = None

    @property
    def binary_size(self) -> int | None:
        return self.parameters.binary_data_size if self.parameters else None


def datatype(dtype: str) -> str:
    return "BYTES" if dtype == BYTES else dtype.upper().replace("FLOAT", "FP")


def read_tensor(tensor: InputTensor, raw: memoryview | None, spec: TensorSpec) -> NDArray[Any]:
    """The elements of a BYTES tensor are strings or bytes."""
    name = tensor.name
    count = math.prod(tensor.shape)
    dtype = spec.dtype
    if tensor.datatype != datatype(dtype):
        raise InvalidInputError(f"{name} must have the datatype {datatype(dtype)}, not {quoted(tensor.datatype)}")
    if (raw is None) == (tensor.data is None):
        raise InvalidInputError(
            f"{name} needs either `data` or parameters.binary_data_size; in gRPC, contents or raw_input_contents"
        )
    if dtype == BYTES:
        elements = _json_elements(tensor) if raw is None else _binary_elements(name, raw, count)
        return np.array(elements, BYTES).reshape(tensor.shape)
    if raw is None:
        is_nested = _is_list(tensor.data) and len(tensor.data) and _is_list(tensor.data[0])
        as_sent = spec.model_copy(update={"shape": tuple(tensor.shape) if is_nested else (count,)})
        return checked_array(tensor.data, as_sent).reshape(tensor.shape)
    if len(raw) != (needed := count * np.dtype(dtype).itemsize):
        raise InvalidInputError(f"{name} has {len(raw)} bytes, and its shape needs {needed}")
    array = np.frombuffer(raw, np.uint8) != 0 if dtype == "bool" else np.frombuffer(raw, dtype)
    return array.reshape(tensor.shape)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | np.ndarray)


def _json_elements(tensor: InputTensor) -> list[str | bytes]:
    """The strings of a BYTES tensor, whose `data` may be flat, or nested as the shape says."""
    elements = tensor.data if isinstance(tensor.data, list) else []
    for size in (*tensor.shape[1:], 1):
        if all(isinstance(each, list) and len(each) == size for each in elements):
            elements = [element for each in elements for element in each]
    count = math.prod(tensor.shape)
    if len(elements) != count or not all(isinstance(element, str | bytes) for element in elements):
        raise InvalidInputError(f"{tensor.name}: data must be {count} strings")
    return elements


def _binary_elements(name: str, raw: memoryview, count: int) -> list[bytes]:
    elements: list[bytes] = []
    end = 0
    while len(elements) < count and end + _LENGTH.size <= len(raw):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(raw, end)[0]
        elements.append(bytes(raw[start:end]))
    if len(elements) != count or end != len(raw):
        raise MalformedBodyError(f"{name} is not {count} elements, each a 4-byte length and then that many bytes")
    return elements


def write_tensor(name: str, array: NDArray[Any], binary: bool) -> tuple[dict[str, Any], bytes]:
    """The tensor's entry in the response, and the bytes that follow the JSON."""
    entry: dict[str, Any] = {"name": name, "datatype": datatype(array.dtype.name), "shape": array.shape}
    if not binary:
        return entry | {"data": array.ravel().tolist() if array.dtype == BYTES else array.ravel()}, b""
    raw = raw_contents(array)
    return entry | {"parameters": {"binary_data_size": len(raw)}}, raw


def raw_contents(array: NDArray[Any]) -> bytes:
    if array.dtype == BYTES:
        return b"".join(_LENGTH.pack(len(element)) + element for element in map(str.encode, array.ravel()))
    return array.tobytes()
