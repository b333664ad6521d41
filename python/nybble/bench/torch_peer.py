"""PyTorch's products: cuBLAS on a GPU, oneDNN on the CPU."""

import torch
from torch import Tensor
from torch.nn import functional

from nybble.bench.peer import Peer, Product, Routes, for_each_expert

_FP8_MAX = 448


class Bf16(Peer):
    def __init__(self, weight: Tensor, bias: Tensor | None, experts: int) -> None:
        self.values = weight.float()
        self._weight = for_each_expert(weight, experts)
        self._bias = None if bias is None else for_each_expert(bias, experts)

    def bind(self, x: Tensor, routes: Routes | None) -> Product:
        weight, bias = self._weight, self._bias
        if routes is None:
            return lambda x: functional.linear(x, weight, bias)
        ends = routes.ends.int()
        if bias is None:
            return lambda x: torch._grouped_mm(x, weight.mT, ends)
        row_experts = routes.experts.flatten()[routes.order]
        return lambda x: torch._grouped_mm(x, weight.mT, ends) + bias[row_experts]


class Fp8(Peer):
    """A linear layer with one scale for each side. It is given its input already quantized."""

    def __init__(self, weight: Tensor, bias: Tensor | None, experts: int) -> None:
        self._codes, self._scale = _quantize(weight[0])
        self._bias = None if bias is None else bias[0]
        self.values = self._codes.float()[None] * self._scale

    def bind(self, x: Tensor, routes: Routes | None) -> Product:
        codes, scale = _quantize(x)
        return lambda _: torch._scaled_mm(
            codes, self._codes.T, scale, self._scale, self._bias, out_dtype=torch.bfloat16
        )


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().max().float() / _FP8_MAX
    return (x.float() / scale).to(torch.float8_e4m3fn), scale
