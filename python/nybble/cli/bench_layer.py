"""`nybble bench moe` and `bench linear`: one layer, against its floor."""

import dataclasses
import importlib.util
import itertools
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from nybble import _native, checks
from nybble._native import Error
from nybble.bench import plots, shapes
from nybble.bench.llama_cpp_peer import LlamaCpp
from nybble.bench.shapes import LayerShape
from nybble.cli import arguments
from nybble.cli.output import device_name, note, print_json, print_table, size
from nybble.options import kernel_options, program_options

_Formats = Annotated[
    str, typer.Option("--format", help=f"Weight formats, with commas: bf16, {arguments.FORMATS}.")
]
_Tokens = Annotated[str, typer.Option(help="Token counts, with commas.")]
_Peers = Annotated[
    bool, typer.Option(help="Also time those of PyTorch, Humming and llama.cpp that are installed.")
]
_Plot = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Draw time against tokens: .png, .svg or .pdf.")
]
_Cell = dict[str, Any]


def bench_moe(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SHAPE",
            help=f"{', '.join(shapes.NAMED_MOE_SHAPES)}; a model; or hidden x intermediate"
            " x experts x top-k, as in 2048x768x128x8 or 512x512x8x2:relu2+bias.",
        ),
    ] = None,
    formats: _Formats = "nvfp4",
    tokens: _Tokens = "1,4,32",
    routing: Annotated[
        str,
        typer.Option(
            help="With commas: uniform, skewed (one expert in eight gets half of the tokens)."
        ),
    ] = "uniform",
    peers: _Peers = True,
    llama_cpp_types: arguments.LlamaCppTypes = "same",
    plot: _Plot = None,
    as_json: arguments.Json = False,
    device: arguments.Device = "auto",
    activations: arguments.Activations = "auto",
    threads: arguments.Threads = None,
    kernel: arguments.Kernel = None,
    exclude_kernel: arguments.ExcludeKernel = None,
    moe_overlap: arguments.MoeOverlap = "auto",
    log_kernels: arguments.LogKernels = False,
    target: arguments.Target = None,
) -> None:
    """Time a mixture-of-experts layer on random weights, and check its output."""
    routings = _names("--routing", routing)
    if not set(routings) <= {"uniform", "skewed"}:
        raise Error(f"--routing: expected uniform or skewed, found '{routing}'")
    kernels = kernel_options(kernel, exclude_kernel, log_kernels, moe_overlap, target)
    _Run(
        device,
        threads or 0,
        activations,
        kernels,
        counts_of("--tokens", tokens),
        routings,
        peers,
        plot,
        as_json,
    ).measure(
        {name: shapes.find_moe_shape(name) for name in names or ["qwen3-30b-a3b"]},
        formats,
        llama_cpp_types,
    )


def bench_linear(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SHAPE",
            help=f"{', '.join(shapes.NAMED_DENSE_SIZES)}; a model; or outputs x inputs, as in"
            " 4096x14336, 4096x4096+bias or 14336x4096:swiglu.",
        ),
    ] = None,
    formats: _Formats = "nvfp4",
    tokens: _Tokens = "1,16,128",
    peers: _Peers = True,
    plot: _Plot = None,
    as_json: arguments.Json = False,
    device: arguments.Device = "auto",
    activations: arguments.Activations = "auto",
    threads: arguments.Threads = None,
    kernel: arguments.Kernel = None,
    exclude_kernel: arguments.ExcludeKernel = None,
    log_kernels: arguments.LogKernels = False,
    target: arguments.Target = None,
) -> None:
    """Time a linear layer on random weights, and check its output."""
    found: dict[str, LayerShape] = {}
    for name in names or ["4096x4096"]:
        found |= shapes.find_linear_shapes(name)
    kernels = kernel_options(kernel, exclude_kernel, log_kernels, target=target)
    _Run(
        device,
        threads or 0,
        activations,
        kernels,
        counts_of("--tokens", tokens),
        [None],
        peers,
        plot,
        as_json,
    ).measure(found, formats)


