"""An embedding model that is only an ONNX file. Its graph usually stops before pooling, which is added here."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript.version_converter
import torch
from onnx_ir.passes.common import NameFixPass

from ortserve.builder.hub import NotOnHubError, download_settings
from ortserve.builder.originals.base import LoadedModel, Reference
from ortserve.builder.originals.onnx_file import OnnxOriginal
from ortserve.builder.originals.pretrained import read_json
from ortserve.builder.samples import evaluation_texts, probe_texts
from ortserve.builder.tasks._saved_model import has_saved_modules
from ortserve.builder.tasks._sentence_transformers import pooling_settings
from ortserve.builder.tasks._sides import unused_prompt_warnings
from ortserve.builder.tasks._text import TextModel
from ortserve.config.source import Source
from ortserve.errors import SourceError
from ortserve.graph.editing import Editor
from ortserve.tasks.common.sides import INPUT_TYPES

_OPSET = 18
_POOLED_OUTPUT = "sentence_embedding"
_ASK_FOR_POOLING = (
    "Set `pooling: cls` or `pooling: mean` in model.yaml, as the original model's card says; or put that model's "
    "modules.json and 1_Pooling/ beside it"
)


def load_onnx_embedder(source: Source, folder: Path) -> LoadedModel:
    text = TextModel.from_pretrained(None, source, folder)
    home = _settings_folder(source)
    stored = read_json(home / "config_sentence_transformers.json")
    text.prompts, text.default_prompt = text.configured_prompts(
        dict.fromkeys(INPUT_TYPES, "") | stored.get("prompts", {}), stored.get("default_prompt_name")
    )
    if not source.max_length:
        text.limit = min(text.limit, read_json(home / "sentence_bert_config.json").get("max_seq_length") or text.limit)
    is_pooled = _POOLED_OUTPUT in text.model.output_names
    modules = [] if is_pooled else _pooling_modules(home, text, source)

    def encode(value: str, prompt_name: str | None = None) -> Any:
        cut = {"truncation": True, "max_length": text.limit}
        features = dict(text.tokenizer(text.prompt_text(prompt_name) + value, **cut, return_tensors="pt"))
        features |= text.model(**features)
        features["token_embeddings"] = features[text.model.output_names[0]]
        return torch.nn.Sequential(*modules)(features)[_POOLED_OUTPUT][0].numpy()

    probes = [*probe_texts(source.samples), text.longest_text()]
    name = "transformers' tokenizer, the ONNX file and sentence-transformers' pooling"
    reference = Reference(name, lambda: encode, text.cases(probes))
    original = OnnxOriginal(_with_pooling(text.model.read_graph(), modules))
    loaded = text.loaded(
        "embedding", original, pooling_settings(modules), probes, evaluation_texts(source.samples), reference
    )
    return loaded.with_warnings(*unused_prompt_warnings(text.prompts))


def _settings_folder(source: Source) -> Path:
    """The folder with sentence-transformers' settings. For an export that lacks them, the original model's."""
    original = read_json(source.path / "config.json").get("_name_or_path", "")
    if source.pooling or has_saved_modules(source.path) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", original):
        return source.path
    try:
        return download_settings(original, "main", with_code=False, progress=lambda stage: None).folder
    except NotOnHubError:
        return source.path
    except SourceError as error:
        raise SourceError(
            f"it was exported from {original}, whose pooling settings cannot be downloaded ({error}). "
            f"{_ASK_FOR_POOLING}"
        ) from error


def _pooling_modules(home: Path, text: TextModel, source: Source) -> list[Any]:
    from sentence_transformers.base.modules import Normalize
    from sentence_transformers.sentence_transformer.modules import Pooling

    listed = [(each["type"].rpartition(".")[2], each["path"]) for each in list(read_json(home / "modules.json"))[1:]]
    kinds = [kind for kind, _ in listed]
    if kinds[:1] == ["Pooling"]:
        pooling = Pooling.load(str(home / listed[0][1]))
    elif source.pooling:
        pooling = Pooling(text.model.config.hidden_size, source.pooling)
    else:
        raise SourceError(
            f"{text.model.file.name} gives a vector for each token, and nothing says how to pool them. "
            f"{_ASK_FOR_POOLING}"
        )
    if (
        kinds not in ([], ["Pooling"], ["Pooling", "Normalize"])
        or pooling.pooling_mode not in ("mean", "cls")
        or not pooling.include_prompt
    ):
        raise SourceError(
            f"beside an ONNX file, only mean or CLS pooling and Normalize work, and it has {', '.join(kinds)} "
            f"with {pooling.pooling_mode} pooling; serve the original model, which has PyTorch weights"
        )
    return [pooling, Normalize()] if "Normalize" in kinds else [pooling]


def _with_pooling(model: ir.Model, modules: list[Any]) -> ir.Model:
    if model.opset_imports[""] < _OPSET:
        onnxscript.version_converter.convert_version(model, _OPSET, fallback=True)
    editor = Editor(model)
    outputs = {value.name: value for value in model.graph.outputs}
    vectors = outputs.get(_POOLED_OUTPUT) or model.graph.outputs[0]
    if modules and modules[0].pooling_mode == "cls":
        vectors = editor.add("Gather", vectors, 0, axis=1)
    elif modules:
        mask = next(value for value in model.graph.inputs if value.name == "attention_mask")
        weights = editor.add("Unsqueeze", editor.add("Cast", mask, to=ir.DataType.FLOAT.value), [2])
        total, count = (
            editor.add("ReduceSum", x, [1], keepdims=0) for x in (editor.add("Mul", vectors, weights), weights)
        )
        vectors = editor.add("Div", total, count)
    if len(modules) > 1:
        vectors = editor.add("Div", vectors, editor.add("Max", editor.add("ReduceL2", vectors, [1]), np.float32(1e-12)))
    embedding = editor.add("Identity", vectors)
    embedding.name = "embedding"
    embedding.type = ir.TensorType(ir.DataType.FLOAT)
    model.graph.outputs[:] = [embedding]
    editor.finish()
    NameFixPass()(model)
    return model
