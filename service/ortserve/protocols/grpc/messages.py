"""The messages of inference.proto.

They have a descriptor pool of their own. tritonclient and kserve both claim the same names in the usual one, and a
hook may import either.
"""

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from ortserve.errors import MalformedBodyError

POOL = descriptor_pool.DescriptorPool()
POOL.Add(descriptor_pb2.FileDescriptorSet.FromString(Path(__file__).with_name("inference.binpb").read_bytes()).file[0])
SERVICE = POOL.FindServiceByName("inference.GRPCInferenceService")


def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"inference.{name}"))


def parsed(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise MalformedBodyError(f"the message is not a valid {kind.DESCRIPTOR.name}") from None
