"""Models that sentence-transformers saved. It loads them, so each module is exported from its own code."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ortserve.builder.originals.base import require_weights
from ortserve.builder.originals.pretrained import (
    MODEL_OPTIONS,
    describe_checkpoint,
    load_pretrained,
    merge_adapters,
    read_json,
)
from ortserve.builder.originals.torch_original import TorchOriginal
from ortserve.builder.tasks._text import TextModel, check_limit_without_weights, only_position, real_limit
from ortserve.bundle.manifest import InputSpec
from ortserve.config.source import Source
from ortserve.errors import SourceError
from ortserve.tasks.common.prompts import ChatTemplate, Prompt
from ortserve.tasks.common.text import PROMPT_LENGTH

_MODULES = (
    *("Transformer", "Pooling", "Dense", "Normalize", "LayerNorm", "Dropout"),
    *("LogitScore", "MLMTransformer", "SpladePooling", "SparseAutoEncoder"),
)


def pooling_settings(modules: Any) -> dict[str, Any]:
    """Only to be reported: the pooling itself is part of the graph."""
    modes = next((each.pooling_mode for each in modules if type(each).__name__ == "Pooling"), None)
    return {"pooling": modes if isinstance(modes, str | None) else "+".join(modes)}


def has_saved_modules(folder: Path) -> bool:
    return (folder / "modules.json").exists()


class SentenceModel(TextModel):
    def __init__(self, class_name: str, source: Source, folder: Path) -> None:
        """`class_name` is SentenceTransformer, CrossEncoder or SparseEncoder."""
        _require_supported_modules(source, class_name)
        if saved_limit := read_json(source.path / "sentence_bert_config.json").get("max_seq_length"):
            check_limit_without_weights(source, saved_limit)
        require_weights(source)
        self._class_name = class_name
        self._source = source
        self.library_model = model = self.open()
        encoder = merge_adapters(model[0].auto_model)
        _require_all_weights(encoder, source)
        encoder.config.use_cache = False
        super().__init__(encoder, model.tokenizer, source, folder)
        self.prompts, self.default_prompt = self.configured_prompts(model.prompts, model.default_prompt_name)
        self._takes_pairs = class_name == "CrossEncoder"
        self._pools_without_prompt = any(self.prompts.values()) and not all(
            getattr(each, "include_prompt", True) for each in model
        )
        if self._pools_without_prompt:
            self.more_inputs = (InputSpec(name=PROMPT_LENGTH, dtype="int64", shape=()),)

    def open(self) -> Any:
        """A new instance, with the prompts and the limit that the config adds."""
        import sentence_transformers  # takes seconds, and only these tasks need it

        source = self._source
        model = getattr(sentence_transformers, self._class_name)(
            source.location, device="cpu", trust_remote_code=source.trust_remote_code, model_kwargs=dict(MODEL_OPTIONS)
        ).eval()
        if source.pooling and not has_saved_modules(source.path):
            model[1] = type(model[1])(model.get_embedding_dimension(), source.pooling)
        model.max_seq_length = real_limit(model[0].auto_model, model.tokenizer, source)
        model.prompts |= source.prompts
        model.default_prompt_name = source.default_prompt or model.default_prompt_name
        return model

    def tokenize(self, value: Any) -> Any:
        texts = (value["text"], value["text_pair"]) if isinstance(value, dict) else value
        return self.library_model.preprocess([texts], self.prompt_text(None))

    def original(self, output: str, finish: Callable[[dict[str, Any]], torch.Tensor]) -> TorchOriginal:
        """`finish` makes the graph's one `output` from the features that the last module returns."""
        return TorchOriginal(
            torch.nn.ModuleList(self.library_model),
            lambda modules, inputs: {output: finish(_features(modules, inputs))},
        )

    def prompt(self, text: str) -> Prompt:
        if "message" in self.library_model[0].modality_config:
            return Prompt(text=text, template=self._chat_template(text))
        tokens = self.library_model.preprocess(["a"], text).get("prompt_length", 0) if self._pools_without_prompt else 0
        return Prompt(text=text, tokens=int(tokens))

    def _chat_template(self, prompt: str) -> ChatTemplate:
        """Rendered around markers, so that the server needs no template engine."""
        count = 1 + self._takes_pairs
        padded = self._rendered([f" \ue001{number}\ue002 " for number in range(count)], prompt)
        tight = self._rendered([f"\ue001{number}\ue002" for number in range(count)], prompt)
        pieces = re.split("\ue001(\\d)\ue002", tight)
        parts: list[str | int] = [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]
        trimmed = [number for number in range(count) if f" \ue001{number}\ue002 " not in padded or padded == tight]
        short, long = (
            self.tokenizer(self._rendered([filler] * count, prompt), add_special_tokens=False)["input_ids"]
            for filler in ("0", "1 2 3 4")
        )
        shared = next((n for n, (a, b) in enumerate(zip(short[::-1], long[::-1], strict=False)) if a != b), 0)
        return ChatTemplate(parts=parts, trimmed=trimmed, ending=short[len(short) - shared :])

    def _rendered(self, texts: list[str], prompt: str) -> str:
        module = self.library_model[0]
        formatter = module.input_formatter
        messages = formatter.batch_to_message("text", {"text": [tuple(texts) if self._takes_pairs else texts[0]]})[1][
            "message"
        ]
        if prompt:
            messages = formatter.prepend_prompt_to_messages(messages, prompt)
        options = module.processing_kwargs.get("chat_template", {})
        return str(module.processor.apply_chat_template(messages[0], **options | {"tokenize": False}))


