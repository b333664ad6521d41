"""Arrays of any library that speaks DLPack, into the engine and back."""

import sys
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from nybble._native import Error, Tensor

Array: TypeAlias = Any

# Types whose bytes are already the codes or scales of one of our formats.
_BYTE_TYPES = {"float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2"}


@dataclass(frozen=True)
class ArrayKind:
    """The library and the device of a caller's array, in which results are handed back."""

    library: Any = np
    device: str = "cpu"

    def stream(self) -> int:
        """The CUDA stream that the caller works on. Only torch has a way to ask."""
        if self.device == "cpu" or self.library.__name__ != "torch":
            return 0
        return int(self.library.cuda.current_stream(self.device).cuda_stream)

    def export(self, tensor: Tensor) -> Array:
        if tensor.device != self.device:
            tensor = tensor.upload(self.device)
        if self.library is not np:
            return self.library.from_dlpack(tensor.to_dlpack())
        if self.device != "cpu":
            return tensor.to_dlpack()
        if tensor.dtype == "bfloat16":
            import ml_dtypes

            return np.from_dlpack(tensor.to_dlpack(bfloat16_bits=True)).view(ml_dtypes.bfloat16)
        return np.from_dlpack(tensor.to_dlpack())


def import_array(name: str, x: Array) -> tuple[Tensor, ArrayKind]:
    """A view of `x`, where its type and layout allow one. float64 is rounded to float32."""
    # If the caller has not imported torch, `x` is no torch tensor.
    torch = sys.modules.get("torch")
    try:
        if torch is not None and isinstance(x, torch.Tensor):
            library, tensor = torch, _from_torch(torch, x)
        elif isinstance(x, np.ndarray | np.generic | float | list | tuple):
            library, tensor = np, _from_numpy(np.asarray(x))
        elif hasattr(x, "__dlpack__"):
            library, tensor = _library_of(x), Tensor.from_dlpack(x)
        else:
            raise Error(f"expected an array, found {type(x).__name__}")
    except Error as error:
        raise Error(f"{name}: {error}") from None
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{name}: this {type(x).__name__} cannot be read through DLPack") from error
    return tensor, ArrayKind(library, tensor.device)


def import_to_host(name: str, x: Array) -> tuple[Tensor, ArrayKind]:
    tensor, kind = import_array(name, x)
    return tensor.to_host(kind.stream()), kind


def _check_type(dtype: str) -> None:
    known = {"float64", "float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8"}
    if dtype not in known | _BYTE_TYPES:
        raise Error(f"expected float32, bfloat16, float16 or a format's codes, found {dtype}")


def _from_numpy(x: Array) -> Tensor:
    dtype = x.dtype.name
    _check_type(dtype)
    if dtype in _BYTE_TYPES:
        return Tensor.from_dlpack(x.view(np.uint8))
    if dtype == "bfloat16":
        bits = np.require(x.view(np.uint16), requirements="A")
        return Tensor.from_dlpack(bits, bfloat16_bits=True)
    # Naming the type also turns the bytes to the machine's order.
    return Tensor.from_dlpack(np.require(x, "float32" if dtype == "float64" else dtype, "A"))


def _from_torch(torch: Any, x: Array) -> Tensor:
    dtype = str(x.dtype).removeprefix("torch.")
    _check_type(dtype)
    x = x.detach().resolve_neg()
    if dtype in _BYTE_TYPES:
        x = x.view(torch.uint8)
    elif dtype == "float64":
        x = x.float()
    # Unlike __dlpack__, to_dlpack makes no other stream wait: we work on the caller's own.
    return Tensor.from_dlpack(torch.utils.dlpack.to_dlpack(x.contiguous() if x.is_cuda else x))


def _library_of(x: Array) -> Any:
    if hasattr(x, "__array_namespace__"):
        return x.__array_namespace__()
    package = sys.modules.get(type(x).__module__.partition(".")[0])
    return package if hasattr(package, "from_dlpack") else np
