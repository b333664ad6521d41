"""The part of a graph that becomes one program: the builder's calls, on PyTorch's values."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch

from nybble import _native
from nybble._native import Error, Expr
from nybble.arrays import import_array
from nybble.torch.sizes import Size
from nybble.torch.weights import RoundedWeight

# The types that programs take and return. Inside one, whole numbers and truths are float32.
DTYPES = {
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.int64: "int64",
    torch.int32: "int32",
    torch.int8: "int8",
    torch.uint8: "uint8",
    torch.bool: "uint8",
}
LARGEST_EXACT_INTEGER = 2**24
_LARGEST_SIZE = 2**62


class UnsupportedError(Error):
    """Why an op stays in PyTorch."""


@dataclass(frozen=True)
class Type:
    shape: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(frozen=True, eq=False)
class Value(Type):
    """A tensor that the program computes."""

    expr: Expr
    # What it was expanded from, for the ops that broadcast by themselves.
    unexpanded: Any = None


# A Value or an Expr; a constant, as a tensor or a RoundedWeight; a number; or a Size.
Operand: TypeAlias = Any


def is_constant(x: Operand) -> bool:
    return isinstance(x, torch.Tensor | RoundedWeight)


def as_tensor(x: Any) -> Any:
    return x.dequantize() if isinstance(x, RoundedWeight) else x


class Segment:
    def __init__(self, ranges: Mapping[Any, Any], activations: str) -> None:
        self.builder = _native.ProgramBuilder()
        self.activations = activations
        self._ranges = ranges
        self._symbols: dict[sympy.Expr, _native.Size] = {}
        # By the identity of their source, which is held too so that no other takes its address.
        self._made: dict[tuple[str, int], tuple[Any, Any]] = {}

    def declare_symbols(self, name: str, shape: Sequence[Size], *, only_plain: bool) -> None:
        """Makes a symbol of each size of an input that the known symbols do not determine."""
        for axis, size in enumerate(shape):
            if isinstance(size, int) or (only_plain and not size.as_coeff_Mul()[1].is_Symbol):
                continue
            try:
                self.size(size)
            except UnsupportedError:
                factor, rest = size.as_coeff_Mul()
                most = self._ranges[rest].upper if rest in self._ranges else _LARGEST_SIZE
                label = f"{name}.shape[{axis}]" + ("" if factor == 1 else f"/{factor}")
                self._symbols[rest] = self.builder.symbol(label, int(min(most, _LARGEST_SIZE)))

    def input(self, name: str, type: Type) -> Value:
        self.declare_symbols(name, type.shape, only_plain=False)
        expr = self.builder.input(name, DTYPES[type.dtype], self.sizes(type.shape))
        return Value(type.shape, type.dtype, type.device, expr)

    def output(self, name: str, x: Operand) -> None:
        self.builder.set_scope(name)
        self.builder.output(self.builder.cast(self.expr(x), DTYPES[x.dtype]), name)

    def size(self, size: Size) -> _native.Size:
        if isinstance(size, int | sympy.Integer):
            return _native.Size(int(size))
        if size in self._symbols:
            return self._symbols[size]
        if size.is_Add:
            return self.builder.sum(self.sizes(size.args))
        if size.is_Mul:
            return functools.reduce(operator.mul, self.sizes(size.args))
        if size.is_Pow and size.exp.is_Integer and size.exp > 0:
            return functools.reduce(operator.mul, self.sizes([size.base] * int(size.exp)))
        raise UnsupportedError(f"the size {size} is no sum or product of its inputs' sizes")

    def sizes(self, shape: Sequence[Size]) -> list[_native.Size]:
        return [self.size(size) for size in shape]

    def once(self, role: str, source: Any, make: Any) -> Any:
        """`make()`, shared by all the ops that use `source` in this role."""
        key = (role, id(source))
        if key not in self._made:
            self._made[key] = (source, make())
        return self._made[key][1]

    def expr(self, x: Operand) -> Expr:
        if isinstance(x, Expr):
            return x
        if isinstance(x, Value):
            return x.expr
        if isinstance(x, sympy.Basic):
            return self.reshape(self.reduce(self.expand(1, [x]), "sum", 0), [])
        values = as_tensor(x) if is_constant(x) else torch.tensor(x)
        if values.is_complex():
            raise UnsupportedError("complex numbers")
        return self.builder.constant(import_array("constant", values.float().cpu())[0])

    def parameter(self, x: Operand | None) -> _native.Parameter:
        """A constant vector, or a matrix with all its axes but the first made one."""

        def make() -> _native.Parameter:
            if isinstance(x, RoundedWeight) and (packed := x.as_matrix()) is not None:
                return _native.Parameter(packed._native)
            values = as_tensor(x)
            values = values.flatten(1) if values.ndim > 2 else values
            if not values.is_floating_point():
                raise UnsupportedError(f"a weight of {values.dtype}")
            # A copy, so that the program keeps its weights whatever becomes of the module's.
            values = values.to("cpu", copy=True, memory_format=torch.contiguous_format)
            return _native.Parameter(import_array("weight", values)[0])

        return _native.Parameter() if x is None else self.once("parameter", x, make)

    def apply(self, function: str, *operands: Operand) -> Expr:
        """One of the builder's functions of single elements."""
        terms = [self._term(x) for x in operands]
        if not any(isinstance(term, Expr) for term in terms):
            terms[0] = self.expr(terms[0])
        return self.builder.elementwise(_native.Function[function], terms)

    def _term(self, x: Operand) -> Expr | float:
        if isinstance(x, torch.Tensor) and x.numel() == 1:
            x = x.item()
        if isinstance(x, complex):
            raise UnsupportedError("complex numbers")
        return float(x) if isinstance(x, int | float) else self.expr(x)

    def reduce(self, x: Operand, reduction: str, axis: int) -> Expr:
        return self.builder.reduce(self.expr(x), _native.Reduction[reduction], axis)

    def rank(self, x: Operand) -> int:
        return len(self.builder.shape(self.expr(x)))

    def reshape(self, x: Operand, shape: Sequence[Size]) -> Expr:
        return self.builder.reshape(self.expr(x), self.sizes(shape))

    def permute(self, x: Operand, axes: Sequence[int]) -> Expr:
        return self.builder.permute(self.expr(x), axes)

    def expand(self, x: Operand, shape: Sequence[Size]) -> Expr:
        return self.builder.expand(self.expr(x), self.sizes(shape))

    def slice(self, x: Operand, axis: int, first: Size, count: Size, step: int = 1) -> Expr:
        return self.builder.slice(self.expr(x), axis, self.size(first), self.size(count), step)

    def concat(self, parts: Sequence[Operand], axis: int) -> Expr:
        exprs = [self.expr(part) for part in parts]
        return exprs[0] if len(exprs) == 1 else self.builder.concat(exprs, axis)

    def count_to(self, count: Size) -> Operand:
        """0, 1, ... up to `count` - 1."""
        if isinstance(count, int):
            return torch.arange(count)
        return self.apply("subtract", self.reduce(self.expand(1, [count]), "cumulative_sum", 0), 1)
