"""Times llama.cpp on a model with the same shapes, at the best of its settings."""

import contextlib
import dataclasses
import itertools
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from nybble._native import Error
from nybble.bench import ggml
from nybble.bench.gguf_model import RandomModel

_STEP_TOKENS = 512  # llama.cpp's default.
_WARM_UP_TOKENS = 512  # As in our own benchmark.


@dataclasses.dataclass(frozen=True)
class Workload:
    context: int
    batch: int
    steps: int
    threads: int


def types_in(ops: list[dict[str, Any]], replacement: str | None) -> dict[str, str]:
    """ggml's types for the formats in our plan; a replacement stands for the quantized ones."""
    linears = [op for op in ops if op["op"] == "linear"]
    parts = {
        "embedding": [op for op in ops if op["op"] == "embedding"],
        "attention": [op for op in linears if "self_attn" in op["name"]],
        "mlp": [op for op in ops if op["op"] == "moe" or "down_proj" in op["name"]],
        "head": linears,
    }
    types = {}
    for part, found in parts.items():
        type = ggml.type_for(found[-1]["problem"].split()[0]) if found else "bf16"
        types[part] = type if replacement is None or type in ("bf16", "f16", "f32") else replacement
    return types


def time_model(config: dict[str, Any], types: dict[str, str], work: Workload) -> dict[str, Any]:
    """Prefill and decode each take the settings that suit them best."""
    build = ggml.start()
    source = RandomModel(config, types)
    rates = []
    with tempfile.TemporaryDirectory() as folder:
        source.write(path := Path(folder) / "random.gguf")
        for repack in ggml.repack_choices(set(types.values())):
            with _load(path, repack) as model:
                for flash_attention in (True, False):
                    with _Session(model, config["vocab_size"], work, flash_attention) as session:
                        rates.append(session.measure())
    prefill, decode = map(max, zip(*rates, strict=True))
    return {
        "name": f"llama.cpp-{types['mlp']}",
        "build": build,
        "weight_bytes": source.bytes,
        "prefill_tokens_per_second": prefill,
        "decode_tokens_per_second": decode,
    }


@contextlib.contextmanager
def _load(path: Path, repack: bool) -> Iterator[ggml.Pointer]:
    settings = llama_cpp.llama_model_default_params()
    settings.n_gpu_layers = 0
    settings.use_extra_bufts = repack
    settings.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # So that no timing meets a page fault.
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), settings)
    if not model:
        raise Error("it refused the model")
    try:
        yield model
    finally:
        llama_cpp.llama_model_free(model)


class _Session:
    """As llama-bench does, this feeds random tokens and samples none."""

    def __init__(
        self, model: ggml.Pointer, vocabulary: int, work: Workload, flash_attention: bool
    ) -> None:
        self._vocabulary, self._work = vocabulary, work
        self._random = np.random.default_rng(0)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = work.batch * (work.context + work.steps)
        settings.n_batch = settings.n_ubatch = max(_STEP_TOKENS, work.batch)
        settings.n_seq_max = work.batch
        settings.n_threads = settings.n_threads_batch = work.threads
        settings.flash_attn_type = int(flash_attention)
        settings.swa_full = settings.op_offload = False
        self._context = llama_cpp.llama_init_from_model(model, settings)
        if not self._context:
            raise Error(f"it refused {work.batch} sequences of {work.context} tokens")
        self._batch = llama_cpp.llama_batch_init(settings.n_batch, 0, 1)

    def __enter__(self) -> "_Session":
        return self

    def __exit__(self, *error: object) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)

    def measure(self) -> tuple[float, float]:
        """Tokens a second, in prefill and in decode."""
        work = self._work
        warm_up = min(work.context, _WARM_UP_TOKENS)
        self._prefill(warm_up)
        self._decode(warm_up, 1)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
        prefill = work.batch * work.context / self._prefill(work.context)
        decode = work.batch * work.steps / self._decode(work.context, work.steps)
        logits = llama_cpp.llama_get_logits_ith(self._context, -1)
        if not np.isfinite(np.ctypeslib.as_array(logits, (self._vocabulary,))).all():
            raise Error("its logits are not finite")
        return prefill, decode

    def _prefill(self, tokens: int) -> float:
        rows = list(itertools.product(range(self._work.batch), range(tokens)))
        return sum(
            self._step(rows[first : first + _STEP_TOKENS], tokens - 1)
            for first in range(0, len(rows), _STEP_TOKENS)
        )

    def _decode(self, context: int, steps: int) -> float:
        return sum(
            self._step([(sequence, position) for sequence in range(self._work.batch)], position)
            for position in range(context, context + steps)
        )

    def _step(self, rows: list[tuple[int, int]], scored_position: int) -> float:
        """A row is a sequence and a position. Returns the seconds spent in llama.cpp."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for i, (sequence, position) in enumerate(rows):
            batch.token[i] = self._random.integers(self._vocabulary)
            batch.pos[i], batch.logits[i] = position, position == scored_position
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
        start = time.perf_counter()
        if status := llama_cpp.llama_decode(self._context, batch):
            raise Error(f"llama_decode returned {status}")
        llama_cpp.llama_synchronize(self._context)
        return time.perf_counter() - start
