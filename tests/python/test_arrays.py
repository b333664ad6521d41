"""Arrays of every kind go in, and the same kind comes back."""

import gc
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import nybble

# Exact in every float type and in MXFP8, so quantizing changes nothing.
X = np.random.default_rng(0).integers(-8, 9, (6, 64)).astype(np.float32)


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def unaligned(x):
    records = np.zeros(x.shape, [("pad", np.uint8), ("value", np.float32)])
    records["value"] = x
    return records["value"]


NUMPY_FORMS = {
    "float64": lambda x: x.astype(np.float64),
    "float16": lambda x: x.astype(np.float16),
    "bfloat16": lambda x: x.astype(ml_dtypes.bfloat16),
    "strided bfloat16": lambda x: x.astype(ml_dtypes.bfloat16)[::-1, ::2],
    "big-endian": lambda x: x.astype(">f4"),
    "read-only": read_only,
    "unaligned": unaligned,
    "transposed": np.transpose,
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], (2, 3, 64)),
    "empty": lambda x: x[:0],
    "list": lambda x: x.tolist(),
}
TORCH_FORMS = {
    "float64": lambda x: x.double(),
    "bfloat16": lambda x: x.bfloat16(),
    "parameter": torch.nn.Parameter,
    "transposed": lambda x: x.T,
    "offset": lambda x: x[1:, 3:35],
    "expanded": lambda x: x[0].expand(2, 3, 64),
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("form", NUMPY_FORMS)
def test_numpy_arrays_come_back_as_numpy(form):
    x = NUMPY_FORMS[form](X)
    q = nybble.quantize(x, "mxfp8")
    assert (q.format, q.shape, q.global_scale) == ("mxfp8", np.shape(x), None)
    assert q.codes.dtype == q.scales.dtype == np.uint8
    np.testing.assert_array_equal(q.dequantize(), np.asarray(x, np.float32), strict=True)


@pytest.mark.parametrize("form", TORCH_FORMS)
def test_torch_tensors_come_back_on_their_device(form, device):
    x = TORCH_FORMS[form](torch.from_numpy(X).to(device))
    q = nybble.quantize(x, "mxfp8")
    assert (q.codes.dtype, q.codes.device) == (torch.uint8, x.device)
    assert torch.equal(q.dequantize(), x.float())


def test_any_other_dlpack_array_is_read():
    class Foreign:
        def __dlpack__(self, **options):
            return X.__dlpack__(**options)

    np.testing.assert_array_equal(nybble.quantize(Foreign(), "mxfp8").dequantize(), X)


def test_parts_may_be_float8_views_and_a_python_float(device):
    q = nybble.quantize(torch.from_numpy(X).to(device), "nvfp4")
    scales = q.scales.view(torch.float8_e4m3fn)
    again = nybble.QuantizedTensor("nvfp4", q.shape, q.codes, scales, float(q.global_scale))
    assert torch.equal(again.dequantize(), q.dequantize())


def test_results_outlive_what_made_them():
    codes = nybble.quantize(X, "fp8").codes
    expected = codes.copy()
    layer = nybble.Linear(X.copy())
    gc.collect()
    nybble.quantize(-X, "fp8")
    np.testing.assert_array_equal(codes, expected)
    np.testing.assert_array_equal(layer(X), X @ X.T)


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "fp8-block", "int4"])
def test_a_quantized_tensor_can_be_pickled(format):
    q = nybble.quantize(X, format)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(q)).dequantize(), q.dequantize())


def test_a_forked_child_can_go_on_working(scripted_model):
    script = (
        "import os, signal, sys, nybble;"
        "llm = nybble.LLM(sys.argv[1], 'cpu', threads=2);"
        "before = llm.logits([1, 2]);"
        "child = os.fork();"
        "signal.alarm(60);"
        "assert (llm.logits([1, 2]) == before).all();"
        "assert child == 0 or os.wait()[1] == 0"
    )
    subprocess.run([sys.executable, "-c", script, scripted_model], check=True)


def test_torch_is_never_imported_for_a_caller_who_lacks_it(scripted_model):
    script = (
        "import sys, numpy, nybble;"
        "x = numpy.ones((4, 32), 'float32');"
        "nybble.Linear(nybble.quantize(x, 'nvfp4'))(x);"
        "nybble.LLM(sys.argv[1]).logits([1, 2]);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, scripted_model], check=True)


@pytest.mark.parametrize(
    ("x", "format", "message"),
    [
        (X.astype(np.complex64), "nvfp4", "x: .*complex64"),
        (X.astype(np.int32), "nvfp4", "int32"),
        (X.astype(np.uint16), "nvfp4", "x: .*uint16"),
        (torch.ones(4, 16, dtype=torch.float8_e5m2), "nvfp4", "x: .*float8_e5m2"),
        (torch.ones(4, 16, device="meta"), "nvfp4", "x: .*cannot be read"),
        (None, "nvfp4", "x: expected an array, found NoneType"),
        (X, "nf4", "nf4"),
        (X, 4, "format: expected a string"),
    ],
)
def test_what_cannot_be_quantized_is_named(x, format, message):
    with pytest.raises(nybble.Error, match=message):
        nybble.quantize(x, format)
