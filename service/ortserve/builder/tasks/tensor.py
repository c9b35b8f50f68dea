"""Any other transformers model: its usual inputs in, and all its outputs out."""

from pathlib import Path
from typing import Any

import transformers

from ortserve.builder.originals.base import LoadedModel, require_weights, tensor_model
from ortserve.builder.originals.onnx_checkpoint import onnx_file_of
from ortserve.builder.originals.onnx_file import OnnxFile, load_tensor_model
from ortserve.builder.originals.pretrained import (
    Checkpoint,
    describe_checkpoint,
    load_pretrained,
    read_config,
)
from ortserve.builder.originals.torch_original import TorchOriginal
from ortserve.bundle.manifest import InputSpec
from ortserve.config.source import Source
from ortserve.errors import SourceError

# Some models with these heads, such as DETR and BART, are encoder-decoders too.
_ANSWER_IN_ONE_PASS = ("ForObjectDetection", "ForSegmentation", "ForSequenceClassification", "ForQuestionAnswering")
_OF_ANY_SIZE = ("ForSemanticSegmentation",)  # their image_size is only that of the backbone's pre-training


def fits(checkpoint: Checkpoint) -> bool:
    return False  # this task is the fallback for a model that fits no other


def load(source: Source, folder: Path) -> LoadedModel:
    if file := onnx_file_of(source.path):
        require_weights(source)
        return load_tensor_model(OnnxFile(file), source)
    config = read_config(source)
    if config.is_encoder_decoder and not (config.architectures or [""])[0].endswith(_ANSWER_IN_ONE_PASS):
        raise SourceError(
            f"{(config.architectures or [config.model_type])[0]} is an encoder-decoder, whose answer is no tensor. "
            "Serve it with the task text-to-text, image-to-text or speech-recognition"
        )
    own_class = getattr(
        transformers, describe_checkpoint(source).architecture or (config.architectures or [""])[0], None
    )
    has_code = source.trust_remote_code and getattr(config, "auto_map", None)
    model = load_pretrained(transformers.AutoModel if has_code or not own_class else own_class, source)
    side = getattr(config, "image_size", -1) if not type(model).__name__.endswith(_OF_ANY_SIZE) else -1
    sides = tuple(side) if isinstance(side, list | tuple) else (side, side)
    inputs = {
        "input_ids": {"input_ids": ("int64", (-1,)), "attention_mask": ("int64", (-1,))},
        "pixel_values": {"pixel_values": ("float32", (getattr(config, "num_channels", 3), *sides))},
        "input_values": {"input_values": ("float32", (-1,))},
    }.get(model.main_input_name)
    if inputs is None:
        raise SourceError(
            f"no task fits {type(model).__name__}, and the shape of its input {model.main_input_name} is not known. To "
            "serve its raw tensors, return it from a `model.py:build` source, and declare its `inputs`"
        )
    specs = [InputSpec(name=name, dtype=dtype, shape=(-1, *shape)) for name, (dtype, shape) in inputs.items()]
    return tensor_model(source, TorchOriginal(model, _all_outputs), specs)


def _all_outputs(model: Any, inputs: dict[str, Any]) -> Any:
    return dict(model(**inputs, return_dict=True))
