"""`nybble bench model`: loading, prefill and decode through the engine."""

from collections import defaultdict
from typing import Annotated, Any

import typer

from nybble import _native
from nybble.cli import arguments
from nybble.cli.output import counted, device_name, note, print_json, print_table, size
from nybble.explanation import LAYER_NUMBER


def _count(help: str) -> Any:
    return typer.Option(min=1, max=arguments.LARGEST_COUNT, help=help)


@arguments.with_model_options
def bench_model(
    model: arguments.Model,
    context: Annotated[int, _count("The random tokens in each prompt.")] = 1024,
    batch: Annotated[int, _count("The requests that run at once.")] = 1,
    steps: Annotated[int, _count("The decode steps to time.")] = 64,
    temperature: arguments.Temperature = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Also time each kernel of one decode step.")
    ] = False,
    one_rank: Annotated[
        bool,
        typer.Option("--one-rank", help="Of a split model, time rank 0 alone, with no exchange."),
    ] = False,
    peers: Annotated[
        bool, typer.Option(help="On the CPU, also time llama.cpp, if it is installed.")
    ] = True,
    llama_cpp_types: arguments.LlamaCppTypes = "same",
    as_json: arguments.Json = False,
    **options: Any,
) -> None:
    """Time a model's loading, prefill and decode."""
    from nybble.bench.llama_cpp_peer import LlamaCpp
    from nybble.hub import find_model
    from nybble.options import ModelOptions
    from nybble.progress import progress_bar

    revision = options.pop("revision")
    native = ModelOptions(**options).to_native()
    native.one_rank_alone = one_rank
    folder = find_model(model, revision=revision, configs_only=options["random_weights"])
    with progress_bar("Loading", in_bytes=True) as progress:
        report = _native.bench_model(
            str(folder), native, progress, context, batch, steps, temperature, profile
        )
    report["peers"] = []
    if peers and options["tensor_parallel_size"] == 1:
        LlamaCpp(llama_cpp_types, report["device"], note).time_model(folder, native, report)
    if as_json:
        print_json(report)
        return
    _print_report(report)
    if report["peers"]:
        print()
        _print_peers(report["peers"])
    if profile:
        print()
        _print_profile(report["profile"])


def _print_report(report: dict[str, Any]) -> None:
    print(f"{report['architecture']} on {device_name(report['device'])}")
    print(
        f"{counted(report['batch'], 'request')} with {counted(report['context'], 'token')} of"
        f" context, {report['activations']} activations\n"
    )
    rows = [
        ["load", f"{report['load_seconds']:.2f} s", f"{size(report['weight_bytes'])} of weights"],
        ["peak memory", size(report["peak_resident_bytes"]), "resident in the host while loading"],
        ["prefill", f"{report['prefill_tokens_per_second']:,.1f} tok/s", ""],
        [
            "decode",
            f"{report['decode_tokens_per_second']:,.1f} tok/s",
            f"{report['step_microseconds']:,.0f} us a step"
            f" (median {report['median_step_microseconds']:,.0f})",
        ],
        [
            "decode floor",
            f"{report['floor_microseconds']:,.0f} us",
            f"{size(report['step_bytes'])} at {size(report['read_bytes_per_second'])}/s",
        ],
        ["share of floor", f"{report['share_of_floor']:.0%}", ""],
    ]
    if report["experts_touched"]:
        uniform = f"a layer; uniform routing gives {report['experts_touched_if_uniform']:.1f}"
        rows.append(["experts touched", f"{report['experts_touched']:.1f}", uniform])
    print_table(["", "", ""], rows)


def _print_peers(peers: list[dict[str, Any]]) -> None:
    print_table(
        ["peer", ">weights", ">prefill tok/s", ">our speed-up", ">decode tok/s", ">our speed-up"],
        (
            [
                peer["name"],
                size(peer["weight_bytes"]),
                f"{peer['prefill_tokens_per_second']:,.1f}",
                f"{peer['prefill_speed_up']:.2f}x",
                f"{peer['decode_tokens_per_second']:,.1f}",
                f"{peer['decode_speed_up']:.2f}x",
            ]
            for peer in peers
        ),
    )
    print(f"{peers[0]['build']}, on random weights and without sampling.")


def _print_profile(ops: list[dict[str, Any]]) -> None:
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for op in ops:
        times[LAYER_NUMBER.sub("*", op["name"]), op["kernel"]].append(op["microseconds"])
    total = sum(op["microseconds"] for op in ops)
    print_table(
        ["op", "kernel", ">calls", ">us each", ">us", ">share"],
        (
            [
                *key,
                str(len(us)),
                f"{sum(us) / len(us):,.1f}",
                f"{sum(us):,.1f}",
                f"{sum(us) / total:.0%}",
            ]
            for key, us in sorted(times.items(), key=lambda item: -sum(item[1]))
        ),
    )
    print("Each op was timed alone, so the sum can exceed a replayed step.")
