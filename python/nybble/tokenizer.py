"""Text to token ids and back."""

import copy
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from nybble import checks
from nybble._native import Error
from nybble.files import read_json, read_text

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_LONGEST_PARTIAL_CHARACTER = 3  # In bytes, and so at most in tokens.
_SLICE_CHARACTERS = 1 << 17
# Byte-level vocabularies spell the unprintable bytes, in order, as the characters from U+0100 on.
_BYTE_OF_STAND_IN = dict(enumerate([*range(33), *range(127, 161), 173], start=256))


class Tokenizer:
    """A model folder's tokenizer.json, with the settings in the files beside it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        path = folder / "tokenizer.json"
        if not path.exists():
            raise Error(f"{folder} has no tokenizer.json, which text needs; token ids work without")
        source = read_text(path)
        try:
            self.backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing narrower.
            raise Error(f"{path}: not a valid tokenizer: {error}") from None
        # Settings left over from training would cut or pad prompts.
        self.backend.no_truncation()
        self.backend.no_padding()

        self.config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if (folder / name).exists():
                self.config |= {k: v for k, v in read_json(folder / name).items() if v is not None}
        self.special_tokens = _named_tokens(self.config)
        self.added_tokens = self.backend.get_added_tokens_decoder()
        self._skipped = {index for index, token in self.added_tokens.items() if token.special}

    def showing(self, spellings: Collection[str]) -> "Tokenizer":
        """The same tokenizer, except that decoding never skips these special tokens."""
        other = copy.copy(self)
        other._skipped = self._skipped - {self.backend.token_to_id(text) for text in spellings}
        return other

    def special_id(self, name: str) -> int | None:
        """The id of "bos_token" or "eos_token", if the model names one."""
        token = self.special_tokens.get(name)
        return None if token is None else self.backend.token_to_id(token)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        checks.text("prompt", text)
        try:
            # Unlike encode, the batch call releases the GIL and computes no offsets.
            (encoding,) = self.backend.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        except Exception as error:  # The library raises nothing narrower.
            raise Error(f"prompt: the tokenizer failed: {error}") from None
        ids: list[int] = encoding.ids
        bos = self.special_id("bos_token")
        added_twice = ids[:2] == [bos, bos] and encoding.special_tokens_mask[:2] == [1, 0]
        return ids[1:] if added_twice else ids

    def refuse_far_too_long(self, text: str, context: int) -> None:
        """Reads a long text slice by slice, and only as far as needed to see that it cannot fit."""
        count = 0
        for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
            count += len(self.encode(text[end - _SLICE_CHARACTERS : end]))
            if count > 2 * context:  # Far more than cutting the text can have added.
                raise Error(
                    f"prompt: its {len(text)} characters do not fit the context of {context}"
                )

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        shown = [token for token in ids if not (skip_special_tokens and token in self._skipped)]
        return str(self.backend.decode(shown, skip_special_tokens=False))

    def decode_continuation(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """The text that `ids` add to earlier text. `decode` may drop its leading space."""
        anchor, length = self._anchor
        return self.decode([*anchor, *ids], skip_special_tokens=skip_special_tokens)[length:]

    def token_text(self, token: int) -> str:
        return self.decode_continuation([token], skip_special_tokens=False)

    def token_bytes(self, token: int) -> bytes:
        """Exact even if the token holds only part of a character."""
        text, piece = self.token_text(token), self.backend.id_to_token(token) or ""
        if _REPLACEMENT not in text or _REPLACEMENT in piece:
            return text.encode()
        if piece.startswith("<0x"):  # SentencePiece's spelling of one byte.
            return bytes.fromhex(piece[3:-1])
        return piece.translate(_BYTE_OF_STAND_IN).encode("latin-1", errors="replace")

    @cached_property
    def _anchor(self) -> tuple[list[int], int]:
        """A plain token to stand for the earlier text, and the length of its own."""
        for token in range(self.backend.get_vocab_size()):
            piece = self.backend.id_to_token(token) or ""
            if piece.isascii() and piece.isalnum() and self.decode([token]) == piece:
                return [token], len(piece)
        return [], 0


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    entries = config | extra if isinstance(extra, dict) else config
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in entries.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


class Detokenizer:
    """Turns tokens into text as they arrive, holding back a character until all its bytes have."""

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool = True) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self._decode(self._held)
        if not text.endswith(_REPLACEMENT):
            self._held = []
            return text
        # Only the last few tokens can begin a character. Letting go of those before them, wherever
        # that splits none, keeps a long run of broken bytes from being decoded again and again.
        old = self._held[:-_LONGEST_PARTIAL_CHARACTER]
        recent = self._held[-_LONGEST_PARTIAL_CHARACTER:]
        if old and (settled := self._decode(old)) + self._decode(recent) == text:
            self._held = recent
            return settled
        return ""

    def finish(self) -> str:
        held, self._held = self._held, []
        return self._decode(held)

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode_continuation(
            ids, skip_special_tokens=self._skip_special_tokens
        )
