"""`nybble bench attention`: prefill beside PyTorch, and decode beside its floor."""

import importlib.util
import itertools
import re
import signal
from typing import Annotated, Any

import typer

from nybble import _native, checks
from nybble._native import Error
from nybble.cli import arguments
from nybble.cli.bench_layer import counts_of, print_device, print_rows
from nybble.cli.output import counted, print_json
from nybble.options import kernel_options, program_options

_Cell = dict[str, Any]

# Decode first fills its cache by a prefill, which takes a CPU minutes at a GPU's lengths.
_DEFAULT_TOKENS = {
    "cuda": {"prefill": "1024,4096,16384", "decode": "1024,32000"},
    "cpu": {"prefill": "512", "decode": "1024"},
}


def bench_attention(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="SHAPE", help="Heads x KV heads x head size, as in 32x8x128."),
    ] = None,
    prefill: Annotated[str | None, typer.Option(help="Prompt lengths, with commas.")] = None,
    decode: Annotated[str | None, typer.Option(help="Context lengths, with commas.")] = None,
    encode: Annotated[
        str | None, typer.Option(help="Lengths without a cache or a mask, as in an encoder.")
    ] = None,
    batch: Annotated[
        int, typer.Option(min=1, max=arguments.LARGEST_COUNT, help="Sequences in a step.")
    ] = 1,
    fp8_cache: Annotated[bool, typer.Option("--fp8-cache", help="Cache in FP8.")] = False,
    peers: Annotated[bool, typer.Option(help="Also time PyTorch, if it is installed.")] = True,
    as_json: arguments.Json = False,
    device: arguments.Device = "auto",
    threads: arguments.Threads = None,
    kernel: arguments.Kernel = None,
    exclude_kernel: arguments.ExcludeKernel = None,
) -> None:
    """Time an attention layer on random rows."""
    shapes = [_parse_shape(name) for name in names or ["32x8x128"]]
    options = program_options("auto", threads, kernel_options(kernel, exclude_kernel, False))
    asked = {"prefill": prefill, "decode": decode, "encode": encode}
    lengths = {phase: counts_of(f"--{phase}", text) for phase, text in asked.items() if text}
    # A timing cannot be interrupted from Python, and there is nothing to clean up.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    info, bandwidth = _native.measure_device(checks.text("device", device), threads or 0)
    lengths = lengths or {
        phase: counts_of(phase, text) for phase, text in _DEFAULT_TOKENS[info["kind"]].items()
    }

    def measure(shape: dict[str, int], phase: str, tokens: int) -> _Cell:
        sizes = (shape["heads"], shape["kv_heads"], shape["head_size"], batch, tokens)
        timing, qkv, output = _native.bench_attention(
            _native.AttentionPhase[phase], *sizes, fp8_cache, device, options
        )
        cell = {"phase": phase, **shape, "sequences": batch, "tokens": tokens, **timing}
        cell["tflops"] = cell["flops"] / cell["microseconds"] / 1e6
        if phase == "decode":
            cell["floor_microseconds"] = 1e6 * cell["bytes"] / bandwidth
            cell["share_of_floor"] = cell["floor_microseconds"] / cell["microseconds"]
        elif peers and importlib.util.find_spec("torch"):
            from nybble.bench.sdpa import time_sdpa

            cell["peers"] = time_sdpa(cell, qkv, output)
        return cell

    if not as_json:
        print_device(info, bandwidth)
    results = []
    for shape, phase in itertools.product(shapes, lengths):
        cells = [measure(shape, phase, tokens) for tokens in lengths[phase]]
        results += cells
        if not as_json:
            _print_cells(cells)
    if as_json:
        print_json({"device": info, "read_bytes_per_second": bandwidth, "results": results})


def _parse_shape(name: str) -> dict[str, int]:
    match = re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})x([0-9]{1,6})", name)
    if match is None:
        raise Error(f"shape: expected heads x KV heads x head size, as in 32x8x128, found '{name}'")
    return dict(zip(("heads", "kv_heads", "head_size"), map(int, match.groups()), strict=True))


def _print_cells(cells: list[_Cell]) -> None:
    first = cells[0]
    print(
        f"\n{first['phase']}: {counted(first['heads'], 'head')} over {first['kv_heads']} of"
        f" {first['head_size']}, {counted(first['sequences'], 'sequence')}"
    )
    columns = {">tokens": "{tokens}", ">us": "{microseconds:,.1f}"}
    if first["phase"] == "decode":
        columns |= {">floor us": "{floor_microseconds:,.1f}", ">of floor": "{share_of_floor:.0%}"}
    else:
        columns[">TFLOP/s"] = "{tflops:,.2f}"
    print_rows(columns | {"kernel": "{kernel}"}, cells)
    if rows := [cell | peer for cell in cells for peer in cell.get("peers", [])]:
        print()
        columns = {
            ">tokens": "{tokens}",
            "peer": "{name}",
            ">us": "{microseconds:,.1f}",
            ">our speed-up": "{speed_up:.2f}x",
            ">difference": "{relative_difference:.1e}",
        }
        print_rows(columns, rows)
