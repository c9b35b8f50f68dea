"""Models that sentence-transformers saved. It loads them, so each module is exported from its own code."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ortserve.builder.originals.torch_original import TorchOriginal
from ortserve.builder.tasks._saved_model import SavedModel
from ortserve.builder.tasks._text import TextModel, only_position
from ortserve.bundle.manifest import GraphSpec, InputSpec
from ortserve.tasks.common.prompts import ChatTemplate, Prompt
from ortserve.tasks.common.sides import InputType
from ortserve.tasks.common.text import PROMPT_LENGTH, TOKENIZER_FILE, Filler


def pooling_settings(modules: Any) -> dict[str, Any]:
    """Only to be reported: the pooling itself is part of the graph."""
    modes = next((each.pooling_mode for each in modules if type(each).__name__ == "Pooling"), None)
    return {"pooling": modes if isinstance(modes, str | None) else "+".join(modes)}


class SentenceModel(TextModel):
    """The model as it reads one side of a search: queries, documents, or texts without an `input_type`."""

    def __init__(self, saved: SavedModel, folder: Path, side: InputType | None = None) -> None:
        self.modules = saved.modules_for(side)
        self._library_model = saved.model
        self.side = side
        reader = self.modules[0]
        super().__init__(*self.encoder_and_tokenizer(), saved.source, folder)
        if reader is not saved.modules_for(None)[0]:
            self.tokenizer_file = f"{side}.{TOKENIZER_FILE}"
        self.limit = getattr(reader, f"{side}_length", None) or self.limit
        if expansion := getattr(reader, "query_expansion", None) if side == "query" else None:
            self.filler = _filler(expansion, self.tokenizer)
            self.limit = self.filler.length if expansion["strategy"] == "fixed" else self.limit
        self.prompts, default_prompt = self.configured_prompts(saved.model.prompts, saved.model.default_prompt_name)
        self.default_prompt = side or default_prompt
        self._takes_pairs = saved.class_name == "CrossEncoder"
        self._pools_without_prompt = any(self.prompts.values()) and not all(
            getattr(each, "include_prompt", True) for each in self.modules
        )
        if self._pools_without_prompt:
            self.more_inputs = (InputSpec(name=PROMPT_LENGTH, dtype="int64", shape=()),)

    def encoder_and_tokenizer(self) -> tuple[Any, Any]:
        return self.modules[0].auto_model, self.modules[0].tokenizer

    def reads_like(self, other: "SentenceModel") -> bool:
        """Whether both sides process a text in the same way, apart from their default prompts."""
        is_alike = (self.modules, self.limit, self.filler) == (other.modules, other.limit, other.filler)
        return is_alike and self.prompt("") == other.prompt("")

    def tokenize(self, value: Any) -> Any:
        texts = (value["text"], value["text_pair"]) if isinstance(value, dict) else value
        return self._library_model.preprocess([texts], self.prompt_text(None), task=self.side)

    def graph_spec(self, tokens: Any) -> GraphSpec:
        """Declares no mask if the filler tokens are masked: unlike padding, fillers need their own outputs."""
        spec = super().graph_spec(tokens)
        return spec.model_copy(update={"mask": None}) if self.filler and not self.filler.is_attended else spec

    def original(self, output: str, finish: Callable[[dict[str, Any]], torch.Tensor]) -> TorchOriginal:
        """`finish` makes the graph's one `output` from the features that the last module returns."""
        return TorchOriginal(
            torch.nn.ModuleList(self.modules),
            lambda modules, inputs: {output: finish(features_of(modules, inputs))},
        )

    def prompt(self, text: str) -> Prompt:
        if "message" in self.modules[0].modality_config:
            return Prompt(text=text, template=self._chat_template(text))
        tokens = self.modules[0].preprocess(["a"], text).get("prompt_length", 0) if self._pools_without_prompt else 0
        return Prompt(text=text, tokens=int(tokens))

    def _chat_template(self, prompt: str) -> ChatTemplate:
        """Renders the chat template with markers in place of the texts, so the server needs no template engine."""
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
        module = self.modules[0]
        formatter = module.input_formatter
        messages = formatter.batch_to_message("text", {"text": [tuple(texts) if self._takes_pairs else texts[0]]})[1][
            "message"
        ]
        if prompt:
            messages = formatter.prepend_prompt_to_messages(messages, prompt)
        options = ({"task": self.side} if self.side else {}) | module.processing_kwargs.get("chat_template", {})
        return str(module.processor.apply_chat_template(messages[0], **options | {"tokenize": False}))


def _filler(expansion: dict[str, Any], tokenizer: Any) -> Filler:
    token_id = tokenizer.convert_tokens_to_ids(expansion["token"] or tokenizer.mask_token or tokenizer.eos_token)
    return Filler(length=expansion["length"], token_id=token_id, is_attended=expansion["attend"])


def features_of(modules: Any, inputs: dict[str, torch.Tensor]) -> dict[str, Any]:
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
        elif getattr(module, "pooling_mode", None) == "cls":  # at a fixed position, so the last layer can be pruned
            features = features | {"sentence_embedding": features["token_embeddings"][:, 0]}
        elif type(module).__name__ != "MultiVectorMask":  # the task drops those tokens, so that shapes stay regular
            features = module(features)
    return features


def _splade(module: Any, features: dict[str, Any]) -> torch.Tensor:
    """SpladePooling without its loop over the length, which would freeze the length in the export.

    Taking the maximum first also saves most logarithms.
    """
    weights: torch.Tensor = (features["token_embeddings"] * features["attention_mask"][..., None]).relu()
    weights = weights.amax(1, keepdim=True) if module.pooling_strategy == "max" else weights
    weights = weights.log1p().log1p() if module.activation_function == "log1p_relu" else weights.log1p()
    return weights.sum(1)
