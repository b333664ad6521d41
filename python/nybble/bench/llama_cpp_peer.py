"""Runs llama.cpp beside a benchmark on the CPU, if llama-cpp-python is installed."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nybble import _native
from nybble._native import Error
from nybble.bench.shapes import LayerShape
from nybble.files import read_json

_Report = dict[str, Any]

SAME_FORMAT = "same"


class LlamaCpp:
    """`types` are ggml's, with commas, for the quantized weights. Failures are only noted."""

    def __init__(self, types: str, device: _Report, note: Callable[[str], None]) -> None:
        installed = importlib.util.find_spec("llama_cpp") is not None
        if types != SAME_FORMAT and not (installed and device["kind"] == "cpu"):
            note("--llama-cpp-types needs llama-cpp-python and --device cpu")
        self._types = types.split(",") if installed and device["kind"] == "cpu" else []
        self._threads, self._note = device["processors"], note

    def _for_each_type(self, run: Callable[[str | None], None]) -> None:
        for type in self._types:
            try:
                run(None if type == SAME_FORMAT else type)
            except (Error, ImportError, OSError, RuntimeError) as error:
                self._note(f"llama.cpp cannot run this: {error}")

    def time_moe(self, shape: LayerShape, format: str, cells: list[_Report]) -> None:
        """Adds to each cell's "peers"."""

        def run(type: str | None) -> None:
            from nybble.bench import ggml, llama_cpp_moe

            llama_cpp_moe.time_moe(shape, type or ggml.type_for(format), cells, self._threads)

        self._for_each_type(run)

    def time_model(self, folder: Path, options: _native.ModelOptions, report: _Report) -> None:
        """Adds to the report's "peers"."""

        def run(type: str | None) -> None:
            from nybble.bench import llama_cpp_model

            ops = _native.explain_model(str(folder), options, 1, "")["ops"]
            sizes = (report["context"], report["batch"], report["steps"])
            peer = llama_cpp_model.time_model(
                read_json(folder / "config.json"),
                llama_cpp_model.types_in(ops, type),
                llama_cpp_model.Workload(*sizes, self._threads),
            )
            for phase in ("prefill", "decode"):
                rate = f"{phase}_tokens_per_second"
                peer[f"{phase}_speed_up"] = report[rate] / peer[rate]
            report["peers"].append(peer)

        self._for_each_type(run)
