"""Splits an encoder-decoder of transformers into the two modules that a bundle holds.

The decoder keeps its own layers. Only its attention and its positions are replaced, by ones that read our cache and
take sequences of different lengths together.
"""

import copy
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from ortserve.bundle.decoder import LAST_TOKEN, POSITION, SOURCE_LENGTH
from ortserve.errors import SourceError

_POSITIONS_WITHOUT_A_TABLE = 1025
_HIDDEN = -1e30


@dataclass(frozen=True)
class _Family:
    """The names of a layer's two attention modules, and of the projections in each."""

    own: str
    source: str
    projections: tuple[str, str, str, str]  # query, key, value, output
    results: int  # how many values an attention module returns


_FAMILIES = (
    _Family("self_attn", "encoder_attn", ("q_proj", "k_proj", "v_proj", "out_proj"), 2),  # BART, Whisper, TrOCR
    _Family("SelfAttention", "EncDecAttention", ("q", "k", "v", "o"), 3),  # T5
)


@dataclass
class _Step:
    """One run of the decoder."""

    inputs: dict[str, Tensor]
    own_bias: Tensor
    source_bias: Tensor
    new_states: list[Tensor] = field(default_factory=list)
    source_attention: list[Tensor] = field(default_factory=list)


_step = ContextVar[_Step]("step")  # layers pass no arguments of ours to their attention


class _Attention(nn.Module):
    def __init__(self, replaced: Any, family: _Family, layer: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (getattr(replaced, name) for name in family.projections)
        self.heads: int = getattr(replaced, "num_heads", None) or replaced.n_heads
        self.head_width: int = self.query.out_features // self.heads
        self.scaling: float = getattr(replaced, "scaling", 1)
        self.layer = layer
        self._results = family.results

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor | None, ...]:
        mixed = self.attend(_step.get(), hidden_states, self.by_head(self.query(hidden_states) * self.scaling))
        return self.output(mixed.reshape(-1, 1, self.heads * self.head_width)), *[None] * (self._results - 1)

    def attend(self, step: _Step, hidden: Tensor, query: Tensor) -> Tensor:
        raise NotImplementedError

    def by_head(self, states: Tensor) -> Tensor:
        return states.reshape(-1, self.heads, 1, self.head_width)

    def scores(self, query: Tensor, keys: Tensor) -> Tensor:
        """The keys come first in the product, so that they need not be transposed."""
        return (keys @ query.reshape(-1, self.heads, self.head_width, 1)).squeeze(3).unsqueeze(2)

    def cache(self, step: _Step, kind: str) -> tuple[Tensor, Tensor]:
        return step.inputs[f"{kind}_{2 * self.layer}"], step.inputs[f"{kind}_{2 * self.layer + 1}"]


class _OwnAttention(_Attention):
    """Self-attention. The new token is scored separately, since appending it to the cache would copy the cache."""

    def attend(self, step: _Step, hidden: Tensor, query: Tensor) -> Tensor:
        keys, values = self.cache(step, "own")
        key = self.by_head(self.key(hidden))
        value = self.by_head(self.value(hidden))
        step.new_states += [key, value]
        scores = torch.cat([self.scores(query, key), self.scores(query, keys)], dim=-1)
        weights = (scores + step.own_bias).softmax(-1)
        return weights[..., :1] * value + weights[..., 1:] @ values


class _SourceAttention(_Attention):
    def attend(self, step: _Step, hidden: Tensor, query: Tensor) -> Tensor:
        keys, values = self.cache(step, "source")
        step.source_attention.append(weights := (self.scores(query, keys) + step.source_bias).softmax(-1))
        return weights @ values


class _Positions(nn.Module):
    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.table = nn.Buffer(table)

    def forward(self, *_: Any, **__: Any) -> Tensor:
        return self.table[_step.get().inputs[POSITION]].unsqueeze(1)


