"""What the loaders of text models share. The tokenizer that the server will use is checked against the reference's."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers

from ortserve.batching.engine import shortened
from ortserve.builder.originals.base import Case, LoadedModel, Original, Reference, SourceGraph
from ortserve.builder.originals.onnx_checkpoint import OnnxModule
from ortserve.builder.originals.pretrained import load_pretrained, location_of, read_config
from ortserve.builder.samples import LONGEST_PROBE, probe_texts
from ortserve.bundle.decoder import DecoderSpec
from ortserve.bundle.manifest import MAIN_GRAPH, GraphSpec, InputSpec, Interface
from ortserve.config.source import Source
from ortserve.errors import ConfigError, RequestError, SourceError, quoted
from ortserve.runtime.memory import total_memory
from ortserve.runtime.session import Tensors
from ortserve.tasks import load_task
from ortserve.tasks.common.base import Task
from ortserve.tasks.common.prompts import Prompt
from ortserve.tasks.common.text import TOKENIZER_FILE, Filler, TextSettings

_LENGTH_WHEN_UNLIMITED = 4096
_MOST_ATTENTION_BYTES = 2**32  # of one layer's scores, for the longest input that the build checks
_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class TextModel:
    more_inputs: Sequence[InputSpec] = ()  # of the graph, besides the tokens
    filler: Filler | None = None
    decoder: DecoderSpec | None = None
    tokenizer_file = TOKENIZER_FILE  # in the bundle

    def __init__(self, model: Any, tokenizer: Any, source: Source, folder: Path) -> None:
        """`folder` is the bundle's."""
        require_usable(tokenizer)
        self.model = model
        self.tokenizer = tokenizer
        self._source = source
        self._folder = folder
        self.limit = real_limit(model, tokenizer, source)
        self.prompts: dict[str, str] = {}
        self.default_prompt: str | None = None

    @classmethod
    def from_pretrained(cls, model_class: Any, source: Source, folder: Path) -> Self:
        tokenizer = open_tokenizer(source)
        require_usable(tokenizer)
        check_limit_without_weights(source, tokenizer.model_max_length)
        model = load_pretrained(model_class, source)
        if isinstance(model, OnnxModule):
            if others := [name for name in model.input_names if name not in _TOKEN_INPUTS]:
                raise SourceError(f"{model.file.name} needs the input {others[0]}; set `task: tensor` to send it")
            tokenizer.model_input_names = model.input_names
        return cls(model, tokenizer, source, folder)

    def configured_prompts(self, stored: dict[str, str], default: str | None) -> tuple[dict[str, str], str | None]:
        prompts = stored | self._source.prompts
        default = self._source.default_prompt or default
        if default is not None and default not in prompts:
            raise ConfigError(
                f"default_prompt: there is no prompt {quoted(default)}; there are: {', '.join(prompts) or 'none'}"
            )
        return prompts, default

    def prompt(self, text: str) -> Prompt:
        return Prompt(text=text)

    def prompt_text(self, name: str | None) -> str:
        return self.prompts.get(name or self.default_prompt or "", "")

    def tokenize(self, value: Any) -> Any:
        """The reference's tokens for a text, or for {"text", "text_pair"}."""
        texts = value if isinstance(value, dict) else {"text": value}
        texts = texts | {"text": self.prompt_text(None) + texts["text"]}
        return self.tokenizer(**texts, truncation=True, max_length=self.limit, return_tensors="np")

    def text_of(self, tokens: int) -> str:
        """A text of at most this many tokens, special ones included, and nearly that many."""
        text = " ".join(probe_texts(None)[:1] * (tokens // 4 + 1))
        ends = [end for _, end in self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).offsets]
        room = tokens - self.tokenizer.num_special_tokens_to_add()
        return text[: ends[min(room, len(ends)) - 1]]

    @property
    def checked_length(self) -> int:
        """The model's limit, unless attention over that many tokens would not fit in memory."""
        most_bytes = min(_MOST_ATTENTION_BYTES, total_memory() // 8)
        heads = getattr(self.model.config, "num_attention_heads", 16)
        return min(
            self.limit, max(math.isqrt(most_bytes // 4 // (heads if isinstance(heads, int) else 16)), LONGEST_PROBE)
        )

    def longest_text(self) -> str:
        """A text over the limit, so that truncation is checked too, or else the longest that memory allows."""
        length = self.checked_length
        return self.text_of(2 * length if length == self.limit else length)

    def cases(self, values: Sequence[Any], **parameters: Any) -> list[Case]:
        """Each value with the default prompt, and the first value with each named prompt."""
        named = [Case(values[0], parameters | {"prompt_name": name}) for name in self.prompts]
        return [*(Case(value, parameters) for value in values), *named]

    def loaded(
        self,
        task_name: str,
        original: Original,
        settings: dict[str, Any],
        probes: Sequence[Any],
        evaluation: Sequence[Any],
        reference: Reference,
        tokenize: Callable[[Any], Any] | None = None,
    ) -> LoadedModel:
        """`probes` and `evaluation` are inputs of the task. `tokenize` gives the reference's tokens for one."""
        tokenize = tokenize or self.tokenize
        settings = self.write_tokenizer() | settings
        spec = self.graph_spec(tokenize(probes[0]))
        task = load_task(Interface(task=task_name, graphs={MAIN_GRAPH: spec}, settings=settings), self._folder)
        rows = list(_first_rows(task, probes))
        for probe, row in zip(probes, rows, strict=True):
            expected = tokenize(probe)
            if not all(np.array_equal(row[each.name], expected[each.name][0]) for each in spec.sequences):
                raise SourceError(
                    f"{type(self.tokenizer).__name__} gives other tokens than its tokenizer.json for {quoted(probe)}; "
                    "serve the model with `task: tensor`, and tokenize in the client"
                )
        graph = SourceGraph(
            original, spec, [shortened(spec, row, LONGEST_PROBE) for row in rows], _first_rows(task, evaluation)
        )
        return LoadedModel(
            task_name, {MAIN_GRAPH: graph}, settings, warnings=self._length_warnings(), reference=reference
        )

    def _length_warnings(self) -> tuple[str, ...]:
        if (checked := self.checked_length) == self.limit:
            return ()
        return (
            f"it takes {self.limit} tokens, but only {checked} could be checked in the memory of the machine that "
            f"built it; set `max_length: {checked}` to cut longer texts",
        )

    def graph_spec(self, tokens: Any) -> GraphSpec:
        """Padding goes on the right whatever the tokenizer prefers: on the left it would shift every position."""
        pad_values = (self.tokenizer.pad_token_id, 0, self.tokenizer.pad_token_type_id)
        sequences = [
            InputSpec(name=name, dtype="int64", shape=(-1,), length_axis=0, pad_value=pad_value)
            for name, pad_value in zip(_TOKEN_INPUTS, pad_values, strict=True)
            if name in tokens
        ]
        mask = "attention_mask" if "attention_mask" in tokens else None
        return GraphSpec(inputs=(*sequences, *self.more_inputs), max_length=self.limit, mask=mask, decoder=self.decoder)

    def write_tokenizer(self) -> dict[str, Any]:
        self.tokenizer.backend_tokenizer.save(str(self._folder / self.tokenizer_file), pretty=False)
        settings = TextSettings(
            max_length=self.limit,
            truncation_side=self.tokenizer.truncation_side,
            prompt=self.prompt(self.prompt_text(None)),
            prompts={name: self.prompt(text) for name, text in self.prompts.items()},
            split_special_tokens=self.tokenizer.split_special_tokens,
            filler=self.filler,
            tokenizer_file=self.tokenizer_file,
        )
        return settings.model_dump() | {"default_prompt": self.default_prompt}


def open_tokenizer(source: Source) -> Any:
    location = location_of(source, "tokenizer_config.json", TOKENIZER_FILE, "config.json")
    return transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=source.trust_remote_code)


def real_limit(model: Any, tokenizer: Any, source: Source) -> int:
    """The most tokens that the model takes. Tokenizers often state no limit, or more than the position table has."""
    limits = [tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", None) or -1]
    for name, module in model.named_modules():
        # RoBERTa and its kin count positions from just after the padding index.
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            limits.append(module.weight.shape[0] - module.padding_idx - 1)
    return limit_within(limits, source)


def check_limit_without_weights(source: Source, tokenizer_limit: int) -> None:
    """Refuses a `max_length` above the limit in the model's settings, before the weights are downloaded."""
    if source.max_length and not source.has_weights:
        limit_within([tokenizer_limit, getattr(read_config(source), "max_position_embeddings", None) or -1], source)


def limit_within(limits: Sequence[int], source: Source) -> int:
    stated = [limit for limit in limits if 0 < limit < 10**7]
    if source.max_length and stated and source.max_length > min(stated):
        raise ConfigError(f"max_length is {source.max_length}, but the model takes at most {min(stated)} tokens")
    return source.max_length or int(min(stated, default=_LENGTH_WHEN_UNLIMITED))


def only_position(model: Any, position: torch.Tensor) -> Any:
    """Hooks a language model so that its head gets only the token at `position` of each row.

    Running the head on every token would cost as much as many layers.
    """

    def keep(encoder: Any, arguments: Any, outputs: Any) -> None:
        name, states = next(iter(outputs.items()))
        outputs[name] = states.gather(1, position[:, None, None].expand(-1, 1, states.shape[-1]))

    return model.base_model.register_forward_hook(keep)


def require_usable(tokenizer: Any) -> None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SourceError(
            f"{type(tokenizer).__name__} is written in Python, and serving needs a tokenizer.json; "
            "serve the model with `task: tensor`, and tokenize in the client"
        )
    # With no tokenizer files, transformers makes one that knows only its special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise SourceError(
            "the folder has no tokenizer files; save them with tokenizer.save_pretrained(folder), or set "
            "`task: tensor` to send token ids yourself"
        )
    tokenizer.backend_tokenizer.no_truncation()


def _first_rows(task: Task[Any], inputs: Sequence[Any]) -> Iterator[Tensors]:
    try:
        yield from (task.encode(value, task.parameters()).rows[0] for value in inputs)
    except RequestError as error:
        raise SourceError(f"samples: a line is not a valid input: {error}") from error


def joined_punctuation(tokenizer: Any) -> tuple[str, ...]:
    """The spaced forms that this tokenizer closes up when it decodes."""
    spaced = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
    backend = getattr(tokenizer, "backend_tokenizer", None)
    is_bpe = backend is not None and type(backend.model).__name__ == "BPE"  # transformers leaves their spaces alone
    return spaced if tokenizer.clean_up_tokenization_spaces and not is_bpe else ()
