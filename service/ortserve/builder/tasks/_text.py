"""What the loaders of text models share. The tokenizer that the server will use is checked against the reference's."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import transformers

from ortserve.batching.engine import shortened
from ortserve.builder.samples import probe_texts
from ortserve.builder.sources.original import LoadedModel, Original, SourceGraph
from ortserve.builder.sources.pretrained import load_pretrained
from ortserve.bundle.manifest import MAIN_GRAPH, GraphSpec, InputSpec, Interface
from ortserve.config.source import Source
from ortserve.errors import ConversionError, RequestError, SourceError, quoted
from ortserve.runtime.session import Tensors
from ortserve.tasks import load_task
from ortserve.tasks.common.base import Task
from ortserve.tasks.common.text import TOKENIZER_FILE, TextSettings

_LENGTH_WHEN_UNLIMITED = 4096
_LONGEST_PROBE = 1024  # tokens; attention is quadratic in it


class TextModel:
    def __init__(self, model: Any, tokenizer: Any, folder: Path) -> None:
        """`folder` is the bundle's."""
        self.model, self.tokenizer, self._folder = model, tokenizer, folder
        self.limit = real_limit(model, tokenizer)

    @classmethod
    def from_pretrained(cls, model_class: Any, source: Source, folder: Path) -> Self:
        model = load_pretrained(model_class, source)
        trust = source.trust_remote_code
        return cls(model, transformers.AutoTokenizer.from_pretrained(source.location, trust_remote_code=trust), folder)

    def tokenize(self, value: Any) -> Any:
        """The reference's tokens for a text, or for {"text", "text_pair"}."""
        texts = value if isinstance(value, dict) else {"text": value}
        return self.tokenizer(**texts, truncation=True, max_length=self.limit, return_tensors="np")

    def too_long(self) -> str:
        return " ".join(probe_texts(None)[:1] * (self.limit // 4 + 1))

    def loaded(
        self,
        task_name: str,
        original: Original,
        settings: dict[str, Any],
        probes: Sequence[Any],
        evaluation: Sequence[Any],
        tokenize: Callable[[Any], Any] | None = None,
        more_inputs: Sequence[InputSpec] = (),
    ) -> LoadedModel:
        """`probes` and `evaluation` are inputs of the task. `tokenize` gives the reference's tokens for one."""
        tokenize, settings = tokenize or self.tokenize, self._write_tokenizer() | settings
        spec = self._graph_spec(tokenize(probes[0]), more_inputs)
        task = load_task(Interface(task=task_name, graphs={MAIN_GRAPH: spec}, settings=settings), self._folder)
        rows = list(_first_rows(task, probes))
        for probe, row in zip(probes, rows, strict=True):
            expected = tokenize(probe)
            if not all(np.array_equal(row[each.name], expected[each.name][0]) for each in spec.sequences):
                raise ConversionError(f"tokenizer.json does not give the reference's tokens for {quoted(probe)}")
        rows = [shortened(spec, row, _LONGEST_PROBE) for row in rows]
        graph = SourceGraph(original, spec, rows, _first_rows(task, evaluation))
        return LoadedModel(task_name, {MAIN_GRAPH: graph}, settings)

    def _graph_spec(self, tokens: Any, more_inputs: Sequence[InputSpec]) -> GraphSpec:
        """Padding goes on the right whatever the tokenizer prefers: on the left it would shift every position."""
        pad_id, pad_type = self.tokenizer.pad_token_id, self.tokenizer.pad_token_type_id
        sequences = [
            InputSpec(name=name, dtype="int64", shape=(-1,), length_axis=0, pad_value=pad_value)
            for name, pad_value in {"input_ids": pad_id, "attention_mask": 0, "token_type_ids": pad_type}.items()
            if name in tokens
        ]
        mask = "attention_mask" if "attention_mask" in tokens else None
        return GraphSpec(inputs=(*sequences, *more_inputs), max_length=self.limit, mask=mask)

    def _write_tokenizer(self) -> dict[str, Any]:
        tokenizer = self.tokenizer
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise SourceError(f"{type(tokenizer).__name__} has no tokenizer.json form, which serving needs")
        # With no tokenizer files, transformers makes one that knows only its special tokens.
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
            raise SourceError("the folder has no tokenizer files; save them with tokenizer.save_pretrained(folder)")
        tokenizer.backend_tokenizer.save(str(self._folder / TOKENIZER_FILE), pretty=False)
        return TextSettings(
            max_length=self.limit,
            truncation_side=tokenizer.truncation_side,
            split_special_tokens=tokenizer.split_special_tokens,
        ).model_dump()


def real_limit(model: Any, tokenizer: Any) -> int:
    """Tokenizers often state no limit, or one that the position table does not have."""
    limits = [tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", None) or -1]
    for name, module in model.named_modules():
        # RoBERTa and its kin count positions from just after the padding index.
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            limits.append(module.weight.shape[0] - module.padding_idx - 1)
    return int(min((limit for limit in limits if 0 < limit < 10**7), default=_LENGTH_WHEN_UNLIMITED))


def _first_rows(task: Task[Any], inputs: Sequence[Any]) -> Iterator[Tensors]:
    try:
        yield from (task.encode(value, task.parameters()).rows[0] for value in inputs)
    except RequestError as error:
        raise SourceError(f"samples: a line is not a valid input: {error}") from error
