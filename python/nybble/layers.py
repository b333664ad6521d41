"""Single layers. Each runs on the device that holds its input, and packs its weights there once."""

from typing import Any

from nybble import _native, checks
from nybble.arrays import Array, import_array, import_to_host
from nybble.quantized import QuantizedTensor


def _parameter(name: str, values: QuantizedTensor | Array | None) -> _native.Parameter:
    if values is None:
        return _native.Parameter()
    if isinstance(values, QuantizedTensor):
        return _native.Parameter(values._native)
    return _native.Parameter(import_to_host(name, values)[0])


class _Layer:
    _native: _native.Linear | _native.MoE

    def explain(self, tokens: int = 1, target: str = "auto") -> dict[str, Any]:
        """The kernels chosen and rejected for `tokens` rows, on a device or a card ("h100")."""
        return self._native.explain(checks.integer("tokens", tokens), checks.text("target", target))


class Linear(_Layer):
    """`x @ weight.T + bias`, for a weight [N, K] that is quantized or a float array."""

    _native: _native.Linear

    def __init__(
        self,
        weight: QuantizedTensor | Array,
        bias: Array | None = None,
        activations: str = "auto",
        *,
        threads: int = 0,
    ) -> None:
        self._native = _native.Linear(
            _parameter("weight", weight),
            _parameter("bias", bias),
            checks.text("activations", activations),
            checks.integer("threads", threads),
        )

    def __call__(self, x: Array) -> Array:
        """[..., K] -> [..., N], in the type of `x`."""
        tensor, kind = import_array("x", x)
        return kind.export(self._native.run(tensor, kind.stream()))


class MoE(_Layer):
    """A mixture of experts: `up` and `gate` are [E, I, H], `down` is [E, H, I], biases [E, rows].

    `activation` is swiglu, geglu, geglu_tanh or clamped_swiglu for experts with a gate, and relu2,
    silu, gelu, gelu_tanh or none with or without one. `routing` is softmax_of_chosen or
    softmax_of_all.
    """

    _native: _native.MoE

    def __init__(
        self,
        up: QuantizedTensor | Array,
        down: QuantizedTensor | Array,
        gate: QuantizedTensor | Array | None = None,
        activation: str = "swiglu",
        top_k: int = 1,
        *,
        up_bias: Array | None = None,
        down_bias: Array | None = None,
        gate_bias: Array | None = None,
        routing: str = "softmax_of_chosen",
        activations: str = "auto",
        threads: int = 0,
    ) -> None:
        self._native = _native.MoE(
            up=_parameter("up", up),
            down=_parameter("down", down),
            gate=_parameter("gate", gate),
            up_bias=_parameter("up_bias", up_bias),
            down_bias=_parameter("down_bias", down_bias),
            gate_bias=_parameter("gate_bias", gate_bias),
            activation=checks.text("activation", activation),
            routing=checks.text("routing", routing),
            top_k=checks.integer("top_k", top_k, least=1),
            activations=checks.text("activations", activations),
            threads=checks.integer("threads", threads),
        )

    def __call__(self, x: Array, router_logits: Array) -> Array:
        """[..., H] and [..., E] -> [..., H], in the type of `x`."""
        tensor, kind = import_array("x", x)
        logits, _ = import_array("router_logits", router_logits)
        return kind.export(self._native.run(tensor, logits, kind.stream()))
