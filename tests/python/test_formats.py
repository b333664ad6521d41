"""nybble.quantize against the formats' definitions in ml_dtypes, and against ModelOpt."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from modelopt.torch.quantization import qtensor

import nybble

E2M1, E4M3, E8M0 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
F32 = np.float32
FORMATS = ["nvfp4", "mxfp4", "mxfp8", "fp8", "fp8-channel", "fp8-block", "int8", "int4"]


def cast(x, dtype):
    """Saturates and rounds to nearest even."""
    if dtype in (np.int8, ml_dtypes.int4):
        return np.clip(np.rint(x), ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)
    largest = F32(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -largest, largest).astype(dtype).astype(F32)


def block_maxima(x, size, axis=-1):
    """For each value, the largest magnitude of its block."""
    maxima = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[axis], size), axis)
    return maxima.take(np.arange(x.shape[axis]) // size, axis)


def nonzero(scale):
    return np.where(scale > 0, scale, F32(1))


def definition(x, format):
    """What float32 values become."""
    if format == "nvfp4":
        global_scale = nonzero(np.abs(x).max() / F32(2688))
        scale = np.maximum(nonzero(block_maxima(x, 16) / (6 * global_scale)), F32(2**-9))
        element, step = E2M1, cast(scale, E4M3) * global_scale
    elif format.startswith("mx"):
        element = E2M1 if format == "mxfp4" else E4M3
        ratio = nonzero(block_maxima(x, 32) / F32(ml_dtypes.finfo(element).max))
        step = np.exp2(np.ceil(np.log2(ratio.astype(np.float64)))).astype(F32)
    else:
        rows, tiles = block_maxima(x, x.shape[-1]), block_maxima(x, 128)
        element, amax, largest = {
            "fp8": (E4M3, np.abs(x).max(), 448),
            "fp8-channel": (E4M3, rows, 448),
            "fp8-block": (E4M3, block_maxima(tiles, 128, -2) if x.ndim > 1 else tiles, 448),
            "int8": (np.int8, rows, 127),
            "int4": (ml_dtypes.int4, tiles, 7.5),
        }[format]
        step = nonzero(amax / F32(largest))
    return cast(x / step, element) * step


@st.composite
def strided_arrays(draw):
    """Any rank and strides, with zeros and with magnitudes that differ from block to block."""
    shape = (
        *draw(arrays.array_shapes(min_dims=0, max_dims=4, max_side=3)),
        draw(st.integers(1, 300)),
    )
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    octaves = random.integers(-draw(st.integers(1, 24)), 0, shape[-1] // 16 + 1).repeat(16)
    x = random.standard_normal(shape) * np.exp2(octaves[: shape[-1]] + draw(st.integers(-40, 40)))
    x = (x * (random.random(shape) < draw(st.sampled_from([1, 0.1, 0])))).astype(F32)
    x = x.transpose(draw(st.permutations(range(x.ndim))))
    return x[..., :: draw(st.sampled_from([1, -1, 2]))]


@pytest.mark.parametrize("format", FORMATS)
@given(x=strided_arrays())
def test_values_equal_the_definition(format, x):
    q = nybble.quantize(x, format)
    assert q.shape == x.shape
    np.testing.assert_array_equal(q.dequantize(), definition(x, format))
    rebuilt = nybble.QuantizedTensor(format, q.shape, q.codes, q.scales, q.global_scale)
    np.testing.assert_array_equal(rebuilt.dequantize(), q.dequantize())


def test_every_code_and_scale_decodes_as_in_ml_dtypes():
    nibbles = np.tile(np.arange(16, dtype=np.uint8), (127, 1))
    scales = np.arange(127, dtype=np.uint8)[:, None]
    q = nybble.QuantizedTensor(
        "nvfp4", (127, 16), nibbles[:, ::2] | nibbles[:, 1::2] << 4, scales, 3.0
    )
    expected = nibbles.view(E2M1).astype(F32) * scales.view(E4M3).astype(F32) * 3
    np.testing.assert_array_equal(q.dequantize(), expected)

    codes = np.tile(np.arange(256, dtype=np.uint8), (240, 1))
    scales = np.arange(240, dtype=np.uint8)[:, None]
    q = nybble.QuantizedTensor("mxfp8", codes.shape, codes, scales.repeat(8, 1))
    expected = codes.view(E4M3).astype(F32) * scales.view(E8M0).astype(F32)
    np.testing.assert_array_equal(q.dequantize(), expected)


def as_bytes(x):
    return x.contiguous().flatten().view(torch.uint8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_parts_equal_modelopts_bit_for_bit(format, dtype):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(3, 200, 1024, generator=generator) * torch.logspace(-5, 1, 1024)
    x = x.to(dtype)
    codes, *scales = (
        qtensor.NVFP4QTensor.quantize(x, 16)
        if format == "nvfp4"
        else qtensor.MXFP8QTensor.quantize(x)
    )
    q = nybble.quantize(x, format)
    for found, expected in zip(
        (q.codes, q.scales, q.global_scale), (codes._quantized_data, *scales), strict=False
    ):
        assert found.shape == expected.shape
        assert torch.equal(as_bytes(found), as_bytes(expected))


def test_modelopts_parts_decode_though_it_pads_a_short_block():
    x = torch.randn(5, 40, generator=torch.Generator().manual_seed(0))
    codes, scales, global_scale = qtensor.NVFP4QTensor.quantize(x, 16)
    q = nybble.QuantizedTensor("nvfp4", x.shape, codes._quantized_data, scales, global_scale)
    np.testing.assert_array_equal(q.dequantize(), definition(x.numpy(), "nvfp4"))


def test_a_block_of_zeros_among_small_weights_gets_no_nan_scale():
    x = np.full((2, 64), 0.02, F32)
    x[1, 16:32] = 0
    q = nybble.quantize(x, "nvfp4")
    assert (q.scales < 0x7F).all()
    np.testing.assert_allclose(q.dequantize(), x, rtol=1e-6)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_values_that_are_not_finite_are_refused(format, bad):
    with pytest.raises(nybble.Error, match="NaN or infinity"):
        nybble.quantize(np.array([1, bad], F32), format)
