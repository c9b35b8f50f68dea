"""A model in Triton's layout: `<number>/model.onnx` or `model.pt` for each version, and maybe a config.pbtxt."""

import logging
import re
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, message_factory, text_format

from ortserve.config.source import is_torchscript
from ortserve.errors import ConfigError

log = logging.getLogger(__name__)

TRITON_CONFIG = "config.pbtxt"
VERSION_FOLDER = re.compile(r"0|[1-9][0-9]*")  # Triton ignores a name with a leading zero
MODEL_FILES = ("model.onnx", "model.pt")
_POSITION = re.compile(r".*__(\d{1,3})")  # as in INPUT__0

# The fields of Triton's ModelConfig that decide which files answer, and how.
_SCHEMA = """
name: "triton.proto"
message_type {
  name: "Model"
  field { name: "version_policy" number: 1 type_name: "Policy" }
  field { name: "default_model_filename" number: 2 type: TYPE_STRING }
  field { name: "sequence_batching" number: 3 type_name: "Empty" }
  field { name: "input" number: 4 label: LABEL_REPEATED type_name: "Tensor" }
  field { name: "output" number: 5 label: LABEL_REPEATED type_name: "Tensor" }
  field { name: "max_batch_size" number: 6 type: TYPE_INT32 }
}
message_type {
  name: "Policy"
  field { name: "latest" number: 1 type_name: "Latest" }
  field { name: "all" number: 2 type_name: "Empty" }
  field { name: "specific" number: 3 type_name: "Specific" }
}
message_type { name: "Latest" field { name: "num_versions" number: 1 type: TYPE_UINT32 } }
message_type { name: "Specific" field { name: "versions" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Tensor"
  field { name: "reshape" number: 1 type_name: "Empty" }
  field { name: "name" number: 2 type: TYPE_STRING }
  field { name: "data_type" number: 3 type: TYPE_ENUM type_name: "DataType" }
  field { name: "dims" number: 4 label: LABEL_REPEATED type: TYPE_INT64 }
}
message_type { name: "Empty" }
"""
_DATA_TYPES = (
    *("INVALID", "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"),
    *("FP16", "FP32", "FP64", "STRING", "BF16"),
)


def with_triton_keys(folder: Path, written: dict[str, Any]) -> dict[str, Any]:
    """Adds the keys that Triton's files imply to those that are `written` in a model.yaml."""
    config = _read_config(folder / TRITON_CONFIG)
    keys = written | {"versions": _versions(folder, config)}
    own = {str(key).lower(): key for key in written}
    if "image" not in own:
        for version in keys["versions"].values():
            if is_torchscript(folder / version["source"]):
                version |= {key: value for key, value in _tensor_keys(config).items() if value and key not in own}
    # With `image`, the server prepares the tensors itself, and so knows that the first axis counts images.
    if _is_unbatched(config) and "image" not in own:
        batching = keys.pop(own.get("batching", ""), None) or {}
        is_open = isinstance(batching, dict) and "enabled" not in map(str.lower, batching)
        keys["batching"] = batching | {"enabled": False} if is_open else batching
    return keys


def _tensor_keys(config: Any) -> dict[str, Any]:
    """`inputs` and `outputs`, which a TorchScript file lacks. A name such as OUTPUT__1 gives a tensor's position."""

    def by_position(tensors: Any) -> dict[int, Any]:
        matches = [_POSITION.fullmatch(each.name) for each in tensors]
        positions = [int(match[1]) for match in matches if match] if all(matches) else range(len(matches))
        return dict(sorted(zip(positions, tensors, strict=True), key=itemgetter(0)))

    inputs = {
        each.name: {"dtype": _DATA_TYPES[each.data_type].lower().replace("fp", "float"), "shape": list(each.dims)}
        for each in by_position(config.input).values()
    }
    names = {position: each.name for position, each in by_position(config.output).items()}
    return {"inputs": inputs, "outputs": [names.get(position, "") for position in range(max(names, default=-1) + 1)]}


def _is_unbatched(config: Any) -> bool:
    """max_batch_size defaults to 0, for no batching. Triton infers another only if the config lists no tensors."""
    return bool(not config.max_batch_size and (config.HasField("max_batch_size") or config.input or config.output))


def _versions(folder: Path, config: Any) -> dict[str, dict[str, Any]]:
    """The `versions` key. The highest version is first, so it takes the requests that pin none."""
    wanted = [config.default_model_filename] if config.default_model_filename else MODEL_FILES
    found = {each.name: each / name for each in _numbered(folder) for name in wanted[::-1] if (each / name).exists()}
    files = {name: file / MODEL_FILES[0] if file.is_dir() else file for name, file in found.items()}
    names = [name for name, file in files.items() if file.exists()]
    policy = config.version_policy
    if not names:
        raise ConfigError(f"{folder} has no file such as 1/{wanted[0]}")
    if policy.HasField("specific"):
        for number in set(policy.specific.versions) - set(map(int, names)):
            _warn_once(f"{folder} has no version {number}, which its version_policy names")
        names = [name for name in names if int(name) in policy.specific.versions]
    elif not policy.HasField("all"):
        names = names[: policy.latest.num_versions or 1]
    if not names:
        raise ConfigError(f"{folder} has no version that its version_policy selects")
    return {name: {"source": files[name].relative_to(folder).as_posix()} for name in names}


def _numbered(folder: Path) -> list[Path]:
    found = [child for child in folder.iterdir() if VERSION_FOLDER.fullmatch(child.name) and child.is_dir()]
    return sorted(found, key=lambda child: -int(child.name))


def _read_config(file: Path) -> Any:
    try:
        text = file.read_text("utf-8-sig") if file.exists() else ""
        # The format lets a list go without its colon, but the parser can skip an unknown field only with it.
        config = text_format.Parse(
            re.sub(r"\b(?<=\w)(?=(\s|#.*\n)*\[)", ":", text), _config_class()(), allow_unknown_field=True
        )
    except (OSError, ValueError, text_format.ParseError) as error:
        raise ConfigError(f"{file}: {error}") from error
    if config.HasField("version_policy") and not config.version_policy.ListFields():
        raise ConfigError(f"{file}: version_policy must have `latest`, `all` or `specific`")
    if config.HasField("sequence_batching"):
        raise ConfigError(f"{file} has sequence_batching, and ortserve keeps no state between requests")
    if any(tensor.HasField("reshape") for tensor in (*config.input, *config.output)):
        raise ConfigError(f"{file} has `reshape`, and ortserve uses the graph's own shapes; remove it to accept those")
    return config


@cache
def _warn_once(message: str) -> None:
    """Logs each message only once, since --watch reads a config every second."""
    log.warning("%s", message)


@cache
def _config_class() -> Any:
    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    data_type = schema.enum_type.add(name="DataType")
    for number, name in enumerate(_DATA_TYPES):
        data_type.value.add(name=f"TYPE_{name}", number=number)
    return message_factory.GetMessages([schema])["Model"]
