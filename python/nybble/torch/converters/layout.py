"""Ops that move or make data. Most follow from the shape of their result alone."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from nybble.torch.converters.registry import converts
from nybble.torch.segment import Operand, Segment, Type, UnsupportedError, Value
from nybble.torch.sizes import Size, is_static


@converts("alias detach clone contiguous lift_fresh_copy")
def same(s: Segment, out: Type, x: Operand, *_: Any, **__: Any) -> Operand:
    return x


@converts("dropout feature_dropout")
def dropout(s: Segment, out: Type, x: Operand, p: float, train: bool) -> Operand:
    if train and p > 0:
        raise UnsupportedError("dropout in training mode; call eval() on the module")
    return x


@converts("""view reshape _unsafe_view view_as reshape_as flatten.using_ints unflatten.int
             squeeze squeeze.dim squeeze.dims unsqueeze""")
def reshape(s: Segment, out: Type, x: Operand, *_: Any) -> Operand:
    return x if tuple(x.shape) == out.shape else s.reshape(x, out.shape)


@converts("expand expand_as broadcast_to")
def expand(s: Segment, out: Type, x: Operand, *_: Any, **__: Any) -> Operand:
    if tuple(x.shape) == out.shape:
        return x
    if isinstance(x, torch.Tensor) and is_static(out.shape):
        return x.expand(out.shape)
    return Value(out.shape, out.dtype, out.device, s.expand(x, out.shape), unexpanded=x)


@converts("permute")
def permute(s: Segment, out: Type, x: Operand, dims: Sequence[int]) -> Operand:
    return s.permute(x, dims)


@converts("transpose.int t")
def transpose(s: Segment, out: Type, x: Operand, dim0: int = 0, dim1: int = -1) -> Operand:
    if x.ndim < 2:
        return x
    axes = list(range(x.ndim))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return s.permute(x, axes)


def _position(index: Size, size: Size) -> Size:
    if isinstance(index, sympy.Expr) and index.is_negative is None:
        raise UnsupportedError(f"the index {index} may have either sign")
    return index + size if index < 0 else index


@converts("slice.Tensor")
def slice_(
    s: Segment,
    out: Type,
    x: Operand,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: int = 1,
) -> Operand:
    size, count = x.shape[dim], out.shape[dim]
    if count == size:
        return x
    first = _position(start or 0, size)
    return s.slice(x, dim, max(first, 0) if isinstance(first, int) else first, count, step)


@converts("select.int")
def select(s: Segment, out: Type, x: Operand, dim: int, index: Size) -> Operand:
    return s.slice(x, dim, _position(index, x.shape[dim]), 1)


@converts("unbind.int")
def unbind(s: Segment, outs: list[Type], x: Operand, dim: int = 0) -> list[Operand]:
    return [s.slice(x, dim, i, 1) for i in range(len(outs))]


@converts("split.Tensor split.sizes split_with_sizes chunk tensor_split.sections")
def split(s: Segment, outs: list[Type], x: Operand, _: Any, dim: int = 0) -> list[Operand]:
    counts = [out.shape[dim] for out in outs]
    return [s.slice(x, dim, sum(counts[:i]), count) for i, count in enumerate(counts)]


@converts("cat concat")
def cat(s: Segment, out: Type, parts: list[Operand], dim: int = 0) -> Operand:
    return s.concat([x for x in parts if x.ndim == out.ndim and x.shape[dim] != 0], dim)


@converts("stack")
def stack(s: Segment, out: Type, parts: list[Operand], dim: int = 0) -> Operand:
    shape = list(out.shape)
    shape[dim] = 1
    return s.concat([s.reshape(x, shape) for x in parts], dim)


@converts("repeat")
def repeat(s: Segment, out: Type, x: Operand, repeats: Sequence[Size]) -> Operand:
    shape = [1] * (out.ndim - x.ndim) + list(x.shape)
    single = [n for size in shape for n in (1, size)]
    repeated = [n for pair in zip(repeats, shape, strict=True) for n in pair]
    return s.reshape(s.expand(s.reshape(x, single), repeated), out.shape)


@converts("constant_pad_nd")
def pad(s: Segment, out: Type, x: Operand, widths: Sequence[Size], value: float = 0) -> Operand:
    shape = list(x.shape)
    for i, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        axis = out.ndim - 1 - i
        if not is_static((before, after)) or before < 0 or after < 0:
            raise UnsupportedError("padding that is negative or depends on a size")
        head, tail = (
            [s.expand(value, [*shape[:axis], count, *shape[axis + 1 :]])] if count else []
            for count in (before, after)
        )
        x, shape[axis] = s.concat([*head, x, *tail], axis), out.shape[axis]
    return x


@converts("copy")
def copy(s: Segment, out: Type, _: Operand, source: Operand, *__: Any) -> Operand:
    if source.dtype != out.dtype and not out.dtype.is_floating_point:
        raise UnsupportedError("a copy that converts to an integer")
    return expand(s, out, source)


@converts("slice_scatter")
def slice_scatter(
    s: Segment,
    out: Type,
    x: Operand,
    source: Operand,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: int = 1,
) -> Operand:
    if step != 1:
        raise UnsupportedError("an assignment to a slice with a step")
    first = _position(start or 0, x.shape[dim])
    return _overwrite(s, x, source, dim, first, source.shape[dim])


@converts("select_scatter")
def select_scatter(
    s: Segment, out: Type, x: Operand, source: Operand, dim: int, index: Size
) -> Operand:
    shape = list(x.shape)
    shape[dim] = 1
    return _overwrite(s, x, s.reshape(source, shape), dim, _position(index, x.shape[dim]), 1)


def _overwrite(s: Segment, x: Operand, part: Operand, axis: int, first: Size, count: Size) -> Any:
    rest = x.shape[axis] - first - count
    head = [] if first == 0 else [s.slice(x, axis, 0, first)]
    tail = [] if rest == 0 else [s.slice(x, axis, first + count, rest)]
    return s.concat([*head, part, *tail], axis)


def _filled(s: Segment, out: Type, value: Operand) -> Operand:
    if not isinstance(value, sympy.Basic):
        value = torch.tensor(value, dtype=out.dtype, device=out.device)
        return expand(s, out, value)
    return s.expand(value, out.shape)


@converts("zeros zeros_like new_zeros empty.memory_format empty_like new_empty")
def zeros(s: Segment, out: Type, *_: Any, **__: Any) -> Operand:
    return _filled(s, out, 0)


@converts("ones ones_like new_ones")
def ones(s: Segment, out: Type, *_: Any, **__: Any) -> Operand:
    return _filled(s, out, 1)


@converts("full full_like new_full scalar_tensor fill.Scalar")
def full(s: Segment, out: Type, *args: Any, **_: Any) -> Operand:
    return _filled(s, out, args[-1])


@converts("arange arange.start arange.start_step")
def arange(s: Segment, out: Type, *bounds: Size, **_: Any) -> Operand:
    result = s.count_to(out.shape[0])
    if len(bounds) == 3 and bounds[2] != 1:
        result = s.apply("multiply", result, bounds[2])
    return s.apply("add", result, bounds[0]) if len(bounds) > 1 and bounds[0] != 0 else result
