"""`nybble eval`: what quantization costs on real text."""

from pathlib import Path
from typing import Annotated, Any

import typer

from nybble import _native
from nybble.cli import arguments
from nybble.cli.output import counted, print_json, print_table

# Each is set against full activations and a 16-bit cache.
_EXACT: dict[str, Any] = {"activations": "full", "kv_cache_dtype": "bf16"}
_MODES = {
    **{f"--activations {m}": {"activations": m} for m in ("full", "checkpoint", "int8", "fp8")},
    "--kv-cache-dtype fp8": {"kv_cache_dtype": "fp8"},
}


@arguments.with_model_options
def evaluate(
    model: arguments.Model,
    text: Annotated[Path, typer.Option(help=arguments.TEXT_FILE)],
    against: Annotated[
        str | None, typer.Option(metavar="BASE", help="The model to compare with.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=2, help="The most tokens to score.")] = 16384,
    context: arguments.Context = 512,
    costs: Annotated[
        bool, typer.Option("--costs", help="Also try each activation mode and the FP8 cache.")
    ] = False,
    as_json: arguments.Json = False,
    **options: Any,
) -> None:
    """Measure perplexity, and KL divergence and top-1 agreement against a base model."""
    from nybble.corpus import read_sequences
    from nybble.hub import find_model
    from nybble.llm import LLM
    from nybble.progress import progress_bar

    revision = options.pop("revision")
    folder = find_model(model, revision=revision, configs_only=options["random_weights"])
    sequences = read_sequences(text, folder, tokens=tokens, context=context)
    room = max(map(len, sequences))
    limits: dict[str, Any] = {"max_model_len": room, "max_num_seqs": 1, "kv_cache_tokens": room}
    base = None
    if against:
        machine = {name: options[name] for name in ("device", "threads")}
        base = LLM(against, **limits, **machine, **_EXACT).engine

    def measure(changes: dict[str, Any]) -> dict[str, Any]:
        engine = LLM(folder, **limits, **(options | changes)).engine
        with progress_bar("Evaluating") as progress:
            return _native.evaluate_model(engine, base, sequences, progress)

    def try_mode(changes: dict[str, Any]) -> dict[str, Any]:
        try:
            return measure(_EXACT | changes)
        except _native.Error as error:
            return {"refused": str(error)}

    report = measure({})
    if costs:
        report["costs"] = {name: try_mode(changes) for name, changes in _MODES.items()}
    (print_json if as_json else _print_report)(report)


def _print_report(report: dict[str, Any]) -> None:
    def cells(name: str, result: dict[str, Any]) -> list[str]:
        styles = {"perplexity": ".3f", "kl": ".5f", "top1_agreement": ".1%"}
        return [name, *(format(result[k], s) if k in result else "" for k, s in styles.items())]

    results = {"model": report, **report.get("costs", {})}
    if "kl" in report:
        results = {"base": {"perplexity": report["base_perplexity"]}, **results}
    print(f"{counted(report['tokens'], 'token')} scored\n")
    print_table(
        ["", ">perplexity", ">KL", ">top-1 agreement"],
        [cells(name, result) for name, result in results.items() if "refused" not in result],
    )
    for name, result in results.items():
        if "refused" in result:
            print(f"{name} did not run: {result['refused']}")
