"""Transformer layers whose feed-forward part is a mixture of experts. Tensors are [length, batch, d_model]."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional

from ort_moe._losses import Ratios
from ort_moe._options import Options, read_options
from ort_moe.experts import FFNExpert, Function, MergedFFNExpert
from ort_moe.grids import DistributionGrid
from ort_moe.moe import MixtureOfExperts
from ort_moe.topKgate import TopKGate

__all__ = [
    "LanguageExpertMoEDecoderLayer",
    "LanguageExpertMoEEncoderLayer",
    "TransformerMoEDecoderLayer",
    "TransformerMoEEncoderLayer",
]

Experts = MergedFFNExpert | nn.ModuleList | Sequence[nn.Module]

_ACTIVATIONS: dict[Any, Function] = {"relu": functional.relu, "gelu": functional.gelu}


class _Layer(nn.Module):
    _is_encoder: ClassVar[bool]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = "relu",
        nexperts: int = 64,
        balance_ratio: Ratios = 0.01,
        gate: TopKGate | None = None,
        expertslist: Experts | None = None,
        distribution_grid: DistributionGrid | None = None,
        options: Options = None,
    ) -> None:
        super().__init__()
        function = _ACTIVATIONS.get(activation, activation)
        grid = distribution_grid or DistributionGrid()
        if isinstance(function, str):
            raise ValueError(f"activation must be 'relu', 'gelu' or a function, not {activation!r}")
        gate = gate or TopKGate(d_model, nexperts, grid, balance_ratio, k=1 if self._is_encoder else 2)
        count = len(grid.local_experts(gate.wg.out_features))
        if expertslist is None and read_options(options)["merged_experts"]:
            expertslist = MergedFFNExpert(d_model, dim_feedforward, count, grid, function)
        elif expertslist is None:
            expertslist = [FFNExpert(d_model, dim_feedforward, grid, function) for _ in range(count)]
        self.self_attn = nn.MultiheadAttention(d_model, nhead, dropout)
        if not self._is_encoder:
            self.multihead_attn = nn.MultiheadAttention(d_model, nhead, dropout)
        self.moe = MixtureOfExperts(gate, expertslist, grid, self._is_encoder, options)
        self.dropout = nn.Dropout(dropout)
        self.norm1 = nn.LayerNorm(d_model)
        self.norm2 = nn.LayerNorm(d_model)
        if not self._is_encoder:
            self.norm3 = nn.LayerNorm(d_model)

    def _attended(
        self, attention: nn.Module, x: Tensor, to: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool
    ) -> Tensor:
        found = attention(x, to, to, padding, need_weights=False, attn_mask=mask, is_causal=bool(is_causal))[0]
        total: Tensor = x + self.dropout(found)
        return total

    def _mixed(self, x: Tensor, padding: Tensor | None) -> Tensor:
        # A padding mask is True where there is padding; as floats, minus infinity or one of its usual stand-ins.
        nonpadding = None if padding is None else (padding > -1e4 if padding.is_floating_point() else ~padding).t()
        total: Tensor = x + self.dropout(self.moe(x, nonpadding))
        return total


class TransformerMoEEncoderLayer(_Layer):
    """Its default gate is top-1."""

    _is_encoder = True

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Any:
        src = self.norm1(self._attended(self.self_attn, src, src, src_mask, src_key_padding_mask, is_causal))
        return self.norm2(self._mixed(src, src_key_padding_mask))


class TransformerMoEDecoderLayer(_Layer):
    """Its default gate is top-2."""

    _is_encoder = False

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Any:
        tgt = self.norm1(self._attended(self.self_attn, tgt, tgt, tgt_mask, tgt_key_padding_mask, tgt_is_causal))
        tgt = self.norm2(
            self._attended(self.multihead_attn, tgt, memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        )
        return self.norm3(self._mixed(tgt, tgt_key_padding_mask))


class _ByLanguage(nn.Module):
    """A whole layer for each language. A `gate` or `expertslist` is shared by all of them."""

    _layer: ClassVar[type[_Layer]]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = "relu",
        nexperts: int = 64,
        balance_ratio: Ratios = 0.01,
        gate: TopKGate | None = None,
        expertslist: Experts | None = None,
        nlang_experts: int = 4,
        distribution_grid: DistributionGrid | None = None,
        options: Options = None,
    ) -> None:
        super().__init__()
        shared = (d_model, nhead, dim_feedforward, dropout, activation, nexperts, balance_ratio, gate, expertslist)
        self.experts = nn.ModuleDict(
            {f"seq2seq{number}": self._layer(*shared, distribution_grid, options) for number in range(nlang_experts)}
        )

    def _chosen(self, lang_id: int | None) -> nn.Module:
        """The other languages forget their losses, which belong to an earlier step."""
        if (name := f"seq2seq{lang_id}") not in self.experts:
            raise ValueError(f"lang_id must be from 0 to {len(self.experts) - 1}, not {lang_id}")
        for gate in self.modules():
            if isinstance(gate, TopKGate):
                gate.loss = None
        return self.experts[name]


class LanguageExpertMoEEncoderLayer(_ByLanguage):
    _layer = TransformerMoEEncoderLayer

    def forward(self, src: Tensor, lang_id: int | None = None, **masks: Any) -> Any:
        return self._chosen(lang_id)(src, **masks)


class LanguageExpertMoEDecoderLayer(_ByLanguage):
    _layer = TransformerMoEDecoderLayer

    def forward(self, tgt: Tensor, memory: Tensor, lang_id: int | None = None, **masks: Any) -> Any:
        return self._chosen(lang_id)(tgt, memory, **masks)
