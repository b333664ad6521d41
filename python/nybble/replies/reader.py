"""Reads text that is still arriving.

A parser is a generator that reads as if the text were whole, and yields where it must wait.
No method decides before the text does, so the result cannot depend on how the text was cut up.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Waits: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_STRUCTURE = re.compile(r"""\\.?|["'<\[\]{}()]""", re.DOTALL)


def discard(_text: str) -> None:
    pass


def _start_of_partial(text: str, markers: Sequence[str]) -> int:
    """Where the longest ending of `text` that could grow into a marker begins."""
    start = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while 0 <= at < start and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        if 0 <= at < start:
            start = at
    return start


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._attempts = 0

    def feed(self, text: str, *, last: bool) -> None:
        if not self._attempts:
            self._text, self._at = self._text[self._at :], 0
        self._text += text
        self._ended = last

    def attempt(self, parser: Waits[T]) -> Waits[T]:
        """Runs `parser`, and puts back what it read if its result is false."""
        start = self._at
        self._attempts += 1
        result = yield from parser
        self._attempts -= 1
        if not result:
            self._at = start
        return result

    def peek(self, *literals: str) -> Waits[str | None]:
        """Which of `literals` comes next. None of them may begin another."""
        while True:
            for literal in literals:
                if self._text.startswith(literal, self._at):
                    return literal
            rest = self._text[self._at :]
            if self._ended or not any(literal.startswith(rest) for literal in literals):
                return None
            yield

    def take(self, *literals: str) -> Waits[str | None]:
        found = yield from self.peek(*literals)
        self._at += len(found or "")
        return found

    def skip_space(self) -> Waits[None]:
        while True:
            match = _SPACE.match(self._text, self._at)
            self._at = match.end() if match else self._at
            if self._ended or self._at < len(self._text):
                return
            yield

    def word(self, *literals: str) -> Waits[str | None]:
        """Takes one of `literals` after any space, or takes nothing."""

        def parser() -> Waits[str | None]:
            yield from self.skip_space()
            return (yield from self.take(*literals))

        return (yield from self.attempt(parser()))

    def until(self, markers: Sequence[str], sink: Sink, *, trim: bool = False) -> Waits[str | None]:
        """Passes text on up to the first marker, which is taken and returned, or up to the end.

        With `trim`, the space before a marker is dropped.
        """
        while True:
            text = self._text[self._at :]
            found = [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]
            if found:
                at, marker = min(found)
                sink(text[:at].rstrip() if trim else text[:at])
                self._at += at + len(marker)
                return marker
            if not self._ended:
                text = text[: _start_of_partial(text, markers)]
                text = text.rstrip() if trim else text
            sink(text)
            self._at += len(text)
            if self._ended:
                return None
            yield

    def collect(self, *markers: str) -> Waits[tuple[str, str | None]]:
        """The text up to the first marker, and that marker."""
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def bracketed(self, sink: Sink, quotes: str = '"', depth: int = 0) -> Waits[None]:
        """Passes on text from a bracket to its partner, or to a tag that shows that it has none."""
        quote = None
        while True:
            end, closed = len(self._text), False
            for match in _STRUCTURE.finditer(self._text, self._at):
                sign = match[0]
                if sign == "\\" and not self._ended:
                    end = match.start()  # What it escapes has not arrived.
                elif quote:
                    quote = None if sign == quote else quote
                elif sign in quotes:
                    quote = sign
                elif sign in "[{(":
                    depth += 1
                elif sign in "]})":
                    depth -= 1
                if not quote and (sign == "<" or depth <= 0):
                    end, closed = match.start() if sign == "<" else match.end(), True
                    break
            sink(self._text[self._at : end])
            self._at = end
            if closed or self._ended:
                return
            yield
