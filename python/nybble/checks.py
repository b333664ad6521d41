"""Checks of Python values before they cross into C++, whose integers have a fixed width."""

import operator
from collections.abc import Iterable
from numbers import Real
from typing import Any

from nybble._native import Error

INT32_MAX = 2**31 - 1
FLOAT32_MAX = 3.4e38


def integer(name: str, value: Any, least: int = 0, most: int = INT32_MAX) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise Error(f"{name}: expected an integer, found {value!r:.60}") from None
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most}"
        raise Error(f"{name}: expected {bound}, found {number}")
    return number


def integers(name: str, values: Any, most: int = INT32_MAX) -> list[int]:
    """A list of non-negative integers, from a sequence or a one-dimensional array."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise Error(f"{name}: expected a list of integers, found {type(values).__name__}")
    return [integer(name, value, most=most) for value in values]


def real(name: str, value: Any) -> float:
    """A number that float32 can hold. The engine checks each field's own range."""
    if not isinstance(value, Real) or not -FLOAT32_MAX < value < FLOAT32_MAX:  # type: ignore[operator]
        raise Error(f"{name}: expected a number, found {value!r:.60}")
    return float(value)


def text(name: str, value: Any) -> str:
    """A string that UTF-8 can hold. Undecodable bytes in a command line make ones it cannot."""
    if not isinstance(value, str):
        raise Error(f"{name}: expected a string, found {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise Error(f"{name}: character {error.start} is not valid Unicode") from None
    return value
