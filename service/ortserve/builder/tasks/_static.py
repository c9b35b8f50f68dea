"""Models that only look their tokens up in a table, such as model2vec's, or the query side of a sparse Router."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from ortserve.builder.originals.torch_original import TorchOriginal
from ortserve.builder.tasks._saved_model import STATIC_LENGTH, is_dense_table
from ortserve.builder.tasks._sentence_transformers import SentenceModel, features_of
from ortserve.bundle.manifest import GraphSpec, InputSpec
from ortserve.tasks.common.prompts import Prompt
from ortserve.tasks.common.text import Filler


class StaticModel(SentenceModel):
    filler = Filler(length=1, token_id=0, is_attended=False)  # so that an empty text gets zeros, as in the library

    def encoder_and_tokenizer(self) -> tuple[Any, Any]:
        """The tokenizer is a copy that adds no special tokens, which is how the library calls its own."""
        table = self.modules[0]
        if is_dense_table(table):
            backend = table.tokenizer
            limit = backend.truncation["max_length"]
            side = backend.truncation["direction"]
        else:
            backend = table.tokenizer.backend_tokenizer
            limit = table.tokenizer.model_max_length
            side = table.tokenizer.truncation_side
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(backend.to_str()), model_max_length=limit, truncation_side=side
        )
        tokenizer.backend_tokenizer.post_processor = None
        return _Lookup(table), tokenizer

    @property
    def checked_length(self) -> int:
        """There is no attention, so memory grows only in step with the length."""
        return min(self.limit, STATIC_LENGTH)

    def tokenize(self, value: Any) -> Any:
        ids = super().tokenize(value)["input_ids"].reshape(1, -1)
        return {"input_ids": ids, "attention_mask": np.ones(ids.shape)}

    def graph_spec(self, tokens: Any) -> GraphSpec:
        inputs = [InputSpec(name=name, dtype="int64", shape=(-1,), length_axis=0, pad_value=0) for name in tokens]
        return GraphSpec(inputs=tuple(inputs), max_length=self.limit)

    def original(self, output: str, finish: Callable[[dict[str, Any]], torch.Tensor]) -> TorchOriginal:
        return TorchOriginal(
            torch.nn.ModuleList([self.model, *self.modules[1:]]),
            lambda modules, inputs: {output: finish(features_of(modules, inputs))},
        )

    def prompt(self, text: str) -> Prompt:
        return Prompt(text=text)


class _Lookup(torch.nn.Module):
    """Computes what the library's static embedding modules do, but for padded rows."""

    config = transformers.PretrainedConfig()  # it has no positions to limit its length

    def __init__(self, table: Any) -> None:
        super().__init__()
        self.is_dense = is_dense_table(table)
        self.weight = table.embedding.weight if self.is_dense else table.weight

    def forward(self, features: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        ids = features["input_ids"]
        mask = features["attention_mask"].to(self.weight.dtype)
        if self.is_dense:
            shares = mask / mask.sum(1, keepdim=True).clamp(min=1)
            vectors = (shares[:, None] @ torch.nn.functional.embedding(ids, self.weight))[:, 0]
        else:
            counts = mask.new_zeros(ids.shape[0], len(self.weight)).scatter_add(1, ids, mask)
            vectors = counts.clamp(max=1) * self.weight
        return features | {"sentence_embedding": vectors}
