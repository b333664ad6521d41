"""What the commands print. Results go to standard output and everything else to standard error."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any


def note(message: str) -> None:
    print("nybble:", " ".join(message.splitlines()), file=sys.stderr, flush=True)


def print_json(report: Any) -> None:
    print(json.dumps(_finite(report), indent=2))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A header that starts with ">" marks a column of numbers. Empty headers are not shown."""
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False, show_header=any(headers))
    for header in headers:
        is_number = header.startswith(">")
        table.add_column(
            header.removeprefix(">"), justify="right" if is_number else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*row)
    # Cells hold names from the user's files, which are never markup. Only a terminal wraps them.
    width = None if sys.stdout.isatty() else 1000
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def size(byte_count: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= factor:
            return f"{byte_count / factor:,.{2 if unit == 'GB' else 1}f} {unit}"
    return f"{byte_count:.0f} B"


def device_name(device: dict[str, Any]) -> str:
    if device["kind"] == "cpu":
        return f"{device['name']}, {counted(device['processors'], 'thread')}"
    return f"{device['name']}, sm_{device['architecture']}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
