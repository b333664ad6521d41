"""Functions along axes."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from nybble.torch.converters.arithmetic import negate, truth
from nybble.torch.converters.registry import converts
from nybble.torch.segment import Operand, Segment, Type, UnsupportedError

# One axis or several. None or an empty list means all.
Axes: TypeAlias = int | Sequence[int] | None


def _axes(x: Operand, dim: Axes) -> list[int]:
    if x.ndim == 0:
        return []
    named = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted((axis % x.ndim for axis in named), reverse=True)


def _along(s: Segment, x: Operand, reduction: str, axes: list[int]) -> Operand:
    for axis in axes:
        x = s.reduce(x, reduction, axis)
    return x


def _reduce(
    reduction: str, s: Segment, out: Type, x: Operand, dim: Axes = None, *_: Any, **__: Any
) -> Operand:
    if x.dtype.is_floating_point and not out.dtype.is_floating_point:
        raise UnsupportedError("a reduction that converts to integers first")
    return _along(s, x, reduction, _axes(x, dim))


for _reduction, _names in {
    "sum": "sum sum.dim_IntList",
    "mean": "mean mean.dim",
    "max": "max amax",
    "softmax": "softmax.int _softmax",
    "cumulative_sum": "cumsum",
}.items():
    converts(_names)(functools.partial(_reduce, _reduction))


@converts("_safe_softmax")
def safe_softmax(s: Segment, out: Type, x: Operand, dim: int, *_: Any, **__: Any) -> Operand:
    sees_nothing = s.apply("equal", s.reduce(x, "max", dim), -math.inf)
    return s.apply("where", sees_nothing, 0, s.reduce(x, "softmax", dim))


@converts("min amin")
def minimum(s: Segment, out: Type, x: Operand, dim: Axes = None, *_: Any) -> Operand:
    return negate(s, out, _along(s, negate(s, out, x), "max", _axes(x, dim)))


@converts("argmax")
def argmax(s: Segment, out: Type, x: Operand, dim: int | None = None, *_: Any) -> Operand:
    return s.reduce(s.reshape(x, [-1]) if dim is None else x, "argmax", dim or 0)


@converts("argmin")
def argmin(s: Segment, out: Type, x: Operand, dim: int | None = None, *_: Any) -> Operand:
    return argmax(s, out, negate(s, out, x), dim)


@converts("max.dim")
def max_and_index(s: Segment, outs: list[Type], x: Operand, dim: int, *_: Any) -> list[Operand]:
    return [s.reduce(x, "max", dim), argmax(s, outs[1], x, dim)]


@converts("min.dim")
def min_and_index(s: Segment, outs: list[Type], x: Operand, dim: int, *_: Any) -> list[Operand]:
    return [minimum(s, outs[0], x, dim), argmin(s, outs[1], x, dim)]


@converts("any any.dim any.dims")
def any_(s: Segment, out: Type, x: Operand, dim: Axes = None, *_: Any) -> Operand:
    return _along(s, truth(s, x), "max", _axes(x, dim))


@converts("all all.dim all.dims")
def all_(s: Segment, out: Type, x: Operand, dim: Axes = None, *_: Any) -> Operand:
    return s.apply("equal", _along(s, s.apply("equal", x, 0), "max", _axes(x, dim)), 0)


@converts("var_mean.correction")
def var_mean(
    s: Segment, _: Any, x: Operand, dim: Axes = None, correction: Any = None, **__: Any
) -> list[Operand]:
    axes = _axes(x, dim)
    mean = _along(s, x, "mean", axes)
    variance = _along(s, s.apply("power", s.apply("subtract", x, mean), 2), "mean", axes)
    if correction != 0:
        count = math.prod(x.shape[axis] for axis in axes)
        free = s.apply("subtract", count, 1 if correction is None else correction)
        variance = s.apply("multiply", variance, s.apply("divide", count, free))
    return [variance, mean]


@converts("var.correction")
def variance(s: Segment, out: Type, *args: Any, **kwargs: Any) -> Operand:
    return var_mean(s, out, *args, **kwargs)[0]
