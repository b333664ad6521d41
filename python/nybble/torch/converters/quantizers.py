"""ModelOpt's two ops, each of which quantizes and dequantizes. Bit counts include the sign."""

import torch

from nybble._native import Error
from nybble.torch.converters.registry import converts
from nybble.torch.segment import Operand, Segment, Type, as_tensor, is_constant
from nybble.torch.weights import BLOCKS, FP8_LARGEST, LEAST_AMAX, Grid, RoundedWeight

NAMESPACE = "tensorrt"

# By the bits and exponent bits of an element, and then of its scale.
_BLOCK_FORMATS = {(4, 2, 8, 4): "nvfp4", (4, 2, 9, 8): "mxfp4", (8, 4, 9, 8): "mxfp8"}
_FP8 = Grid(-FP8_LARGEST, FP8_LARGEST, is_fp8=True)
_INT8 = Grid(-128, 127)


def _is_kept(s: Segment, format: str) -> bool:
    """Whether the mode of activations keeps a rounding that the graph declares."""
    return s.activations in ("auto", "checkpoint", format)


def _checked(amax: Operand) -> Operand:
    if is_constant(amax) and not bool(((amax >= 0) & amax.isfinite()).all()):
        raise Error("amax: expected finite numbers of at least 0; was the model calibrated?")
    return amax


@converts("quantize_op", namespace=NAMESPACE)
def quantize_on_grid(
    s: Segment,
    out: Type,
    x: Operand,
    amax: Operand,
    num_bits: int,
    exponent_bits: int,
    unsigned: bool,
    narrow_range: bool,
) -> Operand:
    if (num_bits, exponent_bits) == (8, 4):
        grid = _FP8
    elif exponent_bits == 0:
        largest = 2 ** (num_bits - 1 + unsigned) - 1
        grid = Grid(0 if unsigned else -largest - (not narrow_range), largest)
    else:
        raise Error(f"expected E4M3 or integers, found {num_bits} bits with E{exponent_bits}")
    if amax is None:
        amax = torch.tensor(float(grid.largest))
    if is_constant(_checked(amax)) and is_constant(x):
        return RoundedWeight(as_tensor(x), grid, amax)

    format = "fp8" if grid.is_fp8 else "int8"
    if not _is_kept(s, format):
        return x
    if is_constant(amax) and amax.numel() == 1 and amax > LEAST_AMAX and grid in (_FP8, _INT8):
        return _quantize(s, x, format, float(amax))

    # A scale for each channel, or one that the graph computes: the op is spelled out.
    if is_constant(amax):
        ratio = grid.ratio(amax)
    else:
        has_range = s.apply("less", LEAST_AMAX, amax)
        ratio = s.apply("divide", grid.largest, amax)
        ratio = s.apply("where", has_range, ratio, grid.largest * grid.is_fp8)
    scaled = s.apply("multiply", x, ratio)
    if grid.is_fp8:
        codes = s.builder.quantize(scaled, "fp8", FP8_LARGEST)
    else:
        codes = s.apply("maximum", s.apply("round", scaled), grid.lowest)
        codes = s.apply("minimum", codes, grid.largest)
    return s.apply("divide", codes, s.apply("maximum", ratio, torch.finfo(torch.float32).tiny))


@converts("dynamic_block_quantize_op dynamic_block_quantize_op.overload", namespace=NAMESPACE)
def quantize_in_blocks(
    s: Segment, out: Type, x: Operand, block_size: int, amax: Operand, *bits: int
) -> Operand:
    format = _BLOCK_FORMATS.get(bits)  # type: ignore[arg-type]
    if format is None or block_size != BLOCKS[format]:
        raise Error(
            "expected NVFP4 in blocks of 16, or MXFP4 or MXFP8 in blocks of 32; found"
            f" {bits[0]}-bit elements in blocks of {block_size}, under {bits[2]}-bit scales"
        )
    amax = _checked(amax) if format == "nvfp4" else None
    is_calibrated = amax is None or is_constant(amax)
    if is_calibrated and is_constant(x):
        return RoundedWeight(as_tensor(x), format, amax)
    if not _is_kept(s, format):
        return x
    if is_calibrated:
        return _quantize(s, x, format, 0 if amax is None else float(amax.max()))
    # The graph computes the maximum, so the values are brought under a maximum of 1.
    largest = s.apply("maximum", s.reduce(s.reshape(amax, [-1]), "max", 0), LEAST_AMAX)
    unit = s.builder.quantize(s.apply("divide", x, largest), format, 1)
    return s.apply("multiply", unit, largest)


def _quantize(s: Segment, x: Operand, format: str, amax: float) -> Operand:
    rows = s.expr(x) if x.ndim else s.reshape(x, [1])
    return s.builder.quantize(rows, format, amax)
