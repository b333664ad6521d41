"""`nybble explain`: formats, memory, the kernel of each op and why."""

import re
from collections import defaultdict
from typing import Annotated, Any

import typer

from nybble import _native
from nybble.cli import arguments
from nybble.cli.output import counted, device_name, print_json, print_table, size

LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


@arguments.with_model_options
def explain(
    model: arguments.Model,
    tokens: Annotated[
        int, typer.Option(min=1, max=arguments.LARGEST_COUNT, help="The tokens in the step.")
    ] = 1,
    as_json: arguments.Json = False,
    **options: Any,
) -> None:
    """Show a model's formats, its memory, and each op's kernel. Reads no weights.

    A --target need not be present.
    """
    from nybble.hub import find_model
    from nybble.options import ModelOptions

    revision = options.pop("revision")
    native = ModelOptions(**options).to_native()
    folder = find_model(model, revision=revision, configs_only=True)
    report = _native.explain_model(str(folder), native, tokens, options["target"] or "")
    if as_json:
        print_json(report)
    else:
        _print_report(report)


def _print_report(report: dict[str, Any]) -> None:
    print(f"{report['architecture']} on {device_name(report['device'])}")
    print(f"A step of {counted(report['tokens'], 'token')}, {report['activations']} activations")
    if report["ranks"] > 1:
        print(f"Split over {report['ranks']} ranks: sizes are those of rank 0, the largest")
    if report["from_config"]:
        print("No weights were read: the formats are those that the config declares")
    print()
    print_table(
        ["format", ">arrays", ">parameters", ">size"],
        (
            [row["format"], f"{row['weights']:,}", f"{row['parameters']:,}", size(row["bytes"])]
            for row in report["formats"]
        ),
    )
    print()
    cache = size(report["kv_bytes_per_token"])
    state = report["state_bytes_per_sequence"]
    exchange = f"{size(report['exchanged_bytes_per_token'])} in {report['collectives']} collectives"
    ceiling = report["decode_ceiling_tokens_per_second"]
    print_table(
        ["", ""],
        [
            ["weights", size(report["weight_bytes"])],
            ["read for each token", size(report["weight_bytes_per_token"])],
            ["scratch", size(report["scratch_bytes"])],
            ["KV cache", f"{cache} a token, context {report['max_context']:,}"],
            *([["recurrent state", f"{size(state)} a sequence"]] if state else []),
            *([["sent for each token", exchange]] if report["ranks"] > 1 else []),
            ["decode ceiling", f"{ceiling:,.0f} tok/s for one request, from reading the weights"],
        ],
    )
    print()
    for name, op in fold_layers(report["ops"]):
        print(f"{name}  {op['op']}  {op['problem']}")
        plan = f"{op['plan']}, " if op["plan"] else ""
        print(f"    {op['kernel']}: {plan}about {op['estimated_microseconds']:,.1f} us")
        for kernel, reason in op["rejected"].items():
            print(f"    not {kernel}: {reason}")


def fold_layers(ops: list[dict[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    """Ops that differ only in their layer become one, named like "layers.{0-2,5}.mlp"."""
    groups: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for op in ops:
        groups[repr(op | {"name": LAYER_NUMBER.sub("#", op["name"])})].append(op)
    folded = []
    for group in groups.values():
        found = (LAYER_NUMBER.search(op["name"]) for op in group)
        layers = sorted({int(match[0]) for match in found if match})
        name = group[0]["name"]
        if len(layers) > 1:
            name = LAYER_NUMBER.sub(f"{{{_ranges(layers)}}}", name)
        folded.append((name, group[0]))
    return folded


def _ranges(numbers: list[int]) -> str:
    firsts = [n for n in numbers if n - 1 not in numbers]
    lasts = [n for n in numbers if n + 1 not in numbers]
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
