"""Sizes and other scalars that depend on an input's shape, as SymPy expressions."""

from typing import Any, TypeAlias

import sympy
import torch

# An int, or a SymPy expression.
Size: TypeAlias = Any

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Bindings:
    """The values of the symbols that are known so far."""

    def __init__(self) -> None:
        self._values: dict[sympy.Symbol, sympy.Expr] = {}

    def resolve(self, scalar: Any) -> Any:
        """A plain number if every symbol in `scalar` is known, or else an expression."""
        if isinstance(scalar, SYMBOLIC):
            scalar = scalar.node.expr
        if not isinstance(scalar, sympy.Basic):
            return scalar
        scalar = scalar.xreplace(self._values)
        if scalar.free_symbols:
            return scalar
        if scalar.is_Boolean:
            return bool(scalar)
        return int(scalar) if scalar.is_Integer else float(scalar)

    def shape(self, traced: torch.Tensor) -> tuple[Size, ...]:
        return tuple(self.resolve(size) for size in traced.shape)

    def learn(self, traced: Any, actual: Any) -> None:
        """Solves for the symbols in a traced value, from the value that it stands for."""
        if isinstance(traced, torch.Tensor):
            self.learn(tuple(traced.shape), tuple(actual.shape))
        elif isinstance(traced, list | tuple):
            for pair in zip(traced, actual, strict=False):
                self.learn(*pair)
        elif isinstance(traced, torch.SymInt | torch.SymFloat):
            unknown = self.resolve(traced)
            if isinstance(unknown, sympy.Expr):
                offset, rest = unknown.as_coeff_Add()
                factor, symbol = rest.as_coeff_Mul()
                if symbol.is_Symbol:
                    self._values[symbol] = (actual - offset) / factor


def is_static(shape: tuple[Size, ...]) -> bool:
    return all(isinstance(size, int) for size in shape)


def example_shape(traced: torch.Tensor) -> list[int]:
    """The shape that it had when it was traced. A size that depends on data counts as 1."""
    return [size if isinstance(size, int) else int(size.node.hint or 1) for size in traced.shape]
