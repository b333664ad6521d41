"""ModelOpt's roundings of constants. A rounded matrix keeps its codes."""

import functools
from dataclasses import dataclass, replace

import torch

from nybble.quantized import QuantizedTensor, quantize

BLOCKS = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32}
FP8_LARGEST = 448
# ModelOpt takes a calibrated maximum up to this as none.
LEAST_AMAX = 2**-24


@dataclass(frozen=True)
class Grid:
    """Values with one scale for a tensor or for each channel: E4M3, or whole numbers."""

    lowest: int
    largest: int
    is_fp8: bool = False

    def ratio(self, amax: torch.Tensor) -> torch.Tensor:
        """Codes for each unit of value. Without a maximum, FP8 takes 1 and integers give zeros."""
        amax = amax.float()
        return torch.where(amax > LEAST_AMAX, self.largest / amax, self.largest * self.is_fp8)


@dataclass(frozen=True, eq=False)
class RoundedWeight:
    """A constant after a quantize op, or the transpose of one."""

    source: torch.Tensor
    # The name of a block format, whose blocks run along the last axis of `source`, or a grid.
    format: str | Grid
    amax: torch.Tensor | None
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape[:: -1 if self.transposed else 1])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.source.dtype

    def transpose(self) -> "RoundedWeight":
        return replace(self, transposed=not self.transposed)

    def as_matrix(self) -> QuantizedTensor | None:
        """[first axis, all the others], if its scales suit a product along the second."""
        if self.transposed or self.ndim < 2:
            return None
        if isinstance(self.format, str):
            if self.ndim > 2 and self.shape[-1] % BLOCKS[self.format] != 0:
                return None
            return self._in_blocks(self.source.flatten(1))
        codes, scales = self._on_grid()
        by_row = scales.shape == (len(codes), *[1] * (self.ndim - 1))
        if not (by_row or scales.numel() == 1) or self.format.largest not in (127, FP8_LARGEST):
            return None
        codes = codes.flatten(1)
        if self.format.is_fp8 and not by_row:
            return QuantizedTensor("fp8", codes.shape, codes, scales.reshape(()))
        name = "fp8-channel" if self.format.is_fp8 else "int8"
        codes = codes if self.format.is_fp8 else codes.to(torch.int8)
        return QuantizedTensor(name, codes.shape, codes, scales.flatten().expand(len(codes)))

    def dequantize(self) -> torch.Tensor:
        return self._values.mT if self.transposed else self._values

    @functools.cached_property
    def _values(self) -> torch.Tensor:
        if isinstance(self.format, str):
            rows = self.source.reshape(-1, self.source.shape[-1])
            values = self._in_blocks(rows).dequantize().reshape(self.source.shape)
        else:
            codes, scales = self._on_grid()
            values = codes.float() * scales
        return values.to(self.source)

    def _on_grid(self) -> tuple[torch.Tensor, torch.Tensor]:
        assert isinstance(self.format, Grid)
        ratio = self.format.ratio(self.amax)
        scaled = (self.source.float() * ratio).clamp_(self.format.lowest, self.format.largest)
        codes = scaled.to(torch.float8_e4m3fn) if self.format.is_fp8 else scaled.round_()
        return codes, torch.where(ratio > 0, 1 / ratio, 1)

    def _in_blocks(self, rows: torch.Tensor) -> QuantizedTensor:
        assert isinstance(self.format, str)
        if self.format != "nvfp4" or self.amax is None:
            return quantize(rows.cpu(), self.format)
        # The encoder takes its global scale from the largest value that it sees, so it is shown
        # the calibrated one in a last row. Values past that saturate, which clipping equals.
        amax = float(self.amax.max())
        if self.amax.dtype != rows.dtype:
            rows = rows.float()
        shown = torch.cat([rows.clamp(-amax, amax), rows.new_full((1, rows.shape[1]), amax)])
        q = quantize(shown.cpu(), self.format)
        return QuantizedTensor(q.format, rows.shape, q.codes[:-1], q.scales[:-1], q.global_scale)
