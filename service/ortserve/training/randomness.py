"""Makes a graph's random draws its inputs. Drawn outside, they follow the user's seed, and a graph can be checked."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ortserve.errors import ConversionError
from ortserve.training.internals import is_random

aten = torch.ops.aten

# Those that read a tensor's shape at most, and never its values.
_DRAWS = {
    *(aten.rand, aten.rand_like, aten.randn, aten.randn_like, aten.randint, aten.randint_like, aten.randperm),
    *(aten.uniform, aten.normal_functional, aten.exponential),
}


@dataclass(frozen=True)
class Draw:
    like: torch.Tensor  # a fake one, whose sizes may be symbolic
    chance: float | None  # of True, for a mask
    make: Callable[[torch.Tensor], torch.Tensor]  # from an empty tensor of the right shape


def lift_draws(graph: fx.Graph) -> list[Draw]:
    """Adds an input for each, in the order in which PyTorch would draw them."""
    draws, last_input = [], [node for node in graph.nodes if node.op == "placeholder"][-1]
    for node in [node for node in graph.nodes if is_random(node.target)]:
        is_dropout = node.target is aten.native_dropout.default
        draws.append(_dropout_draw(node) if is_dropout else _draw(node))
        with graph.inserting_after(last_input):
            last_input = graph.placeholder(f"draw_{len(draws)}")
        last_input.meta["val"] = draws[-1].like
        if is_dropout:
            _apply_mask(graph, node, last_input)
        else:
            node.replace_all_uses_with(last_input)
        graph.erase_node(node)
    return draws


def _mask(like: torch.Tensor, chance: float) -> Draw:
    return Draw(like, chance, lambda empty: empty.bernoulli_(chance))


def _dropout_draw(node: Any) -> Draw:
    return _mask(node.meta["val"][1], 1 - node.args[1])


def _draw(node: Any) -> Draw:
    target, like = node.target, node.meta["val"]
    if target is aten.bernoulli.p:
        return _mask(like, node.args[1] if len(node.args) > 1 else node.kwargs.get("p", 0.5))
    if target.overloadpacket not in _DRAWS or any(isinstance(each, fx.Node) for each in node.args[1:]):
        raise ConversionError(f"{target} draws random numbers that depend on a tensor's values")

    def maker(argument: Any) -> Callable[[torch.Tensor], Any]:
        if isinstance(argument, fx.Node):
            return (lambda empty: empty) if isinstance(argument.meta["val"], torch.Tensor) else len
        return (lambda empty: empty.shape) if isinstance(argument, list | tuple) else lambda _: argument

    if target.overloadpacket is aten.randint and isinstance(node.args[0], fx.Node):
        raise ConversionError(f"{target} draws random numbers up to a size that varies")
    arguments, keywords = list(map(maker, node.args)), node.kwargs
    return Draw(like, None, lambda empty: target(*(make(empty) for make in arguments), **keywords))


def _apply_mask(graph: fx.Graph, dropout: Any, mask: fx.Node) -> None:
    source, rate = dropout.args[:2]
    with graph.inserting_before(dropout):
        kept = graph.call_function(aten.mul.Tensor, (source, mask))
        scaled = graph.call_function(aten.mul.Tensor, (kept, 1 / (1 - rate) if rate < 1 else 0))
    kept.meta["val"] = scaled.meta["val"] = dropout.meta["val"][0]
    for user in list(dropout.users):
        assert user.target is operator.getitem
        user.replace_all_uses_with((scaled, mask)[user.args[1]])
        graph.erase_node(user)
