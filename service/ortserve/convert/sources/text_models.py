"""Text models. The tokenizer that the server will use is checked here against the reference library's."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ortserve.bundle.manifest import InputSpec, Interface
from ortserve.config.source import Source
from ortserve.convert.samples import evaluation_questions, evaluation_texts, probe_texts
from ortserve.convert.sources.original import LoadedModel
from ortserve.convert.sources.pretrained import MODEL_OPTIONS, labels_of, load_pretrained, logits
from ortserve.convert.sources.torch_original import TorchOriginal
from ortserve.errors import ConversionError, RequestError, SourceError, quoted
from ortserve.runtime.agreement import TOLERANCE, relative_error
from ortserve.runtime.session import Tensors
from ortserve.tasks import load_task
from ortserve.tasks.text import TOKENIZER_FILE, TextSettings

_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_MODULES = ("Transformer", "Pooling", "Dense", "Normalize")
_LENGTH_WHEN_UNLIMITED = 4096
_ANSWER_WINDOW = 384  # tokens. SQuAD models are tuned at this length, and miss answers that lie further into a row
_LONGEST_PROBE = 1024  # tokens; attention is quadratic in it


def load_classifier(source: Source, folder: Path) -> LoadedModel:
    model, tokenizer, settings, tokenize = _load(transformers.AutoModelForSequenceClassification, source, folder)
    texts: list[Any] = probe_texts(source.samples)
    pair = {"text": texts[0], "text_pair": texts[1]}
    # A model with one segment embedding cannot take the pairs that its tokenizer makes.
    if tokenize(pair).get("token_type_ids", np.zeros(1)).max() < (getattr(model.config, "type_vocab_size", 0) or 2):
        texts.append(pair)
    interface, rows = _checked_rows("text-classification", settings | labels_of(model.config), folder, texts, tokenize)
    inputs: list[Any] = evaluation_texts(source.samples)
    if pair in texts and model.config.num_labels == 1:  # most likely a reranker, which is only ever given pairs
        related = [" ".join(text.split()[::2]) for text in inputs]
        inputs = [{"text": related[index - index % 2], "text_pair": text} for index, text in enumerate(inputs)]
    evaluation = _encoded(interface, folder, inputs)
    return LoadedModel(TorchOriginal(model, logits), interface, rows, _pad_values(tokenizer, interface), evaluation)


def load_token_classifier(source: Source, folder: Path) -> LoadedModel:
    model, tokenizer, settings, tokenize = _load(transformers.AutoModelForTokenClassification, source, folder)
    texts = probe_texts(source.samples)
    interface, rows = _checked_rows("token-classification", settings | labels_of(model.config), folder, texts, tokenize)
    evaluation = _encoded(interface, folder, evaluation_texts(source.samples))
    return LoadedModel(TorchOriginal(model, logits), interface, rows, _pad_values(tokenizer, interface), evaluation)


def load_answerer(source: Source, folder: Path) -> LoadedModel:
    model, tokenizer, settings, _ = _load(transformers.AutoModelForQuestionAnswering, source, folder)
    if tokenizer.padding_side == "left":
        raise SourceError("this model expects the context before the question, which is not supported")
    tokenizer.truncation_side = "right"  # which gives the first window
    settings["max_length"] = min(settings["max_length"], _ANSWER_WINDOW)

    def ask(context: str) -> dict[str, str]:
        return {"question": "What was it?", "context": context}

    def tokenize(context: str) -> Any:
        cut = {"truncation": "only_second", "max_length": settings["max_length"]}
        return tokenizer(*ask(context).values(), **cut, return_tensors="np")

    interface, rows = _checked_rows("question-answering", settings, folder, probe_texts(None), tokenize, ask)
    evaluation = _encoded(interface, folder, evaluation_questions(source.samples))
    return LoadedModel(TorchOriginal(model, _spans), interface, rows, _pad_values(tokenizer, interface), evaluation)


def _load(model_class: Any, source: Source, folder: Path) -> tuple[Any, Any, dict[str, Any], Callable[[Any], Any]]:
    """The model, its tokenizer, the task's settings, and the reference's tokens for an input."""
    model = load_pretrained(model_class, source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source.location, trust_remote_code=source.trust_remote_code)
    limit = _real_limit(model, tokenizer)

    def tokenize(value: Any) -> Any:
        texts = value if isinstance(value, dict) else {"text": value}
        return tokenizer(**texts, truncation=True, max_length=limit, return_tensors="np")

    return model, tokenizer, _write_tokenizer(tokenizer, folder, limit), tokenize


def _spans(model: Any, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    outputs = model(**inputs, return_dict=True)
    return {"start_logits": outputs.start_logits, "end_logits": outputs.end_logits}


def load_embedder(source: Source, folder: Path) -> LoadedModel:
    _require_supported_modules(source.path)
    from sentence_transformers import SentenceTransformer  # takes seconds, and only this task needs it

    model = SentenceTransformer(
        source.location, device="cpu", trust_remote_code=source.trust_remote_code, model_kwargs=dict(MODEL_OPTIONS)
    ).eval()
    _require_all_weights(model[0].auto_model, source)
    model[0].auto_model.config.use_cache = False
    tokenizer = model.tokenizer
    model.max_seq_length = _real_limit(model[0].auto_model, tokenizer)
    prompt = model.prompts.get(model.default_prompt_name) or ""
    if prompt and not all(getattr(module, "include_prompt", True) for module in model):
        raise SourceError("a default prompt that pooling leaves out (`include_prompt: false`) is not supported")
    texts = probe_texts(source.samples)
    settings = _write_tokenizer(tokenizer, folder, model.max_seq_length, prompt)
    interface, rows = _checked_rows("embedding", settings, folder, texts, lambda text: model.preprocess([text], prompt))
    original = TorchOriginal(torch.nn.Sequential(*model), partial(_embedding, size=model.truncate_dim))
    ours = original.run({name: array[None] for name, array in rows[0].items()})["embedding"]
    if relative_error(ours, model.encode(texts[:1])) > TOLERANCE["fp32"]:
        raise ConversionError("sentence-transformers' encode() does more to this model's text than ortserve can")
    evaluation = _encoded(interface, folder, evaluation_texts(source.samples))
    return LoadedModel(original, interface, rows, _pad_values(tokenizer, interface), evaluation)


def _encoded(interface: Interface, folder: Path, inputs: list[Any]) -> Iterator[Tensors]:
    task = load_task(interface, folder)
    try:
        yield from (task.encode(value).rows[0] for value in inputs)
    except RequestError as error:
        raise SourceError(f"samples: a line is not a valid input: {error}") from error


def _embedding(modules: Any, inputs: dict[str, torch.Tensor], size: int | None) -> dict[str, torch.Tensor]:
    vectors = modules(inputs)["sentence_embedding"]
    return {"embedding": vectors if size is None else vectors[:, :size]}


def _require_supported_modules(folder: Path) -> None:
    listing = folder / "modules.json"
    for module in json.loads(listing.read_bytes()) if listing.exists() else []:
        path = module["type"].split(".")
        if path[0] != "sentence_transformers" or path[-1] not in _MODULES:
            raise SourceError(f"the module {module['type']} is not supported, only {', '.join(_MODULES)}")


def _require_all_weights(encoder: Any, source: Source) -> None:
    """sentence-transformers does not pass on which weights were missing. Embeddings never use the pooler's."""
    listing = source.path / "modules.json"
    subfolder = json.loads(listing.read_bytes())[0]["path"] if listing.exists() else ""
    load_pretrained(type(encoder), source, subfolder=subfolder, unused=("pooler.",))


