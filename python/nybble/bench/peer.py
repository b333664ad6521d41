"""What a peer gives the benchmark: matrix products, from which it assembles layers."""

import abc
import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from nybble.bench.shapes import LayerShape

# Expert e has the weights of expert e % DISTINCT_EXPERTS, in memory of its own.
DISTINCT_EXPERTS = 3

Product: TypeAlias = Callable[[Tensor], Tensor]


@dataclasses.dataclass
class Routes:
    """A pair is a token with one of its experts."""

    experts: Tensor  # [tokens, top_k]
    shares: Tensor
    order: Tensor  # The pairs, sorted by expert.
    ends: Tensor  # Of each expert's run in that order.

    @classmethod
    def of(cls, logits: Tensor, top_k: int) -> "Routes":
        chosen, experts = logits.topk(top_k)
        counts = experts.flatten().bincount(minlength=logits.shape[1])
        order = experts.flatten().argsort(stable=True)
        return cls(experts, chosen.softmax(-1), order, counts.cumsum(0))


class Peer(abc.ABC):
    """One copy of one matrix, or of a stack of them, in a peer's own form."""

    values: Tensor  # What the distinct matrices stand for, in float32.
    sorts_rows = True  # Whether experts take and give pairs in sorted order.

    @abc.abstractmethod
    def __init__(self, weight: Tensor, bias: Tensor | None, experts: int) -> None:
        """`weight` is bf16 [distinct matrices, outputs, inputs]; 0 experts make a linear layer."""

    @abc.abstractmethod
    def bind(self, x: Tensor, routes: Routes | None) -> Product:
        """Does the untimed work for inputs of the shape of `x`."""

    def activate(self, shape: LayerShape, x: Tensor) -> Tensor:
        return activate(shape, x)


def activate(shape: LayerShape, x: Tensor) -> Tensor:
    """The gate is the first half of a gated layer's outputs."""
    gate, up = x.chunk(2, -1) if shape.gated else (x, x)
    match shape.activation:
        case "swiglu" | "silu":
            gate = functional.silu(gate)
        case "geglu" | "gelu":
            gate = functional.gelu(gate)
        case "geglu_tanh" | "gelu_tanh":
            gate = functional.gelu(gate, approximate="tanh")
        case "relu2":
            gate = gate.relu().square()
        case "clamped_swiglu":
            gate = gate.clamp(max=7)
            gate, up = gate * (1.702 * gate).sigmoid(), up.clamp(-7, 7) + 1
    return gate * up if shape.gated else gate


def for_each_expert(distinct: Tensor, experts: int) -> Tensor:
    """A new stack from the distinct matrices, or the one matrix of a linear layer."""
    if not experts:
        return distinct[0].clone()
    # As bytes, since PyTorch cannot index all of its 8-bit types.
    rows = distinct.contiguous().view(len(distinct), -1).view(torch.uint8)
    stack = rows[torch.arange(experts, device=rows.device) % len(distinct)]
    return stack.view(distinct.dtype).view(experts, *distinct.shape[1:])
