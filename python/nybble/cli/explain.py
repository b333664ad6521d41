"""`nybble explain`: formats, memory, the kernel of each op and why."""

from typing import Annotated, Any

import typer

from nybble import _native
from nybble.cli import arguments
from nybble.cli.output import counted, device_name, print_json, print_table, size
from nybble.explanation import describe_ops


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
    print(*describe_ops(report["ops"]), sep="\n")
