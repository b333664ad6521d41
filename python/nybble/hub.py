"""Finds a model's folder, downloading from the Hugging Face Hub only the files that are needed."""

import contextlib
import difflib
import json
import logging
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from nybble import checks
from nybble._native import Error
from nybble.files import read_json

_log = logging.getLogger("nybble")

_REPOSITORY_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_CONFIG = "config.json"
_OTHER_CONFIGS = ("generation_config.json", "hf_quant_config.json")
_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
# What other programs may need beside the weights: slow tokenizers, processors, code, the licence.
_COMPANION = re.compile(r"[\w-]+(\.(jinja|json|md|model|py|tiktoken|txt))?", re.ASCII)
_INDEX = "model.safetensors.index.json"
_LISTING_TIMEOUT_SECONDS = 15


def find_model(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    configs_only: bool = False,
    companions: bool = False,
) -> Path:
    """The folder of `model`, which is a folder or a Hub name. A cached model needs no network.

    `companions` also fetches the small files that nybble does not read, but a copy must keep.
    """
    name = checks.text("model", os.fspath(model) if isinstance(model, os.PathLike) else model)
    if not name:
        raise Error("model: expected a folder or a Hub name, found an empty string")
    # os.path's functions answer False where pathlib's raise, as for a name that is too long.
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return Path(path)
    if os.path.exists(path):  # noqa: PTH110
        _refuse_other_weights(name, [name])
        raise Error(f"{name} is a file: expected the folder that holds config.json and the weights")
    if not isinstance(model, str) or not _REPOSITORY_NAME.fullmatch(name):
        raise Error(f"{name}: no such folder{_suggestion(path)}")
    if revision is not None:
        checks.text("revision", revision)
    return _Repository(name, revision, configs_only=configs_only, companions=companions).fetch()


def _suggestion(path: str) -> str:
    missing = Path(path)
    try:
        folders = [entry.name for entry in missing.parent.iterdir() if entry.is_dir()]
    except OSError:
        return ""
    close = difflib.get_close_matches(missing.name, folders, n=1, cutoff=0.75)
    return f" (did you mean {missing.with_name(close[0])}?)" if close else ""


def _refuse_other_weights(name: str, files: Collection[str]) -> None:
    suffixes = {PurePosixPath(file).suffix for file in files}
    if ".gguf" in suffixes:
        raise Error(f"{name} holds GGUF weights: nybble reads safetensors checkpoints")
    if pickled := sorted(suffixes & {".bin", ".pt", ".pth"}):
        raise Error(
            f"{name} holds pickled {pickled[0]} weights, which nybble never loads because they can"
            " run code: it reads safetensors checkpoints"
        )


