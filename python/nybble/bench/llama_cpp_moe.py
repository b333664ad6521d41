"""Times llama.cpp's mixture of experts: the graph that its models build, after the routing."""

import contextlib
import ctypes
import itertools
import statistics
import timeit
from typing import Any, TypeAlias

import gguf
import numpy as np
from numpy.typing import NDArray

from nybble import _native
from nybble._native import Error
from nybble.bench import ggml
from nybble.bench.ggml import Pointer, call
from nybble.bench.shapes import LayerShape
from nybble.layers import MoE

_Array: TypeAlias = NDArray[Any]
_Cell: TypeAlias = dict[str, Any]
_Tensors: TypeAlias = dict[str, Pointer]

_TYPES = gguf.GGMLQuantizationType
# Each activation's operation and its further arguments.
_ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "swiglu": ("swiglu_split",),
    "geglu": ("geglu_erf_split",),
    "geglu_tanh": ("geglu_split",),
    "clamped_swiglu": ("swiglu_oai", 1.702, 7.0),
    "silu": ("silu",),
    "gelu": ("gelu_erf",),
    "gelu_tanh": ("gelu",),
    "relu2": ("relu",),
}


def time_moe(shape: LayerShape, type: str, cells: list[_Cell], threads: int) -> None:
    """Adds to each cell's "peers"."""
    ggml.start()
    if shape.activation not in _ACTIVATIONS:
        raise Error(f"it is not compared with the activation {shape.activation}")
    runs = []
    for repack in ggml.repack_choices({type}):
        with contextlib.ExitStack() as resources:
            layer = _Layer(resources, shape, type, threads, repack, cells[0]["weight_copies"])
            runs.append([layer.time(cell) for cell in cells])
    for cell, results in zip(cells, zip(*runs, strict=True), strict=True):
        microseconds, error = min(results)
        cell["peers"].append(
            {
                "name": f"llama.cpp-{type}",
                "microseconds": microseconds,
                "speed_up": microseconds / cell["microseconds"],
                "relative_error": error,
            }
        )


def _new_context(resources: contextlib.ExitStack, tensors: int) -> Pointer:
    """It holds only descriptions. Twice their size leaves room for a graph of them."""
    size = 2 * (tensors + 16) * call("tensor_overhead")
    context: Pointer = call("init", ggml.InitParams(size, None, True))
    resources.callback(call, "free", context)
    return context


def _allocate(
    resources: contextlib.ExitStack, buffer_type: Pointer, kind: int, shapes: dict[str, Any]
) -> _Tensors:
    context = _new_context(resources, len(shapes))
    tensors = {
        name: call("new_tensor_3d", context, kind, *(*shape[::-1], 1, 1)[:3])
        for name, shape in shapes.items()
    }
    if tensors:
        if not (buffer := call("backend_alloc_ctx_tensors_from_buft", context, buffer_type)):
            raise Error("it ran out of memory")
        resources.callback(call, "backend_buffer_free", buffer)
    return tensors


def _write(tensors: _Tensors, arrays: dict[str, _Array]) -> _Tensors:
    for name, tensor in tensors.items():
        array = np.ascontiguousarray(arrays[name])
        call("backend_tensor_set", tensor, array.ctypes.data, 0, array.nbytes)
    return tensors


def _upload(resources: contextlib.ExitStack, kind: int, arrays: dict[str, _Array]) -> _Tensors:
    shapes = {name: array.shape for name, array in arrays.items()}
    return _write(_allocate(resources, call("backend_cpu_buffer_type"), kind, shapes), arrays)


