"""llama.cpp's tensor library, as llama-cpp-python ships it, and random weights in its types."""

import ctypes
import functools
import math
import platform
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any, TypeAlias

import gguf
import llama_cpp
import numpy as np
from llama_cpp._ggml import libggml
from numpy.typing import NDArray

from nybble._native import Error

Pointer: TypeAlias = int

# ggml's nearest type for each of our formats.
_TYPES = {
    "nvfp4": "nvfp4",
    "mxfp4": "mxfp4",
    "int4": "q4_0",
    "bf16": "bf16",
    "fp16": "f16",
    "fp32": "f32",
}
_EIGHT_BITS = "q8_0"
# Blocks are drawn from a pool of this many. It is a prime, so that neighbouring rows differ.
_POOL_BLOCKS = 4099


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


# A letter for the result, then one for each argument.
_LETTERS = {"p": c_void_p, "l": c_int64, "i": c_int, "f": c_float, "b": c_bool, "s": c_char_p}
_SIGNATURES = {
    "pS": "init",
    "p": "backend_cpu_init backend_cpu_buffer_type",
    "i": "cpu_has_avx2 cpu_has_avx512 cpu_has_avx512_vnni cpu_has_avx512_bf16 cpu_has_dotprod",
    "l": "tensor_overhead",
    "-p": "free backend_free backend_buffer_free gallocr_free",
    "pp": "backend_get_device backend_dev_backend_reg gallocr_new",
    "-pi": "backend_cpu_set_n_threads",
    "-pp": "build_forward_expand",
    "bpp": "backend_dev_supports_op gallocr_alloc_graph",
    "ipp": "backend_graph_compute",
    "ppp": "backend_alloc_ctx_tensors_from_buft silu gelu gelu_erf relu sqr",
    "pps": "backend_reg_get_proc_address",
    "pplb": "new_graph_custom",
    "pppp": "mul_mat add mul swiglu_split geglu_split geglu_erf_split",
    "ppppp": "mul_mat_id add_id",
    "ppppff": "swiglu_oai",
    "ppilll": "new_tensor_3d",
    "pppllll": "view_2d",
    "-ppll": "backend_tensor_set backend_tensor_get",
    "lipplllp": "quantize_chunk",
}


@functools.cache
def _function(name: str) -> Any:
    (letters,) = (letters for letters, names in _SIGNATURES.items() if name in names.split())
    types = [(_LETTERS | {"S": InitParams, "-": None})[letter] for letter in letters]
    function = libggml[f"ggml_{name}"]
    function.restype, function.argtypes = types[0], types[1:]
    return function


def call(name: str, *arguments: Any) -> Any:
    return _function(name)(*arguments)


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _drop_message(level: int, text: bytes, data: Pointer) -> None:
    pass


@functools.cache
def start() -> str:
    """Describes the build, and refuses one that would be no fair peer."""
    llama_cpp.llama_log_set(_drop_message, None)
    llama_cpp.llama_backend_init()
    known = ("avx2", "avx512", "avx512_vnni", "avx512_bf16", "dotprod")
    features = [feature for feature in known if call(f"cpu_has_{feature}")]
    if platform.machine() == "x86_64" and "avx2" not in features:
        raise Error("it was built without AVX2; install llama-cpp-python from PyPI's source")
    return f"llama-cpp-python {llama_cpp.__version__} ({', '.join(features)})"


def type_for(format: str) -> str:
    return _TYPES.get(format, _EIGHT_BITS)


def find_type(name: str) -> Any:
    # The other types need an importance matrix, or hold no weights.
    known = (*_TYPES.values(), _EIGHT_BITS, "q4_1", "q4_k", "iq4_nl", "iq4_xs")
    if name not in known:
        raise Error(f"expected one of the types {', '.join(known)}, found '{name}'")
    return gguf.GGMLQuantizationType[name.upper()]


def repack_choices(types: set[str]) -> tuple[bool, ...]:
    """Interleaving is faster, except that it keeps Q4_K from a tiled product that can beat it."""
    return (True, False) if "q4_k" in types else (True,)


def byte_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    columns, size = gguf.GGML_QUANT_SIZES[find_type(name)]
    if shape[-1] % columns:
        raise Error(f"{name} takes rows that are multiples of {columns}, found {shape[-1]}")
    return (*shape[:-1], shape[-1] // columns * size)


def random_weights(name: str, shape: tuple[int, ...], seed: int) -> NDArray[np.uint8]:
    """Blocks whose values keep the scale of a product's input."""
    sizes = byte_shape(name, shape)
    kind = find_type(name)
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = _POOL_BLOCKS * (1 if columns > 1 else 32)
    values = np.random.default_rng(seed).standard_normal(blocks * columns, np.float32)
    values /= math.sqrt(shape[-1])
    pool = np.empty(blocks * size, np.uint8)
    call("quantize_chunk", kind, values.ctypes.data, pool.ctypes.data, 0, 1, values.size, None)
    return np.resize(pool, sizes)
