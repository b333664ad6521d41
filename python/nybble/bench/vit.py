"""Vision towers with random weights, timed as a caller sees them: one call after another."""

import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_leaves

import nybble.torch
from nybble._native import Error

_TIMM_NAMES = {
    "pe-core-l": "vit_pe_core_large_patch14_336",
    "pe-core-g": "vit_pe_core_gigantic_patch14_448",
}
_QWEN_GRID_SIDE = 24
# The arguments of ModelOpt's op for each block format, but for the tensor and its maximum.
_BLOCK_FORMATS = {"nvfp4": (16, 4, 2, 8, 4), "mxfp4": (32, 4, 2, 9, 8), "mxfp8": (32, 8, 4, 9, 8)}
FORMATS = ("bf16", "fp8", *_BLOCK_FORMATS)
_ROUNDS = 7


def make_tower(name: str, frames: int, layers: int | None, device: str) -> tuple[nn.Module, Tensor]:
    """The model in bf16, and an input for it."""
    torch.manual_seed(0)
    with torch.device(device):
        model, x = _qwen(frames, layers) if name == "qwen3-vl" else _timm(name, frames, layers)
    # Buffers hold positions and their frequencies, which keep their types.
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model.eval().requires_grad_(False), x.bfloat16()


def _timm(name: str, frames: int, layers: int | None) -> tuple[nn.Module, Tensor]:
    import timm

    name = _TIMM_NAMES.get(name, name)
    if not timm.is_model(name):
        raise Error(f"model: expected pe-core-l, pe-core-g, qwen3-vl or timm's name, found {name}")
    model = timm.create_model(name, **({} if layers is None else {"depth": layers}))
    return model.bfloat16(), torch.randn(frames, *model.default_cfg["input_size"])


def _qwen(frames: int, layers: int | None) -> tuple[nn.Module, Tensor]:
    from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen

    config = qwen.Qwen3VLVisionConfig(out_hidden_size=4096, depth=layers or 27)
    config.deepstack_visual_indexes = [i for i in (8, 16, 24) if i < config.depth]
    grid = torch.tensor([[frames, _QWEN_GRID_SIDE, _QWEN_GRID_SIDE]])
    tower = nybble.torch.Qwen3VLTower(qwen.Qwen3VLVisionModel(config), grid)
    return tower, torch.randn(frames * _QWEN_GRID_SIDE**2, 1536)


def _define_quantize_ops() -> None:
    """ModelOpt's two ops, as far as export needs them, so that the benchmark runs without it."""
    if hasattr(torch.ops.tensorrt, "quantize_op"):
        return
    schemas = {
        "quantize_op": "Tensor amax, int bits, int exponent_bits, bool unsigned, bool narrow",
        "dynamic_block_quantize_op": "int size, Tensor amax, int a, int b, int c, int d",
    }
    for name, schema in schemas.items():
        torch.library.define(f"tensorrt::{name}", f"(Tensor input, {schema}) -> Tensor")
        torch.library.register_fake(f"tensorrt::{name}", lambda x, *_: torch.empty_like(x))


class _Quantizer(nn.Module):  # type: ignore[misc]
    def __init__(self, format: str, calibration: Tensor) -> None:
        super().__init__()
        self.format = format
        self.register_buffer("amax", calibration.abs().max())

    def forward(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_exporting():
            return x
        if self.format == "fp8":
            return torch.ops.tensorrt.quantize_op(x, self.amax, 8, 4, False, False)
        size, *bits = _BLOCK_FORMATS[self.format]
        return torch.ops.tensorrt.dynamic_block_quantize_op(x, size, self.amax, *bits)


def declare_format(model: nn.Module, x: Tensor, format: str) -> nn.Module:
    """A copy that exports with quantize ops where ModelOpt's default recipes put them."""
    _define_quantize_ops()
    model = copy.deepcopy(model)

    def quantize_input(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if not hasattr(module, "input_quantizer"):
            module.input_quantizer = _Quantizer(format, args[0])
        return module.input_quantizer(args[0]), *args[1:]

    for module in list(model.modules()):
        if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d):
            parametrize.register_parametrization(
                module, "weight", _Quantizer(format, module.weight)
            )
        if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d | nn.LayerNorm):
            module.register_forward_pre_hook(quantize_input)
    model(x)
    return model


def milliseconds(run: Callable[[Tensor], Any], x: Tensor) -> float:
    """The median of several rounds, each of about a tenth of a second."""

    def seconds_each(calls: int) -> float:
        torch.get_device_module(x.device).synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run(x)
        torch.get_device_module(x.device).synchronize()
        return (time.perf_counter() - start) / calls

    seconds_each(3)
    calls = max(1, round(0.1 / seconds_each(1)))
    return 1e3 * statistics.median(seconds_each(calls) for _ in range(_ROUNDS))


def measure(
    model: nn.Module, x: Tensor, formats: Sequence[str], with_compile: bool, **options: Any
) -> Iterator[dict[str, Any]]:
    """A row for eager PyTorch, for `torch.compile`, and for nybble in each format."""
    expected = tree_leaves(model(x))[0].float()

    def row(name: str, format: str, make: Callable[[], Any]) -> dict[str, Any]:
        start = time.perf_counter()
        run = make()
        difference = tree_leaves(run(x))[0].float() - expected
        error = float(difference.norm() / expected.norm())
        seconds = time.perf_counter() - start
        return {
            "name": name,
            "format": format,
            "milliseconds": milliseconds(run, x),
            "seconds_to_first_result": seconds,
            "distance_from_eager": error,
        }

    yield row("eager", "bf16", lambda: model)
    if with_compile:
        # This mode replays CUDA graphs, which is PyTorch's fastest for a few frames.
        yield row("torch.compile", "bf16", lambda: torch.compile(model, mode="reduce-overhead"))
    for format in formats:
        source = model if format == "bf16" else declare_format(model, x, format)
        exported = torch.export.export(source, (x,), strict=False)
        make = functools.partial(
            nybble.torch.compile, exported, require_full_compilation=True, **options
        )
        yield row("nybble", format, make)
