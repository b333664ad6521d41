"""`nybble quantize`: writes a quantized checkpoint and says what it lost."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated, Any

import typer

from nybble import _native
from nybble.cli import arguments
from nybble.cli.output import counted, print_json, print_table, size
from nybble.explanation import LAYER_NUMBER

_WORST_SHOWN = 5
_FLOAT_NAMES = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}


def quantize(
    model: arguments.Model,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    weight_format: Annotated[str, typer.Option("--format", help=f"{arguments.FORMATS}.")],
    method: Annotated[
        str, typer.Option(help="max, search or gptq; auto is the best that the inputs allow.")
    ] = "auto",
    dialect: Annotated[str, typer.Option(help="auto, modelopt or compressed-tensors.")] = "auto",
    calibration: Annotated[Path | None, typer.Option(help=arguments.TEXT_FILE)] = None,
    calibration_tokens: Annotated[
        int, typer.Option(min=2, help="The most tokens to take from it.")
    ] = 65536,
    context: arguments.Context = 512,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Keep these modules as they are; may be repeated."),
    ] = None,
    only: arguments.Only = None,
    weight_only: Annotated[
        bool, typer.Option("--weight-only", help="Keep 16-bit activations after calibration.")
    ] = False,
    kv_cache_dtype: Annotated[
        str, typer.Option(help="auto or bf16; or fp8, which stores calibrated scales.")
    ] = "auto",
    shard_size: Annotated[
        int, typer.Option(min=1, max=arguments.LARGEST_COUNT, help="In megabytes.")
    ] = 5000,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the error by layer in a .png, .svg or .pdf file.")
    ] = None,
    as_json: arguments.Json = False,
    revision: arguments.Revision = None,
    device: arguments.Device = "auto",
    threads: arguments.Threads = None,
) -> None:
    """Write a quantized copy of a 16-bit model, one layer at a time."""
    from nybble import checks
    from nybble.bench import plots
    from nybble.hub import find_model
    from nybble.options import only_experts
    from nybble.progress import progress_bar

    if kv_cache_dtype not in ("auto", "bf16", "fp8"):
        raise _native.Error(f"kv_cache_dtype: expected auto, bf16 or fp8, found {kv_cache_dtype!r}")
    if plot:
        plots.check(plot)
    options = _native.QuantizeOptions()
    options.method = checks.text("method", method)
    options.dialect = checks.text("dialect", dialect)
    options.exclude = [checks.text("exclude", pattern) for pattern in exclude or []]
    options.only_experts = only_experts(only)
    options.weight_only = weight_only
    options.fp8_kv_cache = kv_cache_dtype == "fp8"
    options.shard_bytes = shard_size * 10**6
    options.device = checks.text("device", device)
    options.threads = checks.integer("threads", threads or 0)
    folder = find_model(model, revision=revision, companions=True)
    if calibration:
        from nybble.corpus import read_sequences

        options.calibration = read_sequences(
            calibration, folder, tokens=calibration_tokens, context=context
        )
    output = checks.text("OUT", str(out.expanduser()))
    with progress_bar("Quantizing", in_bytes=True) as progress:
        report = _native.quantize_model(
            str(folder), output, checks.text("format", weight_format), options, progress
        )

    by_format = Counter({report["format"]: sum(row["bytes"] for row in report["quantized"])})
    for tensor in report["kept"]:
        by_format[_FLOAT_NAMES.get(tensor["dtype"], tensor["dtype"])] += tensor["bytes"]
    report |= {
        "output": output,
        "bytes_by_format": dict(by_format),
        "calibration_tokens": sum(map(len, options.calibration)),
        "kv_cache_dtype": "fp8" if options.fp8_kv_cache else None,
    }
    (print_json if as_json else _print_report)(report)
    if plot:
        _draw(plot, report)


def _folded(name: str) -> str:
    return LAYER_NUMBER.sub("*", name)


def _print_report(report: dict[str, Any]) -> None:
    sizes, tokens = report["bytes_by_format"], report["calibration_tokens"]
    groups = f" in groups of {report['group_size']}" if report["group_size"] else ""
    print(f"{report['output']}: {size(sum(sizes.values()))}, from {size(report['source_bytes'])}")
    print(f"{report['format']}{groups}, method {report['method']}, dialect {report['dialect']}")
    print(f"Calibrated on {counted(tokens, 'token')}" if tokens else "Not calibrated")
    activations = report["activations"] or "16 bits (weight-only)"
    print(f"Activations: {activations}; KV cache: {report['kv_cache_dtype'] or '16 bits'}\n")
    print_table(["format", ">size"], [[name, size(count)] for name, count in sizes.items()])

    kept = defaultdict(list)
    for tensor in report["kept"]:
        kept[_folded(tensor["name"]), tensor["reason"]].append(tensor["bytes"])
    print()
    print_table(
        ["kept as it was", "why", ">tensors", ">size"],
        [[*key, str(len(counts)), size(sum(counts))] for key, counts in kept.items()],
    )
    worst = sorted(report["quantized"], key=lambda row: -row["relative_error"])[:_WORST_SHOWN]
    print()
    print_table(
        [f"worst of {counted(len(report['quantized']), 'layer')}", ">error of the weights"],
        [[row["module"], f"{row['relative_error']:.2%}"] for row in worst],
    )
    if unreached := report["unreached_experts"]:
        print("\nCalibration never reached these experts, so they were quantized without data:")
        print("\n".join(unreached))


def _draw(path: Path, report: dict[str, Any]) -> None:
    from matplotlib.figure import Figure

    kinds = defaultdict(list)
    for row in report["quantized"]:
        if number := LAYER_NUMBER.search(row["module"]):
            kind = _folded(row["module"])[number.start() + 2 :]
            kinds[kind].append((int(number[0]), 100 * row["relative_error"]))
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.add_subplot()
    for kind, points in kinds.items():
        axes.plot(*zip(*points, strict=True), ".", label=kind)
    axes.set(title=f"{report['format']}, method {report['method']}", xlabel="layer")
    axes.set(ylabel="error of the weights, %")
    figure.legend(loc="outside right")
    figure.savefig(path)
