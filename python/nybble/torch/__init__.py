"""Compiles PyTorch modules and exported programs, ModelOpt's quantized ones included.

`import nybble.torch as torchtrt` stands in for Torch-TensorRT.
"""

import torch

from nybble.program import load
from nybble.torch import dynamo
from nybble.torch.api import compile, save
from nybble.torch.attention import packed_attention
from nybble.torch.backend import backend as _backend
from nybble.torch.export import Input
from nybble.torch.module import CompiledModule
from nybble.torch.qwen import Qwen3VLTower

__all__ = [
    "CompiledModule",
    "Input",
    "Qwen3VLTower",
    "compile",
    "dynamo",
    "load",
    "packed_attention",
    "save",
]

# An installed package is listed through its entry point, which Dynamo registers by itself.
if "nybble" not in torch.compiler.list_backends():
    torch._dynamo.register_backend(_backend, name="nybble")
