"""The products of humming-kernels, with its own heuristics and its own activation kernel."""

from typing import Any

import torch
from humming.layer import HummingLayer
from humming.ops import process_input
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config
from torch import Tensor

from nybble.bench.peer import Peer, Product, Routes, for_each_expert
from nybble.bench.shapes import LayerShape

_E2M1 = {"dtype": "float4e2m1"}
_WEIGHT_CONFIGS: dict[str, dict[str, Any]] = {
    "nvfp4": _E2M1 | {"group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "mxfp4": _E2M1 | {"group_size": 32, "scale_dtype": "float8e8m0"},
    "fp8": {"dtype": "float8e4m3"},
    "fp8-channel": {"dtype": "float8e4m3"},
    "int8": {"dtype": "int8"},
    "int4": {"dtype": "int4", "group_size": 128},
}
_INPUT_TYPES = {"fp8": "float8e4m3", "int8": "int8"}

# As CUDA expressions. A gated layer multiplies by `b`.
_SILU = "a / (1.0f + __expf(-a))"
_GELU = "a * normcdff(a)"
_GELU_TANH = "0.5f * a * (1.0f + tanhf(0.7978845608f * (a + 0.044715f * a * a * a)))"
_ACTIVATIONS = {
    "silu": _SILU,
    "gelu": _GELU,
    "gelu_tanh": _GELU_TANH,
    "relu2": "fmaxf(a, 0.0f) * fmaxf(a, 0.0f)",
    "swiglu": f"b * {_SILU}",
    "geglu": f"b * {_GELU}",
    "geglu_tanh": f"b * {_GELU_TANH}",
    "clamped_swiglu": "(fminf(fmaxf(b, -7.0f), 7.0f) + 1.0f) * fminf(a, 7.0f)"
    " / (1.0f + __expf(-1.702f * fminf(a, 7.0f)))",
}


class Humming(Peer):
    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        experts: int,
        *,
        format: str,
        activations: str,
        gemm_type: str,
    ) -> None:
        self._gemm_type = gemm_type
        self.sorts_rows = gemm_type != "indexed"
        self._layer = layer = HummingLayer(
            shape_n=weight.shape[1],
            shape_k=weight.shape[2],
            weight_config=dict(_WEIGHT_CONFIGS[format]),
            input_config={"dtype": _INPUT_TYPES.get(activations, "bfloat16")},
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            num_experts=experts or None,
            has_bias=bias is not None,
            torch_dtype=torch.bfloat16,
        )
        schema = layer.weight_schema
        tensors = schema.quant_tensor(weight, schema, torch.bfloat16)
        self.values = schema.dequant_tensors(tensors).float()
        for name, tensor in (tensors if bias is None else tensors | {"bias": bias}).items():
            stack = torch.atleast_1d(for_each_expert(tensor, experts))
            setattr(layer, name, torch.nn.Parameter(stack, requires_grad=False))
        layer.transform()

    def bind(self, x: Tensor, routes: Routes | None) -> Product:
        rows = len(x) if routes is None else routes.experts.numel()
        tiles = get_heuristics_config(self._layer.humming_config, rows, gemm_type=self._gemm_type)
        settings = {"compute_config": {"gemm_type": self._gemm_type}, "tuning_config": tiles}
        if routes is not None:
            _, *tables = generate_moe_tensors(
                routes.experts.int(), len(routes.ends), self._gemm_type, tiles["block_shape"][0]
            )
            names = ("expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded")
            settings |= dict(zip(names, tables, strict=True), top_k=rows // len(x))
        return lambda x: self._layer(x, **settings)

    def activate(self, shape: LayerShape, x: Tensor) -> Tensor:
        if shape.activation == "none":
            return x
        return process_input(
            x,
            activation_type="binary_split" if shape.gated else "unary",
            activation_impl=_ACTIVATIONS[shape.activation],
        )[0]
