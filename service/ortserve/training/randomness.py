"""Makes a graph's random draws its inputs. Drawn outside, they follow the user's seed, and a graph can be checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ortserve.errors import ConversionError
from ortserve.training.operators import is_random

aten = torch.ops.aten

# Those that read a tensor's shape at most, and never its values.
_DRAWS = {
    *(aten.rand, aten.rand_like, aten.randn, aten.randn_like, aten.randint, aten.randint_like, aten.randperm),
    *(aten.uniform, aten.normal_functional, aten.exponential),
}


@dataclass(frozen=True)
class Draw:
    like: torch.Tensor  # a fake one, whose sizes may be symbolic
    chance: float | None  # of a 1, for a mask
    make: Callable[[torch.Tensor], torch.Tensor]  # from an empty tensor of the right shape


def lift_draws(graph: fx.Graph) -> list[Draw]:
    """Adds an input for each, in the order in which PyTorch would draw them."""
    draws = []
    last_input = [node for node in graph.nodes if node.op == "placeholder"][-1]
    for node in [node for node in graph.nodes if is_random(node.target)]:
        draws.append(_draw(node))
        with graph.inserting_after(last_input):
            last_input = graph.placeholder(f"draw_{len(draws)}")
        last_input.meta["val"] = draws[-1].like
        node.replace_all_uses_with(last_input)
        graph.erase_node(node)
    return draws


def _draw(node: Any) -> Draw:
    target = node.target
    like = node.meta["val"]
    if target is aten.bernoulli.p:
        chance = node.args[1] if len(node.args) > 1 else node.kwargs.get("p", 0.5)
        return Draw(like, chance, lambda empty: empty.bernoulli_(chance))
    if target.overloadpacket not in _DRAWS or any(isinstance(each, fx.Node) for each in node.args[1:]):
        raise ConversionError(f"{target} draws random numbers that depend on a tensor's values")

    def maker(argument: Any) -> Callable[[torch.Tensor], Any]:
        if isinstance(argument, fx.Node):
            return (lambda empty: empty) if isinstance(argument.meta["val"], torch.Tensor) else len
        return (lambda empty: empty.shape) if isinstance(argument, list | tuple) else lambda _: argument

    if target.overloadpacket is aten.randint and isinstance(node.args[0], fx.Node):
        raise ConversionError(f"{target} draws random numbers up to a size that varies")
    arguments = list(map(maker, node.args))
    keywords = node.kwargs
    return Draw(like, None, lambda empty: target(*(make(empty) for make in arguments), **keywords))
