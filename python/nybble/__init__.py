"""4-bit and 8-bit transformers, straight from their checkpoints, on a GPU or CPU."""

import importlib
from typing import TYPE_CHECKING

from nybble._native import Error, has_gpu
from nybble._native import version as __version__

if TYPE_CHECKING:
    from nybble.generation import CompletionOutput, RequestOutput
    from nybble.layers import Linear, MoE
    from nybble.llm import LLM
    from nybble.program import Program, load
    from nybble.quantized import QuantizedTensor, quantize
    from nybble.sampling import SamplingParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "Error",
    "Linear",
    "MoE",
    "Program",
    "QuantizedTensor",
    "RequestOutput",
    "SamplingParams",
    "__version__",
    "has_gpu",
    "load",
    "quantize",
]

# Imported on first use, so that the command starts without NumPy or the tokenizer.
_MODULES = {
    "CompletionOutput": "generation",
    "LLM": "llm",
    "Linear": "layers",
    "MoE": "layers",
    "Program": "program",
    "QuantizedTensor": "quantized",
    "RequestOutput": "generation",
    "SamplingParams": "sampling",
    "load": "program",
    "quantize": "quantized",
}


def __getattr__(name: str) -> object:
    if name == "torch":
        return importlib.import_module("nybble.torch")
    if name not in _MODULES:
        raise AttributeError(f"module 'nybble' has no attribute {name!r}")
    return getattr(importlib.import_module(f"nybble.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
