"""A reply while it is being parsed."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from nybble.replies.reader import Reader


class Piece(NamedTuple):
    """A "name" opens a tool call, and the "arguments" that follow are its JSON text."""

    kind: Literal["reasoning", "content", "name", "arguments"]
    text: str


class Reply(Reader):
    """The text to read, and the pieces that have been found in it."""

    def __init__(self, tools: Mapping[str, Any]) -> None:
        super().__init__()
        self.tools = tools  # The JSON schema of each function's parameters, by its name.
        self.pieces: list[Piece] = []

    def reasoning(self, text: str) -> None:
        self._add(Piece("reasoning", text))

    def content(self, text: str) -> None:
        self._add(Piece("content", text))

    def call(self, name: str) -> None:
        self._add(Piece("name", name))

    def arguments(self, text: str) -> None:
        self._add(Piece("arguments", text))

    def _add(self, piece: Piece) -> None:
        if piece.text:
            self.pieces.append(piece)


def to_json(value: Any) -> str:
    """Raises ValueError or TypeError for what JSON cannot hold."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    text.encode()  # An escape can have spelled half a surrogate pair.
    return text
