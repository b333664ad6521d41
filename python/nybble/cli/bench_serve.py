"""`nybble bench serve`: throughput and latency of any OpenAI-compatible server."""

import math
import random
from pathlib import Path
from typing import Annotated, Any

import typer

from nybble._native import Error
from nybble.cli import arguments
from nybble.cli.output import counted, print_json, print_table

_TIMES = {
    "ttft_ms": "to the first token",
    "tpot_ms": "per later token",
    "itl_ms": "between chunks",
    "e2e_ms": "whole request",
}


def _count(help: str) -> Any:
    return typer.Option(min=1, max=1_000_000, help=help)


def bench_serve(
    base_url: Annotated[str, typer.Option(help="The server.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, typer.Option(help="By default, the server's first.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="NYBBLE_API_KEY", help="Its key.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Use /v1/chat/completions.")] = False,
    num_prompts: Annotated[int, _count("The requests to send.")] = 128,
    max_concurrency: Annotated[int, _count("The most that are open at once.")] = 32,
    request_rate: Annotated[float, typer.Option(help="Requests a second.")] = math.inf,
    random_input_len: Annotated[int, _count("Random one-token words in a prompt.")] = 1024,
    random_output_len: Annotated[int, _count("Tokens in an answer.")] = 128,
    tokenizer: Annotated[
        Path | None, typer.Option(help="A folder whose tokenizer.json gives the words.")
    ] = None,
    temperature: arguments.Temperature = None,
    seed: Annotated[
        int | None, typer.Option(help="Repeats the prompts, which the server may have cached.")
    ] = None,
    as_json: arguments.Json = False,
) -> None:
    """Time any OpenAI-compatible server under load."""
    import uvloop

    from nybble.bench.load import COMMON_WORDS, Load, measure, words_of
    from nybble.server.lifecycle import allow_many_connections
    from nybble.tokenizer import Tokenizer

    if not request_rate > 0:
        raise Error(f"--request-rate: expected a number above 0, found {request_rate}")
    load = Load(
        url=base_url,
        model=model,
        api_key=api_key,
        chat=chat,
        requests=num_prompts,
        concurrency=max_concurrency,
        rate=request_rate,
        input_tokens=random_input_len,
        output_tokens=random_output_len,
        temperature=temperature,
        seed=random.getrandbits(64) if seed is None else seed,
        words=words_of(Tokenizer(tokenizer).backend.get_vocab()) if tokenizer else COMMON_WORDS,
    )
    allow_many_connections()
    report = uvloop.run(measure(load))
    (print_json if as_json else _print_report)(report)
    if report["failed"]:
        raise Error(f"{counted(report['failed'], 'request')} failed: {report['first_error']}")


def _print_report(report: dict[str, Any]) -> None:
    print(
        f"{report['model']}: {counted(report['completed'], 'request')} in {report['seconds']:.2f} s"
        f"\n{report['input_tokens']:,} tokens in ({report['cached_input_tokens']:,} cached),"
        f" {report['output_tokens']:,} out"
        f"\n{report['output_tokens_per_second']:,.1f} output tok/s,"
        f" {report['requests_per_second']:,.2f} requests/s\n"
    )
    print_table(
        ["ms", ">mean", ">median", ">p90", ">p99"],
        (
            [label, *(f"{value:,.2f}" for value in report[key].values())]
            for key, label in _TIMES.items()
            if report[key]
        ),
    )
