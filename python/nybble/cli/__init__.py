"""The `nybble` command. Each command imports what it needs when it runs, so --help is quick."""

import io
import logging
import os
import sys
from typing import Annotated, NoReturn

import typer

from nybble import _native
from nybble.cli import (
    bench_attention,
    bench_layer,
    bench_model,
    bench_serve,
    bench_vit,
    doctor,
    evaluate,
    explain,
    quantize,
    run,
    serve,
)
from nybble.cli.output import note

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command("run")(run.run)
app.command("serve", context_settings={"token_normalize_func": serve.with_dashes})(serve.serve)
app.command("quantize")(quantize.quantize)
app.command("eval")(evaluate.evaluate)
app.command("explain")(explain.explain)
app.command("doctor")(doctor.doctor)

bench = typer.Typer(help="Measure speed against what the hardware allows.")
bench.command("moe")(bench_layer.bench_moe)
bench.command("linear")(bench_layer.bench_linear)
bench.command("attention")(bench_attention.bench_attention)
bench.command("model")(bench_model.bench_model)
bench.command("serve")(bench_serve.bench_serve)
bench.command("vit")(bench_vit.bench_vit)
app.add_typer(bench, name="bench")


def _print_version(wanted: bool) -> None:
    if wanted:
        back_ends = "CPU and CUDA" if _native.built_with_cuda else "CPU only"
        print(f"nybble {_native.version} ({back_ends})")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """Run 4-bit and 8-bit transformers, straight from their checkpoints, on a GPU or CPU."""


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def _run(arguments: list[str]) -> int:
    """Runs a command and returns its exit status, with any error reported in one line."""
    try:
        status = app(arguments or ["--help"], prog_name="nybble", standalone_mode=False)
        sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except BrokenPipeError:
        # Python would try to flush again on exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (_native.Error, OSError, MemoryError) as error:
        note(f"error: {'out of memory' if isinstance(error, MemoryError) else error}")
        return 1
    except Exception as error:
        # A usage error. Its class belongs to click or to typer, depending on typer's version.
        if not hasattr(error, "format_message"):
            raise
        note(f"error: {error.format_message()} (see --help)")
        return 2
    return int(status or 0)


def main() -> NoReturn:
    log = logging.getLogger("nybble")
    log.addHandler(_NoteHandler())
    log.setLevel(logging.INFO)
    # The Hub client would log each retry, around our one line about the failure.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    sys.exit(_run(sys.argv[1:]))
