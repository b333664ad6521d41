"""Arrays in a 4-bit or 8-bit format."""

from collections.abc import Sequence

from nybble import _native, checks
from nybble.arrays import Array, ArrayKind, import_to_host


class QuantizedTensor:
    """An array in a 4-bit or 8-bit format, with its parts stored as ModelOpt stores them.

    FP4, FP8 and E8M0 data are uint8; float8 arrays are accepted too. The parts are held in host
    memory and handed out as the kind of array that `codes` was, on its device.
    """

    def __init__(
        self,
        format: str,
        shape: Sequence[int],
        codes: Array,
        scales: Array,
        global_scale: Array | float | None = None,
    ) -> None:
        host_codes, self._kind = import_to_host("codes", codes)
        if isinstance(global_scale, int):
            global_scale = float(global_scale)
        self._native = _native.QuantizedTensor(
            checks.text("format", format),
            checks.integers("shape", shape, most=2**56),
            host_codes,
            import_to_host("scales", scales)[0],
            None if global_scale is None else import_to_host("global_scale", global_scale)[0],
        )

    @classmethod
    def _wrap(cls, native: _native.QuantizedTensor, kind: ArrayKind) -> "QuantizedTensor":
        self = cls.__new__(cls)
        self._native, self._kind = native, kind
        return self

    @property
    def format(self) -> str:
        return self._native.format

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values, not of the packed codes."""
        return tuple(self._native.shape)

    @property
    def codes(self) -> Array:
        return self._kind.export(self._native.codes)

    @property
    def scales(self) -> Array:
        return self._kind.export(self._native.scales)

    @property
    def global_scale(self) -> Array | None:
        """NVFP4's float32 multiplier; None in other formats."""
        scale = self._native.global_scale
        return None if scale is None else self._kind.export(scale)

    def dequantize(self) -> Array:
        """The values, in float32."""
        return self._kind.export(self._native.dequantize())

    def __reduce__(self) -> tuple[type["QuantizedTensor"], tuple[Array, ...]]:
        return type(self), (self.format, self.shape, self.codes, self.scales, self.global_scale)

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.format!r}, shape={self.shape})"


def quantize(x: Array, format: str) -> QuantizedTensor:
    """Quantizes a float array of any rank and strides. Blocks run along the last axis."""
    values, kind = import_to_host("x", x)
    return QuantizedTensor._wrap(_native.quantize(values, checks.text("format", format)), kind)
