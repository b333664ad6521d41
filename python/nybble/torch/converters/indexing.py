"""Ops that choose elements by index. All end in the builder's `take`."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from nybble.torch.converters.registry import converts
from nybble.torch.segment import (
    LARGEST_EXACT_INTEGER,
    Operand,
    Segment,
    Type,
    UnsupportedError,
    is_constant,
)
from nybble.torch.sizes import Size


def _take(s: Segment, x: Operand, indices: Operand, axis: int, size: Size) -> Operand:
    if isinstance(size, int) and size > LARGEST_EXACT_INTEGER:
        raise UnsupportedError(f"an index into more than {LARGEST_EXACT_INTEGER:,} entries")
    return s.builder.take(s.expr(x), s.expr(indices), axis)


@converts("embedding")
def embedding(s: Segment, out: Type, table: Operand, ids: Operand, *_: Any) -> Operand:
    if is_constant(table) and table.dtype.is_floating_point:
        return s.builder.embedding(s.expr(ids), s.parameter(table))
    return _take(s, table, ids, 0, table.shape[0])


@converts("index_select")
def index_select(s: Segment, out: Type, x: Operand, dim: int, indices: Operand) -> Operand:
    return _take(s, x, indices, dim, x.shape[dim])


def _flat_index(s: Segment, indices: Sequence[Operand], sizes: Sequence[Size]) -> Operand:
    flat = indices[0]
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        flat = s.apply("add", s.apply("multiply", flat, size), index)
    return flat


@converts("index.Tensor _unsafe_index.Tensor")
def index(s: Segment, out: Type, x: Operand, indices: Sequence[Operand | None]) -> Operand:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise UnsupportedError("indexing with a mask")
    axes = list(given)
    sizes = [x.shape[axis] for axis in axes]
    wrapped = [
        index
        if is_constant(index) and bool((index >= 0).all())
        else s.apply("where", s.apply("less", index, 0), s.apply("add", index, size), index)
        for index, size in zip(given.values(), sizes, strict=True)
    ]
    # As in NumPy, the indices' axes take the place of neighbours, and otherwise come first.
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    others = [axis for axis in range(x.ndim) if axis not in given]
    shape = [x.shape[axis] for axis in others]
    shape.insert(first, math.prod(sizes))
    joined = s.reshape(s.permute(x, others[:first] + axes + others[first:]), shape)
    return _take(s, joined, _flat_index(s, wrapped, sizes), first, shape[first])


@converts("gather")
def gather(s: Segment, out: Type, x: Operand, dim: int, indices: Operand, **_: Any) -> Operand:
    positions = [
        s.reshape(s.count_to(size), [size] + [1] * (out.ndim - 1 - axis))
        for axis, size in enumerate(out.shape)
    ]
    positions[dim] = indices
    count = math.prod(x.shape)
    return _take(s, s.reshape(x, [count]), _flat_index(s, positions, x.shape), 0, count)
