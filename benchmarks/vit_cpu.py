"""ViT-B/16 on the CPU: nybble in int8, beside eager PyTorch in FP32 and ONNX Runtime in int8.

Needs torch, timm, onnx and onnxruntime. The weights are random.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import timm
import torch
from onnxruntime import quantization
from torch import Tensor, nn

import nybble.torch
from nybble.bench.vit import milliseconds


def onnx_runtime(model: nn.Module, x: Tensor, threads: int) -> Callable[[Tensor], Tensor]:
    """With dynamic quantization, which its documentation recommends for transformers."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        floats, integers = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        torch.onnx.export(model, (x,), floats, input_names=["x"], dynamo=False)
        quantization.quantize_dynamic(floats, integers, ["MatMul", "Gemm"], per_channel=True)
        session = onnxruntime.InferenceSession(integers, options)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def contenders(x: Tensor) -> dict[str, Any]:
    model = timm.create_model("vit_base_patch16_224").eval().requires_grad_(False)
    threads = torch.get_num_threads()
    return {
        "PyTorch, FP32": model,
        "ONNX Runtime, int8": onnx_runtime(model, x, threads),
        "nybble, int8": nybble.torch.compile(model, (x,), activations="int8", threads=threads),
    }


def compare(runs: dict[str, Any], x: Tensor) -> None:
    expected = runs["PyTorch, FP32"](x)
    for name, run in runs.items():
        error = (run(x) - expected).norm() / expected.norm()
        print(f"{name:20} {milliseconds(run, x):7.1f} ms   {error:.4f} from FP32")


if __name__ == "__main__":
    torch.manual_seed(0)
    image = torch.randn(1, 3, 224, 224)
    compare(contenders(image), image)
