"""A Hugging Face folder: finds its task and hands it to that task's loader."""

import json
from pathlib import Path
from typing import Any

import transformers

from ortserve.bundle.manifest import InputSpec, Interface
from ortserve.child import Progress
from ortserve.config.source import Source
from ortserve.convert.sources import image_models, text_models
from ortserve.convert.sources.original import LoadedModel
from ortserve.convert.sources.pretrained import load_pretrained, read_config
from ortserve.convert.sources.torch_original import TorchOriginal
from ortserve.errors import OrtserveError, SourceError, first_line

_TASK_OF_HEAD = {
    "ForSequenceClassification": "text-classification",
    "ForImageClassification": "image-classification",
    "ForQuestionAnswering": "question-answering",
    "ForTokenClassification": "token-classification",
}


def load(source: Source, folder: Path, progress: Progress) -> LoadedModel:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    loaders = {
        "text-classification": text_models.load_classifier,
        "embedding": text_models.load_embedder,
        "image-classification": image_models.load_classifier,
        "question-answering": text_models.load_answerer,
        "token-classification": text_models.load_token_classifier,
        "tensor": _load_tensor_model,
    }
    try:
        return loaders[source.task or _infer_task(source)](source, folder)
    except OrtserveError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error) and not source.trust_remote_code:
            raise SourceError(
                "this model needs its own Python code, which was not run; "
                "read that code, then allow it with `trust_remote_code: true` in model.yaml"
            ) from error
        raise SourceError(f"transformers cannot load it: {first_line(error)}") from error


def _infer_task(source: Source) -> str:
    if (source.path / "modules.json").exists():
        settings = source.path / "config_sentence_transformers.json"
        kind = json.loads(settings.read_bytes()).get("model_type") if settings.exists() else None
        if kind != "CrossEncoder":
            return "embedding"
    architecture = (read_config(source).architectures or [""])[0]
    return next((task for head, task in _TASK_OF_HEAD.items() if head in architecture), "tensor")


def _load_tensor_model(source: Source, folder: Path) -> LoadedModel:
    config = read_config(source)
    own_class = getattr(transformers, (config.architectures or [""])[0], None)
    has_code = source.trust_remote_code and getattr(config, "auto_map", None)
    model = load_pretrained(transformers.AutoModel if has_code or not own_class else own_class, source)
    side = getattr(config, "image_size", -1)
    sides = tuple(side) if isinstance(side, list | tuple) else (side, side)
    inputs = {
        "input_ids": {"input_ids": ("int64", (-1,)), "attention_mask": ("int64", (-1,))},
        "pixel_values": {"pixel_values": ("float32", (getattr(config, "num_channels", 3), *sides))},
        "input_values": {"input_values": ("float32", (-1,))},
    }.get(model.main_input_name)
    if inputs is None or config.is_encoder_decoder:
        raise SourceError(f"cannot tell the inputs of {type(model).__name__}; wrap it in a `model.py:build` source")
    specs = tuple(InputSpec(name=name, dtype=dtype, shape=shape) for name, (dtype, shape) in inputs.items())
    return LoadedModel(TorchOriginal(model, _all_outputs), Interface(task="tensor", inputs=specs))


def _all_outputs(model: Any, inputs: dict[str, Any]) -> Any:
    return dict(model(**inputs, return_dict=True))