class _Layer:
    """Copies of one layer's random weights, each in memory of its own."""

    def __init__(
        self,
        resources: contextlib.ExitStack,
        shape: LayerShape,
        type: str,
        threads: int,
        repack: bool,
        copies: int,
    ) -> None:
        self._resources, self._shape, self._kind = resources, shape, ggml.find_type(type)
        self._backend = call("backend_cpu_init")
        resources.callback(call, "backend_free", self._backend)
        call("backend_cpu_set_n_threads", self._backend, threads)

        up = (shape.experts, shape.intermediate, shape.hidden)
        sizes = {"up": up, "down": (up[0], up[2], up[1])} | ({"gate": up} if shape.gated else {})
        self._weights = {
            name: ggml.random_weights(type, size, seed)
            for seed, (name, size) in enumerate(sizes.items())
        }
        self._random = np.random.default_rng(0)
        self._biases = {
            f"{name}_bias": self._random.standard_normal(size[:2], np.float32) / 8
            for name, size in sizes.items()
            if shape.biases
        }
        biases = _upload(resources, _TYPES.F32, self._biases)
        self._copies = [
            biases | {name: self._load(name, size, repack) for name, size in sizes.items()}
            for _ in range(copies)
        ]

    def _load(self, name: str, size: tuple[int, int, int], repack: bool) -> Pointer:
        """Into the first kind of buffer that can multiply it, as llama.cpp's loader chooses."""
        device = call("backend_get_device", self._backend)
        for buffer_type in _repacking_buffer_types(device) if repack else []:
            with contextlib.ExitStack() as attempt:
                tensors = _allocate(attempt, buffer_type, self._kind, {name: size})
                context = _new_context(attempt, 3)
                x = call("new_tensor_3d", context, _TYPES.F32, size[2], 1, 1)
                experts = call("new_tensor_3d", context, _TYPES.I32, 1, 1, 1)
                product = call("mul_mat_id", context, tensors[name], x, experts)
                if call("backend_dev_supports_op", device, product):
                    self._resources.push(attempt.pop_all())
                    return _write(tensors, self._weights)[name]
        plain = call("backend_cpu_buffer_type")
        tensors = _allocate(self._resources, plain, self._kind, {name: size})
        return _write(tensors, self._weights)[name]

    def time(self, cell: _Cell) -> tuple[float, float]:
        """A layer's microseconds, and the relative error of the first token's output."""
        shape, tokens, layers = self._shape, cell["tokens"], cell["layers"]
        x = self._random.standard_normal((tokens, 1, shape.hidden), np.float32)
        routes = [_route(shape, cell, layer) for layer in range(layers)]
        with contextlib.ExitStack() as resources:
            nodes = layers * (2 * shape.top_k + 16)
            context = _new_context(resources, nodes)
            graph = call("new_graph_custom", context, nodes, False)
            shared = _upload(resources, _TYPES.F32, {"x": x})
            outputs = []
            for weights, (experts, shares) in zip(itertools.cycle(self._copies), routes):
                inputs = _upload(resources, _TYPES.I32, {"experts": experts})
                inputs |= _upload(resources, _TYPES.F32, {"shares": shares[..., None]})
                outputs.append(self._build(context, shared | weights | inputs, tokens))
                call("build_forward_expand", graph, outputs[-1])
            allocator = call("gallocr_new", call("backend_cpu_buffer_type"))
            resources.callback(call, "gallocr_free", allocator)
            if not call("gallocr_alloc_graph", allocator, graph):
                raise Error("it ran out of memory")

            def run() -> None:
                if status := call("backend_graph_compute", self._backend, graph):
                    raise Error(f"its graph ended with status {status}")

            seconds = statistics.median(timeit.repeat(run, repeat=cell["replays"], number=1))
            found = np.empty(shape.hidden, np.float32)
            call("backend_tensor_get", outputs[-1], found.ctypes.data, 0, found.nbytes)
        expected = self._expected(x[0], *(part[0] for part in routes[-1]))
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        return 1e6 * seconds / layers, float(error)

    def _build(self, context: Pointer, tensors: _Tensors, tokens: int) -> Pointer:
        shape = self._shape

        def project(name: str, x: Pointer) -> Any:
            y = call("mul_mat_id", context, tensors[name], x, tensors["experts"])
            bias = tensors.get(f"{name}_bias")
            return y if bias is None else call("add_id", context, y, bias, tensors["experts"])

        operation, *settings = _ACTIVATIONS[shape.activation]
        operands = [project(name, tensors["x"]) for name in ("gate", "up") if name in tensors]
        inner = call(operation, context, *operands, *settings)
        if shape.activation == "relu2":
            inner = call("sqr", context, inner)
        terms = call("mul", context, project("down", inner), tensors["shares"])
        row_bytes = 4 * shape.hidden
        y, *others = (
            call("view_2d", context, terms, shape.hidden, tokens, shape.top_k * row_bytes, offset)
            for offset in range(0, shape.top_k * row_bytes, row_bytes)
        )
        for term in others:
            y = call("add", context, y, term)
        return Pointer(y)

    def _expected(self, x: _Array, experts: _Array, shares: _Array) -> Any:
        """From our own layer, in f32, on the values of one token's experts."""
        parameters: dict[str, Any] = {name: bias[experts] for name, bias in self._biases.items()}
        for name, weights in self._weights.items():
            parameters[name] = gguf.dequantize(weights[experts], self._kind)
        layer = MoE(**parameters, activation=self._shape.activation, top_k=len(experts))
        return layer(x, np.log(shares)[None])[0]


def _repacking_buffer_types(device: Pointer) -> list[Pointer]:
    registry = call("backend_dev_backend_reg", device)
    address = call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
    found = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)(device)
    return list(itertools.takewhile(bool, found))


def _route(shape: LayerShape, cell: _Cell, layer: int) -> tuple[_Array, _Array]:
    """Each token's experts and their shares."""
    skewed = cell["routing"] == "skewed"
    tensor = _native.router_logits(cell["tokens"], shape.experts, shape.top_k, skewed, layer)
    logits = np.from_dlpack(tensor.to_dlpack())
    experts = np.argsort(-logits)[:, : shape.top_k]
    weights = np.exp(np.take_along_axis(logits, experts, 1))
    return experts.astype(np.int32), weights / weights.sum(1, keepdims=True)
