"""Times other libraries on the cases that nybble has just run, by the same method.

They get the same router logits. None has routing kernels, so their routing is done beforehand.
"""

import functools
import importlib.util
import itertools
import statistics
import timeit
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from nybble import _native
from nybble.bench import torch_peer
from nybble.bench.peer import DISTINCT_EXPERTS, Peer, Routes, activate
from nybble.bench.shapes import LayerShape

_MakePeer: TypeAlias = Callable[[Tensor, Tensor | None, int], Peer]
_Call: TypeAlias = Callable[[], Tensor]
_Cell: TypeAlias = dict[str, Any]

_HUMMING_FORMATS = ("nvfp4", "mxfp4", "fp8", "fp8-channel", "int8", "int4")


def time_peers(
    shape: LayerShape,
    format: str,
    cells: list[_Cell],
    device: str,
    info: dict[str, Any],
    note: Callable[[str], None],
) -> None:
    """Adds to each cell's "peers". A peer that fails is reported, and the rest go on."""
    if device == "cpu":
        torch.set_num_threads(info["processors"])
    for name, make in _peers(shape, format, cells[0]["activations"], device).items():
        try:
            _time_peer(name, make, shape, cells, torch.device(device))
        except Exception as error:
            note(f"{name} cannot run this: {type(error).__name__}: {error!s:.300}")
        torch.cuda.empty_cache()


def _peers(shape: LayerShape, format: str, activations: str, device: str) -> dict[str, _MakePeer]:
    peers: dict[str, _MakePeer] = {"torch-bf16": torch_peer.Bf16}
    if device == "cpu":
        return peers
    if format.startswith("fp8") and not shape.experts:
        peers["torch-fp8"] = torch_peer.Fp8
    if format in _HUMMING_FORMATS and importlib.util.find_spec("humming"):
        for gemm_type in ("indexed", "grouped_contiguous") if shape.experts else ("dense",):
            peers[f"humming-{gemm_type.partition('_')[0]}"] = functools.partial(
                _make_humming, format=format, activations=activations, gemm_type=gemm_type
            )
    return peers


def _make_humming(*weights: Any, **settings: Any) -> Peer:
    from nybble.bench.humming_peer import Humming

    return Humming(*weights, **settings)


class _Layer:
    """One copy of a layer's random weights."""

    def __init__(self, shape: LayerShape, make: _MakePeer, device: torch.device) -> None:
        self._shape = shape
        sizes = [(shape.intermediate * (2 if shape.gated else 1), shape.hidden)]
        if shape.experts:
            sizes.append((shape.hidden, shape.intermediate))
        distinct = DISTINCT_EXPERTS if shape.experts else 1
        random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        self._biases = [random(distinct, rows) / 8 if shape.biases else None for rows, _ in sizes]
        self._peers = [
            make(random(distinct, rows, columns) / columns**0.5, bias, shape.experts)
            for (rows, columns), bias in zip(sizes, self._biases, strict=True)
        ]

    def bind(self, x: Tensor, routes: Routes | None) -> _Call:
        shape, peer = self._shape, self._peers[0]
        if routes is None:
            product = peer.bind(x, None)
            return lambda: peer.activate(shape, product(x))

        pairs = routes.experts.numel()
        tokens, rows = routes.order // shape.top_k, routes.order.argsort()
        up = peer.bind(x[tokens] if peer.sorts_rows else x, routes)
        down = self._peers[1].bind(x.new_empty(pairs, shape.intermediate), routes)
        shares = routes.shares.to(x.dtype)[:, None]

        def call() -> Tensor:
            y = down(peer.activate(shape, up(x.index_select(0, tokens) if peer.sorts_rows else x)))
            y = y.index_select(0, rows) if peer.sorts_rows else y
            return shares.bmm(y.view(len(x), shape.top_k, -1))[:, 0]

        return call

    def expected(self, x: Tensor, routes: Routes | None, token: int) -> Tensor:
        def project(number: int, expert: int, x: Tensor) -> Tensor:
            y = self._peers[number].values[expert % DISTINCT_EXPERTS] @ x
            bias = self._biases[number]
            return y if bias is None else y + bias[expert % DISTINCT_EXPERTS]

        def inner(expert: int) -> Tensor:
            return activate(self._shape, project(0, expert, x[token].float()))

        if routes is None:
            return inner(0)
        outputs = [project(1, expert, inner(expert)) for expert in routes.experts[token].tolist()]
        return routes.shares[token] @ torch.stack(outputs)

    def forget_values(self) -> "_Layer":
        for peer in self._peers:
            del peer.values
        return self


def _time_peer(
    name: str, make: _MakePeer, shape: LayerShape, cells: list[_Cell], device: torch.device
) -> None:
    torch.manual_seed(0)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    copies = [_Layer(shape, make, device)]
    copies += (
        _Layer(shape, make, device).forget_values()
        for _ in range(1, _copies(make, shape, cells[0]))
    )
    for cell in cells:
        tokens = cell["tokens"]
        x = torch.randn(tokens, shape.hidden, dtype=torch.bfloat16, device=device)
        routes = [_routes(shape, cell, layer, device) for layer in range(cell["layers"])]
        calls = [copies[layer % len(copies)].bind(x, each) for layer, each in enumerate(routes)]
        probes = sorted({0, tokens // 2, tokens - 1})
        found = calls[0]()[probes].float()
        expected = torch.stack([copies[0].expected(x, routes[0], token) for token in probes])
        microseconds = 1e6 * median_seconds(calls, cell["replays"], device) / len(calls)
        cell["peers"].append(
            {
                "name": name,
                "microseconds": microseconds,
                "speed_up": microseconds / cell["microseconds"],
                "relative_error": ((found - expected).norm() / expected.norm()).item(),
            }
        )


def _copies(make: _MakePeer, shape: LayerShape, cell: _Cell) -> int:
    """As many as nybble had; in bf16, only enough to take as much memory."""
    copies: int = cell["weight_copies"]
    if make is not torch_peer.Bf16:
        return copies
    matrices = (2 if shape.gated else 1) + (1 if shape.experts else 0)
    copy_bytes = 2 * matrices * max(shape.experts, 1) * shape.hidden * shape.intermediate
    return min(copies, 1 + int(cell["weight_bytes"]) // copy_bytes)


def _routes(shape: LayerShape, cell: _Cell, layer: int, device: torch.device) -> Routes | None:
    if not shape.experts:
        return None
    skewed = cell["routing"] == "skewed"
    logits = _native.router_logits(cell["tokens"], shape.experts, shape.top_k, skewed, layer)
    return Routes.of(torch.from_dlpack(logits.to_dlpack()).to(device), shape.top_k)


def median_seconds(calls: list[_Call], replays: int, device: torch.device) -> float:
    def run() -> None:
        for call in calls:
            call()

    run()  # Whatever is compiled on first use must be so before a graph is recorded.
    if device.type == "cpu":
        return statistics.median(timeit.repeat(run, repeat=replays, number=1))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for end in ends:
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(ends))) / 1e3
