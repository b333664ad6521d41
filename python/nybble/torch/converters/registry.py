from collections.abc import Callable
from typing import Any, TypeAlias

Converter: TypeAlias = Callable[..., Any]

# By an overload's full name, such as "aten.add.Tensor".
CONVERTERS: dict[str, Converter] = {}


def converts(names: str, namespace: str = "aten") -> Callable[[Converter], Converter]:
    """Registers a converter for the ops in `names`. One without an overload means the default."""

    def register(converter: Converter) -> Converter:
        for name in names.split():
            CONVERTERS[f"{namespace}.{name}{'' if '.' in name else '.default'}"] = converter
        return converter

    return register