class _Repository:
    """A model on the Hub, and its snapshot in the Hub's cache.

    The cache alone cannot tell a file that the repository lacks from one that was never fetched, so
    each snapshot's listing is kept among the Hub's cached assets.
    """

    def __init__(
        self, name: str, revision: str | None, *, configs_only: bool, companions: bool
    ) -> None:
        import huggingface_hub

        self._hub = huggingface_hub
        self._name = name
        self._revision = revision
        self._configs_only = configs_only
        self._companions = companions

    def fetch(self) -> Path:
        cached = None
        try:
            config = self._hub.try_to_load_from_cache(self._name, _CONFIG, revision=self._revision)
            cached = Path(config).parent if isinstance(config, str) else None
            if cached and self._is_complete(cached, self._read_listing(cached)):
                return cached
            return self._download()
        except Error:
            raise
        except Exception as error:  # The types vary with the Hub client's HTTP library.
            # Another program may have cached the model, leaving no listing.
            if cached and self._is_complete(cached, [file.name for file in cached.iterdir()]):
                return cached
            raise Error(self._describe(error)) from None

    def _download(self) -> Path:
        info = self._hub.HfApi().model_info(
            self._name, revision=self._revision, timeout=_LISTING_TIMEOUT_SECONDS
        )
        listing = [sibling.rfilename for sibling in info.siblings or []]
        if _CONFIG not in listing or not (self._configs_only or _weight_files(listing)):
            if not _weight_files(listing):
                _refuse_other_weights(self._name, listing)
            lacking = "safetensors weights" if _CONFIG in listing else _CONFIG
            raise Error(f"{self._name} on the Hub has no {lacking}")

        snapshot = self._download_file(_CONFIG, self._revision).parent
        # The second round fetches the shards, which only the index names.
        for _ in range(2):
            missing = self._missing(snapshot, listing)
            if absent := set(missing).difference(listing):
                raise Error(f"{self._name}: {_INDEX} names {min(absent)}, which the Hub lacks")
            if shards := sum(file.endswith(".safetensors") for file in missing):
                _log.info("downloading the weights of %s (files: %d)", self._name, shards)
            for file in missing:
                self._download_file(file, snapshot.name)
        self._write_listing(snapshot, listing)
        return snapshot

    def _download_file(self, file: str, revision: str | None) -> Path:
        from huggingface_hub.utils.tqdm import tqdm

        class VanishingBar(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"leave": False})  # type: ignore[no-untyped-call]

        return Path(
            self._hub.hf_hub_download(self._name, file, revision=revision, tqdm_class=VanishingBar)
        )

    def _missing(self, snapshot: Path, listing: Collection[str]) -> list[str]:
        wanted = _OTHER_CONFIGS if self._configs_only else _OTHER_CONFIGS + _TEXT_FILES
        needed = [
            file
            for file in listing
            if file in wanted or (self._companions and _COMPANION.fullmatch(file))
        ]
        if not self._configs_only:
            weights = _weight_files(listing)
            has_index = weights == [_INDEX] and (snapshot / _INDEX).exists()
            needed += _shards(snapshot / _INDEX) if has_index else weights
        return [file for file in needed if not (snapshot / file).exists()]

    def _is_complete(self, snapshot: Path, listing: Collection[str]) -> bool:
        usable = listing if self._configs_only else _weight_files(listing)
        return bool(usable) and not self._missing(snapshot, listing)

    def _listing_path(self, snapshot: Path) -> Path:
        return self._hub.cached_assets_path("nybble", self._name, snapshot.name) / "files.json"

    def _read_listing(self, snapshot: Path) -> list[str]:
        try:
            return list(read_json(self._listing_path(snapshot)).get("files", []))
        except (Error, OSError):
            return []

    def _write_listing(self, snapshot: Path, listing: list[str]) -> None:
        # In a read-only cache the only cost is asking the Hub again.
        with contextlib.suppress(OSError):
            self._listing_path(snapshot).write_text(json.dumps({"files": listing}))

    def _describe(self, error: BaseException) -> str:
        from huggingface_hub import constants, errors

        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        name = self._name
        no_folder = f"{name}: no such folder{_suggestion(name)}, and"
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{name} is a gated repository: accept its terms on the Hub, then log in with"
                " `hf auth login` or set HF_TOKEN"
            )
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return f"{no_folder} no such repository on the Hub (a private one needs HF_TOKEN)"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{name} has no revision '{self._revision}' on the Hub"
        if isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
            advice = (
                " (a gated or private repository needs HF_TOKEN)" if status in (401, 403) else ""
            )
            return f"{no_folder} the Hub answered HTTP {status}{advice}"
        if isinstance(error, errors.OfflineModeIsEnabled):
            return f"{no_folder} it is not cached, while HF_HUB_OFFLINE keeps the Hub out of reach"
        if isinstance(error, OSError) and not isinstance(error, ConnectionError | TimeoutError):
            return f"{name} could not be downloaded: {_first_line(error)}"
        return f"{no_folder} the Hub at {constants.ENDPOINT} is unreachable: {_first_line(error)}"


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _weight_files(listing: Collection[str]) -> list[str]:
    """What the loader opens first. Repositories often hold further copies of the weights."""
    for file in ("model.safetensors", _INDEX):
        if file in listing:
            return [file]
    return [file for file in listing if file.endswith(".safetensors") and "/" not in file]


def _shards(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise Error(f"{index}: expected a weight_map from tensors to files")
    for shard in shards.values():
        if not isinstance(shard, str) or "/" in shard or not shard.endswith(".safetensors"):
            raise Error(f"{index}: expected .safetensors files beside it, found {shard!r:.80}")
    return sorted(set(shards.values()))
