"""What `nybble doctor` finds out: the machine, whether its kernels are right, and their speed."""

import dataclasses
import json
import platform
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from nybble import _native
from nybble._native import Error
from nybble.bench.shapes import LayerShape
from nybble.llm import LLM
from nybble.options import kernel_options, program_options

Report = dict[str, Any]

_FORMATS = ("bf16", "nvfp4", "mxfp4", "mxfp8", "fp8", "fp8-channel", "fp8-block", "int8", "int4")
_CPU_FEATURES = re.compile(r"avx\w*|amx\w*|fma|f16c|sse4_2|asimd(dp)?|sve2?|i8mm|bf16")

# Each layer with its largest relative error. Rounding activations to 8 bits costs far more.
_LAYERS = {
    "linear": (LayerShape(256, 96), 5e-3),
    "moe": (LayerShape(128, 96, 4, 2, "swiglu"), 8e-3),
}
_EIGHT_BIT_LIMIT = 0.1
_MODEL_LIMIT = 2e-2
# Every token takes every expert, so that no near tie can fall differently on two devices.
_MODEL = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 256,
}


def describe_machine() -> Report:
    flags = re.search(r"^(?:flags|Features)\s*:(.*)", _read("/proc/cpuinfo"), re.MULTILINE)
    driver = re.search(r"\d+\.\d+(\.\d+)?", _read("/proc/driver/nvidia/version"))
    return {
        "nybble": _native.version,
        "built_with_cuda": _native.built_with_cuda,
        "python": platform.python_version(),
        "system": platform.platform(),
        "cpu_features": list(filter(_CPU_FEATURES.fullmatch, flags[1].split() if flags else [])),
        "driver": driver[0] if driver else None,
    }


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


@dataclasses.dataclass(frozen=True)
class Examination:
    """Of one device, which has been opened."""

    device: str
    threads: int
    target: str | None
    on_gpu: bool
    bytes_per_second: float

    def check_kernels(self) -> list[Report]:
        """Small layers in every format against a plain computation, at few and at many tokens."""
        cases = [(format, "full") for format in _FORMATS] + [("int8", "int8")]
        if self.on_gpu:
            cases += [("fp8", "fp8"), ("mxfp4", "fp8")]
        results: list[Report] = []
        for format, activations in cases:
            for layer, (shape, limit) in _LAYERS.items():
                name = f"{layer}, {format}, {activations} activations"
                try:
                    cells = self._run(shape, format, activations, [1, 100 if self.on_gpu else 9])
                except Error as error:
                    return [*results, {"name": name, "passed": False, "fault": str(error)}]
                worst = np.max([cell["relative_error"] for cell in cells])
                results.append(
                    _result(name, worst, limit if activations == "full" else _EIGHT_BIT_LIMIT)
                    | {"kernels": sorted({cell["kernel"] for cell in cells})}
                )
        return [*results, self._check_model()] if self.on_gpu else results

    def time_kernels(self) -> list[Report]:
        """One NVFP4 linear layer: a token, then a batch, which on a GPU also takes W4A4."""
        runs = {"full": [1, 2048], "checkpoint": [2048]} if self.on_gpu else {"auto": [1, 8]}
        return [
            cell
            for activations, counts in runs.items()
            for cell in self._run(LayerShape(4096, 4096), "nvfp4", activations, counts)
        ]

    def _run(
        self, shape: LayerShape, format: str, activations: str, counts: list[int]
    ) -> list[Report]:
        kernels = kernel_options(None, None, False, target=self.target)
        bench = _native.LayerBench(
            **dataclasses.asdict(shape),
            gated=shape.gated,
            format=format,
            device=self.device,
            options=program_options(activations, self.threads, kernels),
        )
        return [bench.run(count, False, self.bytes_per_second) for count in counts]

    def _check_model(self) -> Report:
        name = "a small model against the CPU"
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(_MODEL))

            def logits(device: str, target: str | None) -> Any:
                llm = LLM(
                    folder,
                    device,
                    "nvfp4",
                    "full",
                    random_weights=True,
                    target=target,
                    kv_cache_tokens=512,
                )
                return np.concatenate([llm.logits(list(range(count))) for count in (2, 150)])

            try:
                found, expected = logits(self.device, self.target), logits("cpu", None)
            except Error as error:
                return {"name": name, "passed": False, "fault": str(error)}
        return _result(
            name, np.linalg.norm(found - expected) / np.linalg.norm(expected), _MODEL_LIMIT
        )


def _result(name: str, error: Any, limit: float) -> Report:
    return {"name": name, "passed": bool(error <= limit), "error": float(error), "limit": limit}