def _features(modules: Any, inputs: dict[str, torch.Tensor]) -> dict[str, Any]:
    """As the library's `forward`, but for rows that are padded on the right and each have a prompt of their own."""
    prompt_length = inputs.pop(PROMPT_LENGTH, None)
    features = inputs
    for module in modules:
        if getattr(module, "transformer_task", None) == "text-generation":
            with only_position(module.auto_model, features["attention_mask"].sum(1) - 1):
                features = module(features)
        elif type(module).__name__ == "SpladePooling":
            features = features | {"sentence_embedding": _splade(module, features)}
        elif type(module).__name__ == "SparseAutoEncoder":  # its own `forward` also computes the training losses
            latents = module.encode_pre_act(module.prepare(features["sentence_embedding"])[0])
            features = features | {"sentence_embedding": module.top_k(latents, compute_aux=False)[0]}
        elif prompt_length is not None and not getattr(module, "include_prompt", True):
            mask = features["attention_mask"]
            features = module(features | {"attention_mask": mask * (mask.cumsum(1) > prompt_length[:, None])})
        else:
            features = module(features)
    return features


def _splade(module: Any, features: dict[str, Any]) -> torch.Tensor:
    """The module loops over the length, which would freeze it. Taking the maximum first also saves most logarithms."""
    weights: torch.Tensor = (features["token_embeddings"] * features["attention_mask"][..., None]).relu()
    weights = weights.amax(1, keepdim=True) if module.pooling_strategy == "max" else weights
    weights = weights.log1p().log1p() if module.activation_function == "log1p_relu" else weights.log1p()
    return weights.sum(1)


def _require_supported_modules(source: Source, class_name: str) -> None:
    if (saved_as := describe_checkpoint(source).saved_as) not in (None, class_name):
        raise SourceError(
            f"it was saved as a {saved_as}, and as a {class_name} it would lose its modules; name no `task`"
        )
    for module in read_json(source.path / "modules.json"):
        path = module["type"].split(".")
        if path[0] != "sentence_transformers" or path[-1] not in _MODULES:
            raise SourceError(f"the module {module['type']} is not supported, only {', '.join(_MODULES)}")


def _require_all_weights(encoder: Any, source: Source) -> None:
    """sentence-transformers does not report missing or unused weights. It never uses a bare model's pooler."""
    subfolder = (read_json(source.path / "modules.json") or [{"path": ""}])[0]["path"]
    load_pretrained(type(encoder), source, subfolder=subfolder, unused=("pooler.",))
