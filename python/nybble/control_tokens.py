"""Keeps the spelling of a control token, such as <|im_end|>, from becoming that token.

A chat template mixes its own control tokens with a user's text. So spellings in that text are
broken up by a mark before rendering, and only the unbroken ones are encoded as tokens.
"""

import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import tokenizers

from nybble import checks
from nybble.tokenizer import Tokenizer

_MARK = "\udbff"  # Half a surrogate pair, which no valid text holds.
_ESCAPED_MARK = ascii(_MARK)[1:-1]  # As a template's `string` filter prints it inside a list.


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `strings`. Shaped as a trie, since there can be thousands."""

    def branch(tails: list[str]) -> str:
        groups = itertools.groupby(filter(None, tails), lambda tail: tail[0])
        options = [re.escape(head) + branch([tail[1:] for tail in group]) for head, group in groups]
        return f"(?:{'|'.join(options)}){'?' if '' in tails else ''}" if options else ""

    return re.compile(branch(sorted(set(strings))) or "(?!)")


def unmarked(text: str) -> str:
    return text.replace(_MARK, "").replace(_ESCAPED_MARK, "")


def _telltale(spelling: str) -> str:
    """A template may put a user's word between brackets, so "|im_end|" is already too much."""
    inside = spelling[1:-1]
    return inside if len(inside) > 2 and re.search(r"[^\w\s]", inside) else spelling


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(k, change): _map_strings(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value


class ControlTokens:
    """The special tokens, and other added tokens that `template` writes or that look special."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens.values()
        self._spellings = {
            token.content
            for token in added
            if token.special
            or token.content.startswith(("<|", "<\N{FULLWIDTH VERTICAL LINE}"))
            or (token.content.startswith(("<", "[")) and token.content in template)
        }
        self._whole = any_of(self._spellings)
        self._all = any_of(map(_telltale, self._spellings))
        self._special = any_of(_telltale(token.content) for token in added if token.special)

    def mark(self, name: str, value: Any, *, from_model: bool = False) -> Any:
        """A copy of JSON-like data with every spelling broken up.

        A model's own text keeps those that decoding leaves in it, such as <think>.
        """
        pattern = self._special if from_model else self._all
        return _map_strings(
            value,
            lambda text: pattern.sub(lambda m: _MARK.join(m[0]) + _MARK, checks.text(name, text)),
        )

    def encode(self, marked: str) -> list[int]:
        if _MARK not in marked:
            return self._tokenizer.encode(unmarked(marked), add_special_tokens=False)
        renamed, secret, true_ids = self._renamed
        text = unmarked(self._whole.sub(lambda match: secret + match[0], marked))
        (encoding,) = renamed.encode_batch_fast([text], add_special_tokens=False)
        return [true_ids.get(token, token) for token in encoding.ids]

    @cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, str, dict[int | None, int]]:
        """The same tokenizer, but a control token is spelled with a secret in front."""
        source, secret = self._tokenizer.backend, f"<{secrets.token_hex(16)}>"
        renamed = tokenizers.Tokenizer(source.model)
        renamed.normalizer, renamed.pre_tokenizer = source.normalizer, source.pre_tokenizer
        added = {
            index: tokenizers.AddedToken(
                (secret if token.content in self._spellings else "") + token.content,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                single_word=token.single_word,
                normalized=token.normalized,
            )
            for index, token in self._tokenizer.added_tokens.items()
        }
        renamed.add_tokens(list(added.values()))
        return renamed, secret, {renamed.token_to_id(t.content): i for i, t in added.items()}
