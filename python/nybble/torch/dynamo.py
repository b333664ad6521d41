"""Torch-TensorRT's name for compiling an exported program."""

from typing import Any

from torch.export import ExportedProgram

from nybble.torch import api
from nybble.torch.module import CompiledModule


def compile(exported_program: ExportedProgram, inputs: Any = None, **kwargs: Any) -> CompiledModule:
    return api.compile(exported_program, inputs, **kwargs)