@dataclasses.dataclass
class _Run:
    device: str
    threads: int
    activations: str
    kernels: _native.KernelOptions
    counts: list[int]
    routings: Sequence[str | None]
    peers: bool
    plot: Path | None
    as_json: bool

    def measure(
        self, found: dict[str, LayerShape], formats: str, llama_cpp_types: str = "same"
    ) -> None:
        # A timing cannot be interrupted from Python, and there is nothing to clean up.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if self.plot is not None:
            plots.check(self.plot)
        options = program_options(self.activations, self.threads, self.kernels)
        info, bandwidth = _native.measure_device(checks.text("device", self.device), self.threads)
        if not self.as_json:
            print_device(info, bandwidth)
        results: list[_Cell] = []
        try:
            for (name, shape), format in itertools.product(
                found.items(), _names("--format", formats)
            ):
                case = {"shape": name, **dataclasses.asdict(shape), "format": format}
                cells = self._own_cells(shape, format, options, bandwidth)
                if self.peers and shape.experts:
                    LlamaCpp(llama_cpp_types, info, note).time_moe(shape, format, cells)
                if self.peers and importlib.util.find_spec("torch"):
                    from nybble.bench.peers import time_peers

                    time_peers(shape, format, cells, self._torch_device(info), info, note)
                results += [case | cell for cell in cells]
                if not self.as_json:
                    print(f"\n{name} ({shape}): {format}, {cells[0]['activations']} activations")
                    _print_cells(cells)
        finally:  # A case that is refused must not cost the measurements before it.
            if self.as_json and results:
                print_json({"device": info, "read_bytes_per_second": bandwidth, "results": results})
        if self.plot is not None:
            plots.draw(self.plot, device_name(info), results)

    def _torch_device(self, info: dict[str, Any]) -> str:
        return str(info["kind"]) if self.device == "auto" else self.device

    def _own_cells(
        self, shape: LayerShape, format: str, options: _native.ProgramOptions, bandwidth: float
    ) -> list[_Cell]:
        bench = _native.LayerBench(
            **dataclasses.asdict(shape),
            gated=shape.gated,
            format=format,
            device=self.device,
            options=options,
        )
        return [
            {"routing": routing, "peers": []} | bench.run(count, routing == "skewed", bandwidth)
            for routing, count in itertools.product(self.routings, self.counts)
        ]


def print_device(info: dict[str, Any], bandwidth: float) -> None:
    rates = f"reads {size(bandwidth)}/s"
    if info["kind"] == "cuda":
        rates += f", peak {info['nominal_flops_per_second'] / 1e12:,.0f} TFLOP/s"
    print(f"{device_name(info)}: {rates}")


def _print_cells(cells: list[_Cell]) -> None:
    columns = {
        ">tokens": "{tokens}",
        **(
            {"routing": "{routing}", ">experts": "{experts_touched:.1f}"}
            if cells[0]["routing"]
            else {}
        ),
        ">us": "{microseconds:,.1f}",
        ">floor us": "{floor_microseconds:,.1f}",
        ">of floor": "{share_of_floor:.0%}",
        "bound": "{bound}",
        ">error": "{relative_error:.1e}",
        "kernel": "{kernel}",
    }
    print_rows(columns, cells)
    if any(cell["peers"] for cell in cells):
        _print_peers(cells)
    if cells[0]["may_fit_cache"]:
        total = size(cells[0]["weight_bytes"])
        print(f"All copies of these weights take only {total}, so caches may beat the floor.")


def _print_peers(cells: list[_Cell]) -> None:
    routed = {"routing": "{routing}"} if cells[0]["routing"] else {}
    columns = {
        ">tokens": "{tokens}",
        **routed,
        "peer": "{name}",
        ">us": "{microseconds:,.1f}",
        ">our speed-up": "{speed_up:.2f}x",
        ">error": "{relative_error:.1e}",
    }
    print()
    print_rows(columns, [cell | peer for cell in cells for peer in cell["peers"]])
    if routed:
        print("The peers are given their tokens already routed; our times include the routing.")


def print_rows(columns: dict[str, str], rows: list[_Cell]) -> None:
    print_table(list(columns), ([form.format(**row) for form in columns.values()] for row in rows))


def _names(option: str, names: str) -> list[str]:
    return [name.strip() for name in checks.text(option, names).split(",")]


def counts_of(option: str, tokens: str) -> list[int]:
    try:
        return [checks.integer(option, int(count), least=1) for count in tokens.split(",")]
    except ValueError:
        raise Error(f"{option}: expected numbers such as 1,4,32, found '{tokens}'") from None
