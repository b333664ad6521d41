"""Products, norms and attention, both as models call them and as the dispatcher lowers them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from nybble.torch.converters.arithmetic import scaled
from nybble.torch.converters.registry import converts
from nybble.torch.segment import Operand, Segment, Type, UnsupportedError, as_tensor, is_constant
from nybble.torch.sizes import Size
from nybble.torch.weights import RoundedWeight


def _is_vector(x: Operand | None, size: int) -> bool:
    """Whether an op can hold `x` as its own bias or gain."""
    return x is None or (is_constant(x) and tuple(x.shape) == (size,))


@converts("linear")
def linear(s: Segment, out: Type, x: Operand, weight: Operand, bias: Operand = None) -> Operand:
    if not is_constant(weight) or weight.ndim != 2:
        right = s.permute(weight, [1, 0]) if weight.ndim == 2 else s.reshape(weight, [-1, 1])
        y = s.reshape(s.builder.matmul(s.reshape(x, [-1, x.shape[-1]]), right), out.shape)
    elif _is_vector(bias, weight.shape[0]):
        return s.builder.linear(s.expr(x), s.parameter(weight), s.parameter(bias))
    else:
        y = linear(s, out, x, weight)
    return y if bias is None else s.apply("add", y, bias)


def _transposed(s: Segment, weight: Operand) -> Operand:
    make = weight.transpose if isinstance(weight, RoundedWeight) else weight.t
    return s.once("transposed", weight, make)


@converts("matmul mm bmm")
def matmul(s: Segment, out: Type, a: Operand, b: Operand) -> Operand:
    if not out.dtype.is_floating_point:
        raise UnsupportedError("a product of integers")
    if is_constant(b) and b.ndim == 2:
        return linear(s, out, a, _transposed(s, b))
    left = s.reshape(a, [1, *a.shape]) if a.ndim == 1 else s.expr(a)
    right = s.reshape(b, [*b.shape, 1]) if b.ndim == 1 else s.expr(b)
    return s.builder.matmul(left, right)


@converts("addmm baddbmm")
def addmm(
    s: Segment, out: Type, bias: Operand, a: Operand, b: Operand, beta: Any = 1, alpha: Any = 1
) -> Operand:
    if is_constant(b) and b.ndim == 2 and beta == alpha == 1:
        return linear(s, out, a, _transposed(s, b), bias)
    y = scaled(s, matmul(s, out, a, b), alpha)
    return y if beta == 0 else s.apply("add", y, scaled(s, bias, beta))


@converts("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def convolve(
    s: Segment,
    out: Type,
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = "valid",
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Operand:
    if groups != 1:
        raise UnsupportedError("a convolution in groups")
    if not is_constant(weight) or not _is_vector(bias, weight.shape[0]):
        raise UnsupportedError("a convolution whose filters depend on the input")
    window = list(weight.shape[2:])

    def each_axis(numbers: Sequence[int]) -> list[int]:
        return list(numbers) * (len(window) // len(numbers))

    if padding == "same":
        spans = [step * (size - 1) for step, size in zip(each_axis(dilation), window, strict=True)]
        if any(span % 2 for span in spans):
            raise UnsupportedError("padding that differs on the two sides")
        padding = [span // 2 for span in spans]
    return s.builder.convolve(
        s.expr(x) if x.ndim == weight.ndim else s.reshape(x, [1, *x.shape]),
        s.parameter(weight),
        s.parameter(bias),
        window,
        each_axis(stride),
        each_axis([0] if isinstance(padding, str) else padding),
        each_axis(dilation),
    )


@converts("convolution")
def convolution(s: Segment, out: Type, *args: Any) -> Operand:
    *plain, transposed, _, groups = args
    if transposed:
        raise UnsupportedError("a transposed convolution")
    return convolve(s, out, *plain, groups)


def _normalize(
    s: Segment, x: Operand, axes: int, epsilon: float, norm: Any, *affine: Operand | None
) -> Operand:
    """`norm` takes a value, then `affine` as parameters: the gain and any bias."""
    if axes == 1 and all(_is_vector(part, x.shape[-1]) for part in affine):
        return norm(s.expr(x), *map(s.parameter, affine), epsilon)
    rows = s.reshape(x, [*x.shape[:-axes], math.prod(x.shape[-axes:])])
    y = s.reshape(norm(rows, *[s.parameter(None)] * len(affine), epsilon), x.shape)
    for function, part in zip(("multiply", "add"), affine, strict=False):
        y = y if part is None else s.apply(function, y, part)
    return y


@converts("layer_norm")
def layer_norm(
    s: Segment,
    out: Type,
    x: Operand,
    shape: Sequence[int],
    weight: Operand = None,
    bias: Operand = None,
    eps: float = 1e-5,
    *_: Any,
) -> Operand:
    return _normalize(s, x, len(shape), eps, s.builder.layer_norm, weight, bias)


@converts("rms_norm")
def rms_norm(
    s: Segment,
    out: Type,
    x: Operand,
    shape: Sequence[int],
    weight: Operand = None,
    eps: float | None = None,
) -> Operand:
    epsilon = torch.finfo(torch.float32).eps if eps is None else eps
    return _normalize(s, x, len(shape), epsilon, s.builder.rms_norm, weight)


def _additive_mask(s: Segment, mask: Operand) -> Operand | None:
    """None if the mask is a constant that hides nothing."""
    if getattr(mask, "unexpanded", None) is not None:
        mask = mask.unexpanded
    is_truth = mask.dtype == torch.bool
    if not is_constant(mask):
        return s.apply("where", mask, 0, -math.inf) if is_truth else s.expr(mask)
    mask = as_tensor(mask)
    # An axis that only repeats is dropped, as the kernels broadcast.
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    mask = torch.where(mask, 0.0, -math.inf) if is_truth else mask
    return s.expr(mask) if mask.any() else None


@converts("scaled_dot_product_attention")
def attention(
    s: Segment,
    out: Type,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **_: Any,
) -> Operand:
    if dropout_p > 0:
        raise UnsupportedError("dropout in training mode; call eval() on the module")
    mask = None
    if attn_mask is not None:
        mask = s.once("mask", attn_mask, lambda: _additive_mask(s, attn_mask))
    # The builder's operands are [batch, heads, rows, size], and a lone leading axis is the batch.
    leading = out.shape[:-3] if out.ndim > 3 else out.shape[:-2]
    batch = math.prod(leading)

    def by_head(x: Operand, inner: Sequence[Size]) -> Operand:
        inner = inner[len(leading) - out.ndim :]
        return s.reshape(s.expand(x, [*leading, *inner]), [batch, *(1, *inner)[-3:]])

    if mask is not None and out.ndim != 4:
        mask = by_head(mask, (*out.shape[:-1], key.shape[-2]))
    query, key, value = (
        s.expr(x) if x.ndim == 4 and x.shape[:1] == leading else by_head(x, (1, *x.shape))
        for x in (query, key, value)
    )
    return s.builder.attention(query, key, value, scale, is_causal, mask, None)


@converts("packed_attention", namespace="nybble")
def packed_attention(
    s: Segment, out: Type, query: Operand, key: Operand, value: Operand, bounds: Operand, scale: Any
) -> Operand:
    query, key, value, bounds = map(s.expr, (query, key, value, bounds))
    return s.builder.attention(query, key, value, scale, False, None, bounds)


# The dispatcher's own forms also return what a backward pass needs, which programs lack.


def _only_first(outs: list[Type], result: Operand) -> list[Operand | None]:
    return [result] + [None] * (len(outs) - 1)


@converts("native_layer_norm")
def native_layer_norm(s: Segment, outs: list[Type], *args: Any) -> list[Operand | None]:
    return _only_first(outs, layer_norm(s, outs[0], *args))


@converts("_fused_rms_norm")
def fused_rms_norm(s: Segment, outs: list[Type], *args: Any) -> list[Operand | None]:
    return _only_first(outs, rms_norm(s, outs[0], *args))


@converts("_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    s: Segment, outs: list[Type], *args: Any, attn_mask: Operand = None, **kwargs: Any
) -> list[Operand | None]:
    return _only_first(outs, attention(s, outs[0], *args[:3], attn_mask, *args[3:5], **kwargs))


@converts("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def biased_attention(
    s: Segment, outs: list[Type], *args: Any, **kwargs: Any
) -> list[Operand | None]:
    return _only_first(outs, attention(s, outs[0], *args[:4], *args[5:7], **kwargs))
