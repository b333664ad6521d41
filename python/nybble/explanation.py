"""The ops of an `explain` report, as text."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


class Explanation(dict[str, Any]):
    """A program's report, which prints as each op's kernel."""

    def __str__(self) -> str:
        heading = f"{self['device']['name']}, {self['activations']} activations"
        return "\n".join([heading, *describe_ops(self["ops"])])


def describe_ops(ops: list[dict[str, Any]]) -> Iterator[str]:
    for name, op in fold_layers(ops):
        yield f"{name}  {op['op']}  {op['problem']}"
        estimate = op["estimated_microseconds"]
        details = [op["plan"], "" if estimate is None else f"about {estimate:,.1f} us"]
        yield f"    {op['kernel']}: {', '.join(filter(None, details))}"
        for kernel, reason in op["rejected"].items():
            yield f"    not {kernel}: {reason}"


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