class DecoderStep(nn.Module):
    """Gives the logits, each layer's new key and value, and the attention of any `alignment_heads`."""

    def __init__(self, model: Any, alignment_heads: Sequence[tuple[int, int]] = ()) -> None:
        """`model` is left unchanged: this module works on a copy that shares its weights."""
        super().__init__()
        self.model = copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers())})
        self._alignment_heads = alignment_heads
        self._source_width = model.get_encoder().config.hidden_size
        decoder = self.model.get_decoder()
        family = _family_of(decoder)
        own = _parents_of(decoder, family.own)
        self.positions, self.bias_by_distance = self._replace_positions(decoder, getattr(own[0], family.own))
        for layer, parent in enumerate(own):
            setattr(parent, family.own, _OwnAttention(getattr(parent, family.own), family, layer))
        self.source_attentions = nn.ModuleList()
        for layer, parent in enumerate(_parents_of(decoder, family.source)):
            self.source_attentions.append(_SourceAttention(getattr(parent, family.source), family, layer))
            setattr(parent, family.source, self.source_attentions[-1])

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        tokens = inputs[LAST_TOKEN]
        is_source = _places(inputs["source_0"]) < inputs[SOURCE_LENGTH][:, None]
        step = _Step(inputs, self._own_bias(inputs), torch.where(is_source, 0.0, _HIDDEN)[:, None, None])
        outer = _step.set(step)
        try:
            logits = self._run(tokens[:, None]).logits.squeeze(1)
        finally:
            _step.reset(outer)
        outputs = logits, torch.cat(step.new_states, dim=2).transpose(1, 2)
        aligned = [step.source_attention[layer][:, head] for layer, head in self._alignment_heads]
        return (*outputs, torch.cat(aligned, dim=1)) if aligned else outputs

    def _run(self, tokens: Tensor) -> Any:
        unread = BaseModelOutput(
            last_hidden_state=torch.zeros(tokens.shape[0], 1, self._source_width, device=tokens.device)
        )
        return self.model(encoder_outputs=unread, decoder_input_ids=tokens, use_cache=False, return_dict=True)

    def _own_bias(self, inputs: dict[str, Tensor]) -> Tensor:
        """The self-attention bias for the new token, followed by that for each position of the cache."""
        earlier = inputs[POSITION][:, None] - _places(inputs["own_0"])
        distances = torch.cat([torch.zeros_like(earlier[:, :1]), torch.where(earlier > 0, earlier, -1)], dim=1)
        bias = torch.where(distances >= 0, 0.0, _HIDDEN)[:, None, None]
        if self.bias_by_distance is None:
            return bias
        return bias + self.bias_by_distance[distances.clamp(min=0)].transpose(1, 2).unsqueeze(2)

    def _replace_positions(self, decoder: Any, first_attention: Any) -> tuple[int, Tensor | None]:
        """Returns the number of positions and, for T5, the attention bias for each distance and head."""
        if getattr(first_attention, "has_relative_attention_bias", False):
            bias = first_attention.compute_bias(_POSITIONS_WITHOUT_A_TABLE, 1)[0, :, :, 0]
            return _POSITIONS_WITHOUT_A_TABLE, nn.Buffer(bias.detach().T.contiguous())
        if not (parents := _parents_of(decoder, "embed_positions")):
            raise _unsupported(decoder)
        config = decoder.config
        count = getattr(config, "max_target_positions", None) or config.max_position_embeddings
        tables: list[Tensor] = []

        def keep(module: Any, arguments: Any, table: Tensor) -> None:
            tables.append(table.detach().reshape(count, -1))
            raise StopIteration  # the layers need not run

        not_padding = int(config.pad_token_id == 0)  # some models give the pad token no position
        with parents[0].embed_positions.register_forward_hook(keep), suppress(StopIteration):
            self._run(torch.full((1, count), not_padding))
        parents[0].embed_positions = _Positions(tables[0])
        return count, None


class SourceStates(nn.Module):
    """The encoder, and the projections of its output that each decoder layer attends to."""

    def __init__(self, model: Any, step: DecoderStep) -> None:
        super().__init__()
        self.encoder = model.get_encoder()
        self.adapter = getattr(model, "enc_to_dec_proj", nn.Identity())
        layers: Any = step.source_attentions
        self.projections = nn.ModuleList(each for layer in layers for each in (layer.key, layer.value))

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        hidden = self.adapter(self.encoder(**inputs, return_dict=True).last_hidden_state)
        return torch.cat([projection(hidden) for projection in self.projections], dim=-1)


def _places(cache: Tensor) -> Tensor:
    return torch.arange(cache.shape[2], device=cache.device)


def _parents_of(decoder: nn.Module, name: str) -> list[Any]:
    return [module for module in decoder.modules() if isinstance(getattr(module, name, None), nn.Module)]


def _family_of(decoder: nn.Module) -> _Family:
    for family in _FAMILIES:
        attentions = [
            getattr(parent, name) for name in (family.own, family.source) for parent in _parents_of(decoder, name)
        ]
        if _parents_of(decoder, family.source) and all(
            hasattr(x, name) for x in attentions for name in family.projections
        ):
            return family
    raise _unsupported(decoder)


def _unsupported(decoder: nn.Module) -> SourceError:
    return SourceError(
        f"ortserve cannot generate with a {type(decoder).__name__}; it serves decoders that are built like those of "
        "T5, BART, Marian, TrOCR and Whisper"
    )
