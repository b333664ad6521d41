"""A model's small files."""

import json
from pathlib import Path
from typing import Any

from nybble._native import Error


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Error(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise Error(f"{path}: expected UTF-8, found another byte at {error.start}") from None
    if text.startswith("version https://git-lfs"):
        raise Error(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    return text


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise Error(f"{path}: not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Error(f"{path}: expected a JSON object, found {type(value).__name__}")
    return value
