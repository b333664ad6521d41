"""Text for calibration and evaluation, as sequences of token ids."""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TextIO

from nybble._native import Error
from nybble.chat import ChatTemplate
from nybble.tokenizer import Tokenizer

_CHARACTERS_AT_ONCE = 1 << 18
_LONGEST_LINE = 1 << 24


def read_sequences(path: Path, folder: Path, *, tokens: int, context: int) -> list[list[int]]:
    """The file's first `tokens` tokens, in sequences of up to `context`. The rest is not read."""
    tokenizer = Tokenizer(folder)
    bos = tokenizer.special_id("bos_token")
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    sequences: list[list[int]] = []
    try:
        with path.open(encoding="utf-8-sig") as file:
            for ids in (_records if is_json else _passages)(path, file, tokenizer):
                # If a document starts with BOS, so does each piece of it.
                start = ids[:1] if ids[:1] == [bos] else []
                step = context - len(start)
                for first in range(len(start), len(ids), step):
                    piece = (start + ids[first : first + step])[:tokens]
                    if len(piece) > 1:
                        sequences.append(piece)
                        tokens -= len(piece)
                    if tokens < 2:
                        return sequences
    except OSError as error:
        raise Error(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Error(f"{path}: expected UTF-8 text; save it in that encoding") from None
    if not sequences:
        raise Error(f"{path}: expected text, found an empty file or less than two tokens")
    return sequences


def _passages(path: Path, file: TextIO, tokenizer: Tokenizer) -> Iterator[list[int]]:
    while passage := file.read(_CHARACTERS_AT_ONCE):
        if "\0" in passage:
            raise Error(f"{path}: expected UTF-8 text, found a zero byte")
        if passage := passage.strip():
            yield tokenizer.encode(passage)


def _records(path: Path, file: TextIO, tokenizer: Tokenizer) -> Iterator[list[int]]:
    template = cache(lambda: ChatTemplate(tokenizer))
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
        if not line.strip():
            continue
        try:
            match json.loads(line):
                case {"messages": list(messages), **rest}:
                    tools = rest.get("tools")
                    prompt = template().prompt(messages, tools=tools, add_generation_prompt=False)
                    yield prompt["prompt_token_ids"]
                case {"text": str(text)}:
                    yield tokenizer.encode(text)
                case _:
                    raise Error(f'expected "text" or "messages", found {line.strip():.60}')
        except (ValueError, RecursionError):
            raise Error(f"{path}, line {number}: expected one JSON object on each line") from None
        except Error as error:
            raise Error(f"{path}, line {number}: {error}") from None
