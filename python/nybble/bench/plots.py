"""Time against tokens, with one panel for each shape, format and routing."""

import importlib.util
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from nybble._native import Error

_PANELS_IN_A_ROW = 3


def check(path: Path) -> None:
    """Refuses before the measurements what would fail after them."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise Error(f"--plot: expected a .png, .svg or .pdf file, found '{path}'")
    if not path.parent.is_dir():
        raise Error(f"--plot: there is no folder '{path.parent}'")
    if importlib.util.find_spec("matplotlib") is None:
        raise Error("--plot needs matplotlib, which nybble's `plot` extra installs")


def draw(path: Path, title: str, results: list[dict[str, Any]]) -> None:
    from matplotlib.figure import Figure

    panels = defaultdict(list)
    for cell in sorted(results, key=lambda cell: cell["tokens"]):
        name = ", ".join(cell[key] for key in ("shape", "format", "routing") if cell[key])
        panels[name].append(cell)

    columns = min(len(panels), _PANELS_IN_A_ROW)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(5 * columns, 4 * rows), layout="constrained")
    figure.suptitle(title)
    for number, (name, cells) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        lines = defaultdict(list)
        for cell in cells:
            for run in [cell | {"name": "nybble"}, *cell["peers"]]:
                lines[run["name"]].append((cell["tokens"], run["microseconds"]))
        for label, points in lines.items():
            axes.loglog(*zip(*points, strict=True), marker="o", label=label)
        tokens = [cell["tokens"] for cell in cells]
        axes.loglog(tokens, [cell["floor_microseconds"] for cell in cells], "k:", label="floor")
        axes.set_xticks(tokens, map(str, tokens))
        axes.set_xticks([], minor=True)
        axes.set_title(name, parse_math=False)
        axes.set(xlabel="tokens", ylabel="microseconds")
        axes.legend()
    figure.savefig(path)
