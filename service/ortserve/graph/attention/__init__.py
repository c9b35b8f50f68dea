"""Finds attention in a graph by its structure, with what its mask means, and lowers it to ONNX Runtime's kernels."""

from dataclasses import dataclass

# Tokens. Only a longer row gets a kernel that takes no mask, and such a row is never padded. So a row has the same
# kernel alone as in any batch. Two kernels round differently, and in INT8 that would change the answer.
LONGEST_PADDED = 256
MASKS_ONLY_KEYS = "ortserve.masks_only_keys"  # in a node's `meta`: every query sees the same keys, with no other bias


@dataclass(frozen=True)
class Kernels:
    """What a provider runs well."""

    branches: bool = False  # If and Loop cost little, and so does a kernel for rotary positions
    causal: bool = False  # GroupQueryAttention needs no square array


@dataclass(frozen=True)
class AttentionLayers:
    """How many of a graph's attention layers run in each way."""

    linear: int = 0  # fused, in memory that grows with the length and not with its square
    square: int = 0  # fused, with a bias for each pair of positions
    plain: int = 0  # as the products and the softmax of the bundle's graph

    @property
    def are_any_fused(self) -> bool:
        return bool(self.linear or self.square)

    @property
    def are_all_linear(self) -> bool:
        return self.linear > 0 and not (self.square or self.plain)

    def __str__(self) -> str:
        ways = {"fused": self.linear, "fused with a square bias": self.square, "not fused": self.plain}
        return ", ".join(f"{count} {way}" for way, count in ways.items() if count) or "none"
