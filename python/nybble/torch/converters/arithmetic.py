"""Functions of single elements. Whole numbers and truths are floats here, truths being 0 or 1."""

import functools
from typing import Any

import torch

from nybble.torch.converters.registry import converts
from nybble.torch.segment import Operand, Segment, Type, UnsupportedError, is_constant


def _apply(function: str, s: Segment, out: Type, *operands: Operand) -> Operand:
    return s.apply(function, *operands)


def _apply_swapped(function: str, s: Segment, out: Type, a: Operand, b: Operand) -> Operand:
    return s.apply(function, b, a)


def _activate(activation: str, s: Segment, out: Type, x: Operand) -> Operand:
    return s.builder.activate(s.expr(x), activation)


for _name in ("abs", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "erf", "sigmoid"):
    converts(_name)(functools.partial(_apply, _name))
for _function, _names in {
    "floor": "floor",
    "round": "round",
    "multiply": "mul.Tensor mul.Scalar",
    "power": "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar",
    "maximum": "maximum max.other clamp_min clamp_min.Tensor",
    "minimum": "minimum min.other clamp_max clamp_max.Tensor",
    "equal": "eq.Tensor eq.Scalar",
    "less": "lt.Tensor lt.Scalar",
    "less_equal": "le.Tensor le.Scalar",
    "where": "where.self where.ScalarSelf where.ScalarOther where.Scalar",
}.items():
    converts(_names)(functools.partial(_apply, _function))
converts("gt.Tensor gt.Scalar")(functools.partial(_apply_swapped, "less"))
converts("ge.Tensor ge.Scalar")(functools.partial(_apply_swapped, "less_equal"))
converts("relu")(functools.partial(_activate, "relu"))
converts("silu")(functools.partial(_activate, "silu"))


@converts("gelu")
def gelu(s: Segment, out: Type, x: Operand, approximate: str = "none") -> Operand:
    return _activate("gelu_tanh" if approximate == "tanh" else "gelu", s, out, x)


def scaled(s: Segment, x: Operand, factor: Operand) -> Operand:
    return x if factor == 1 else s.apply("multiply", x, factor)


@converts("add.Tensor add.Scalar")
def add(s: Segment, out: Type, a: Operand, b: Operand, alpha: Operand = 1) -> Operand:
    return s.apply("maximum" if out.dtype == torch.bool else "add", a, scaled(s, b, alpha))


@converts("sub.Tensor sub.Scalar")
def subtract(s: Segment, out: Type, a: Operand, b: Operand, alpha: Operand = 1) -> Operand:
    return s.apply("subtract", a, scaled(s, b, alpha))


@converts("rsub.Tensor rsub.Scalar")
def subtract_from(s: Segment, out: Type, a: Operand, b: Operand, alpha: Operand = 1) -> Operand:
    return subtract(s, out, b, a, alpha)


@converts("neg")
def negate(s: Segment, out: Type, x: Operand) -> Operand:
    return s.apply("multiply", x, -1)


@converts("reciprocal")
def reciprocal(s: Segment, out: Type, x: Operand) -> Operand:
    return s.apply("divide", 1, x)


@converts("sign")
def sign(s: Segment, out: Type, x: Operand) -> Operand:
    return s.apply("subtract", s.apply("less", 0, x), s.apply("less", x, 0))


@converts("ceil")
def ceil(s: Segment, out: Type, x: Operand) -> Operand:
    return negate(s, out, s.apply("floor", negate(s, out, x)))


@converts("trunc")
def truncate(s: Segment, out: Type, x: Operand) -> Operand:
    return s.apply("where", s.apply("less", x, 0), ceil(s, out, x), s.apply("floor", x))


@converts("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def divide(
    s: Segment, out: Type, a: Operand, b: Operand, rounding_mode: str | None = None
) -> Operand:
    quotient = s.apply("divide", a, b)
    if rounding_mode == "trunc":
        return truncate(s, out, quotient)
    return s.apply("floor", quotient) if rounding_mode == "floor" else quotient


@converts("floor_divide floor_divide.Scalar")
def floor_divide(s: Segment, out: Type, a: Operand, b: Operand) -> Operand:
    return divide(s, out, a, b, "floor")


@converts("remainder.Tensor remainder.Scalar")
def remainder(s: Segment, out: Type, a: Operand, b: Operand) -> Operand:
    return s.apply("subtract", a, s.apply("multiply", divide(s, out, a, b, "floor"), b))


@converts("fmod.Tensor fmod.Scalar")
def fmod(s: Segment, out: Type, a: Operand, b: Operand) -> Operand:
    return s.apply("subtract", a, s.apply("multiply", divide(s, out, a, b, "trunc"), b))


@converts("clamp clamp.Tensor")
def clamp(s: Segment, out: Type, x: Operand, min: Operand = None, max: Operand = None) -> Operand:
    x = x if min is None else s.apply("maximum", x, min)
    return x if max is None else s.apply("minimum", x, max)


@converts("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(s: Segment, out: Type, x: Operand, mask: Operand, value: Operand) -> Operand:
    return s.apply("where", mask, value, x)


@converts("ne.Tensor ne.Scalar")
def not_equal(s: Segment, out: Type, a: Operand, b: Operand) -> Operand:
    return s.apply("equal", s.apply("equal", a, b), 0)


@converts("isnan")
def is_nan(s: Segment, out: Type, x: Operand) -> Operand:
    return not_equal(s, out, x, x)


def truth(s: Segment, x: Operand) -> Operand:
    if not hasattr(x, "dtype"):
        return bool(x)
    return x if x.dtype == torch.bool else s.apply("equal", s.apply("equal", x, 0), 0)


def _require_truths(out: Type) -> None:
    if out.dtype != torch.bool:
        raise UnsupportedError("the bits of an integer")


@converts("logical_not bitwise_not")
def logical_not(s: Segment, out: Type, x: Operand) -> Operand:
    _require_truths(out)
    return s.apply("equal", x, 0)


@converts("logical_and bitwise_and.Tensor bitwise_and.Scalar __and__.Tensor __and__.Scalar")
def logical_and(s: Segment, out: Type, a: Operand, b: Operand) -> Operand:
    _require_truths(out)
    return s.apply("multiply", truth(s, a), truth(s, b))


@converts("logical_or bitwise_or.Tensor bitwise_or.Scalar __or__.Tensor __or__.Scalar")
def logical_or(s: Segment, out: Type, a: Operand, b: Operand) -> Operand:
    _require_truths(out)
    return s.apply("maximum", truth(s, a), truth(s, b))


@converts("_to_copy to.dtype to.device to.dtype_layout to.other type_as")
@converts("convert_element_type", namespace="prims")
def convert(s: Segment, out: Type, x: Operand, *_: Any, **__: Any) -> Operand:
    """Casts between float types vanish: the program chooses each value's precision itself."""
    if x.dtype == out.dtype or (out.dtype.is_floating_point and not is_constant(x)):
        return x
    if isinstance(x, torch.Tensor):
        return x.to(out.dtype)
    if out.dtype == torch.bool:
        return truth(s, x)
    if x.dtype.is_floating_point:
        return x if out.dtype.is_floating_point else truncate(s, out, x)
    if out.dtype.itemsize == 1 and x.dtype != torch.bool:
        raise UnsupportedError("a conversion to 8 bits, which may wrap around")
    return x
