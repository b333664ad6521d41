"""From a module and example inputs to an exported program."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils._pytree import tree_map

from nybble import checks
from nybble._native import Error


class Input:
    """An input by its shape, as in Torch-TensorRT. Axes whose bounds differ are dynamic."""

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        *,
        min_shape: Sequence[int] | None = None,
        opt_shape: Sequence[int] | None = None,
        max_shape: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        name: str = "",
        format: Any = None,
        tensor_domain: Any = None,
    ) -> None:
        shapes = [min_shape, opt_shape, max_shape]
        if any((bound is None) == (shape is None) for bound in shapes):
            raise Error("Input: expected either shape, or min_shape, opt_shape and max_shape")
        least, usual, most = (
            checks.integers("Input", shape if bound is None else bound) for bound in shapes
        )
        self.axes = list(zip(least, usual, most, strict=False))
        if not len(least) == len(usual) == len(most) or any(sorted(a) != [*a] for a in self.axes):
            raise Error(f"Input: expected rising shapes of one rank, found {shapes}")
        self.dtype = dtype

    def example(self, device: torch.device, dynamic: ShapesCollection) -> torch.Tensor:
        """Zeros, whose dynamic axes are entered in `dynamic`. Export fixes any size below 2."""
        shape = [usual if least == most else max(usual, 2) for least, usual, most in self.axes]
        x = torch.zeros(shape, dtype=self.dtype, device=device)
        dynamic[x] = {
            axis: Dim.DYNAMIC(min=least, max=most)
            for axis, (least, _, most) in enumerate(self.axes)
            if least != most
        }
        return x


def export(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    device = next((p.device for p in module.parameters()), torch.device("cpu"))
    described = ShapesCollection()
    args, kwargs = tree_map(
        lambda x: x.example(device, described) if isinstance(x, Input) else x,
        (tuple(args), dict(kwargs)),
    )
    if len(described) > 0 and dynamic_shapes is None:
        dynamic_shapes = described
    with torch.no_grad(), _quantizers_as_ops(module):
        return torch.export.export(
            module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
        )


@contextlib.contextmanager
def _quantizers_as_ops(module: torch.nn.Module) -> Iterator[None]:
    """Makes ModelOpt emit its quantize ops. If it was never imported, the module has none."""
    quantization = sys.modules.get("modelopt.torch.quantization")
    if quantization is None:
        yield
        return
    # In eval mode, a Conv3d in NVFP4 calls a private kernel that export cannot trace.
    convolutions = [
        m for m in module.modules() if isinstance(m, torch.nn.Conv3d) and not m.training
    ]
    try:
        for convolution in convolutions:
            convolution.training = True
        with quantization.utils.export_torch_mode():
            yield
    finally:
        for convolution in convolutions:
            convolution.training = False