def _real_limit(model: Any, tokenizer: Any) -> int:
    """Tokenizers often state no limit, or one that the position table does not have."""
    limits = [tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", None) or -1]
    for name, module in model.named_modules():
        # RoBERTa and its kin count positions from just after the padding index.
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            limits.append(module.weight.shape[0] - module.padding_idx - 1)
    return int(min((limit for limit in limits if 0 < limit < 10**7), default=_LENGTH_WHEN_UNLIMITED))


def _write_tokenizer(tokenizer: Any, folder: Path, limit: int, prompt: str = "") -> dict[str, Any]:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SourceError(f"{type(tokenizer).__name__} has no tokenizer.json form, which serving needs")
    # With no tokenizer files, transformers makes one that knows only its special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise SourceError("the folder has no tokenizer files; save them with tokenizer.save_pretrained(folder)")
    tokenizer.backend_tokenizer.save(str(folder / TOKENIZER_FILE), pretty=False)
    return TextSettings(
        max_length=limit,
        truncation_side=tokenizer.truncation_side,
        prompt=prompt,
        split_special_tokens=tokenizer.split_special_tokens,
    ).model_dump()


def _checked_rows(
    task_name: str,
    settings: dict[str, Any],
    folder: Path,
    texts: list[Any],
    tokenize: Callable[[Any], Any],
    as_input: Callable[[Any], Any] = lambda text: text,
) -> tuple[Interface, list[Tensors]]:
    names = [name for name in _TOKEN_INPUTS if name in tokenize(texts[0])]
    inputs = tuple(InputSpec(name=name, dtype="int64", shape=(-1,)) for name in names)
    interface = Interface(task=task_name, inputs=inputs, settings=settings)
    task = load_task(interface, folder)
    too_long = " ".join([texts[0]] * (settings["max_length"] // 4 + 1))
    rows = []
    for text in (*texts, too_long):
        row, expected = task.encode(as_input(text)).rows[0], tokenize(text)
        if not all(np.array_equal(row[name], expected[name][0]) for name in names):
            raise ConversionError(f"tokenizer.json does not give the reference library's tokens for {quoted(text)}")
        rows.append({name: array[:_LONGEST_PROBE] for name, array in row.items()})
    return interface, rows


def _pad_values(tokenizer: Any, interface: Interface) -> dict[str, int] | None:
    """Padding goes on the right whatever the tokenizer prefers: on the left it would shift each token's position."""
    if tokenizer.pad_token_id is None:
        return None
    values = {"input_ids": tokenizer.pad_token_id, "attention_mask": 0, "token_type_ids": tokenizer.pad_token_type_id}
    return {spec.name: values[spec.name] for spec in interface.inputs}
