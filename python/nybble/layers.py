"""Single layers. Each runs on the device that holds its input, and packs its weights there once."""

from typing import Any, TypeAlias

from nybble import _native, checks
from nybble.arrays import Array, import_array, import_to_host
from nybble.options import Patterns, kernel_options, program_options
from nybble.quantized import QuantizedTensor

# The format that activations are rounded to, alone or with their calibrated largest magnitude.
Rounding: TypeAlias = str | tuple[str, float] | None


def _parameter(name: str, values: QuantizedTensor | Array | None) -> _native.Parameter:
    if values is None:
        return _native.Parameter()
    if isinstance(values, QuantizedTensor):
        return _native.Parameter(values._native)
    return _native.Parameter(import_to_host(name, values)[0])


def _rounding(name: str, rounding: Rounding) -> _native.Rounding:
    if rounding is None:
        return _native.Rounding()
    format, amax = rounding if isinstance(rounding, tuple) and len(rounding) == 2 else (rounding, 0)
    return _native.Rounding(checks.text(name, format), checks.real(name, amax))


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
        round_input: Rounding = None,
        threads: int | None = None,
        kernel: str | None = None,
        exclude_kernel: Patterns = None,
        log_kernels: bool = False,
        target: str | None = None,
    ) -> None:
        self._native = _native.Linear(
            _parameter("weight", weight),
            _parameter("bias", bias),
            _rounding("round_input", round_input),
            program_options(
                activations,
                threads,
                kernel_options(kernel, exclude_kernel, log_kernels, target=target),
            ),
        )

    def __call__(self, x: Array) -> Array:
        """[..., K] -> [..., N], in the type of `x`."""
        tensor, kind = import_array("x", x)
        return kind.export(self._native.run(tensor, kind.stream()))


class MoE(_Layer):
    """A mixture of experts: `up` and `gate` are [E, I, H], `down` is [E, H, I], biases [E, rows].

    `activation` is swiglu, geglu, geglu_tanh or clamped_swiglu for experts with a gate, and relu2,
    silu, gelu, gelu_tanh or none with or without one. `routing` is softmax_of_chosen,
    softmax_of_all, sigmoid or sigmoid_renormalized.
    """

    _native: _native.MoE

    def __init__(
        self,
        up: QuantizedTensor | Array,
        down: QuantizedTensor | Array,
        gate: QuantizedTensor | Array | None = None,
        activation: str = "swiglu",
        *,
        top_k: int,
        up_bias: Array | None = None,
        down_bias: Array | None = None,
        gate_bias: Array | None = None,
        routing: str = "softmax_of_chosen",
        choice_bias: Array | None = None,
        groups: int = 1,
        top_groups: int = 1,
        scores_per_group: int = 2,
        scale: float = 1.0,
        weigh_inputs: bool = False,
        shared_up: QuantizedTensor | Array | None = None,
        shared_down: QuantizedTensor | Array | None = None,
        shared_gate: QuantizedTensor | Array | None = None,
        round_input: Rounding = None,
        round_inner: Rounding = None,
        activations: str = "auto",
        threads: int | None = None,
        kernel: str | None = None,
        exclude_kernel: Patterns = None,
        log_kernels: bool = False,
        moe_overlap: str = "auto",
        target: str | None = None,
    ) -> None:
        layer = _native.MoeParameters()
        layer.up = _parameter("up", up)
        layer.down = _parameter("down", down)
        layer.gate = _parameter("gate", gate)
        layer.up_bias = _parameter("up_bias", up_bias)
        layer.down_bias = _parameter("down_bias", down_bias)
        layer.gate_bias = _parameter("gate_bias", gate_bias)
        layer.choice_bias = _parameter("choice_bias", choice_bias)
        layer.shared_up = _parameter("shared_up", shared_up)
        layer.shared_down = _parameter("shared_down", shared_down)
        layer.shared_gate = _parameter("shared_gate", shared_gate)
        layer.top_k = checks.integer("top_k", top_k, least=1)
        layer.groups = checks.integer("groups", groups, least=1)
        layer.top_groups = checks.integer("top_groups", top_groups, least=1)
        layer.scores_per_group = checks.integer("scores_per_group", scores_per_group, least=1)
        layer.scale = checks.real("scale", scale)
        layer.weigh_inputs = bool(weigh_inputs)
        layer.round_input = _rounding("round_input", round_input)
        layer.round_inner = _rounding("round_inner", round_inner)
        self._native = _native.MoE(
            layer,
            checks.text("activation", activation),
            checks.text("routing", routing),
            program_options(
                activations,
                threads,
                kernel_options(kernel, exclude_kernel, log_kernels, moe_overlap, target),
            ),
        )

    def __call__(self, x: Array, router_logits: Array) -> Array:
        """[..., H] and [..., E] -> [..., H], in the type of `x`."""
        tensor, kind = import_array("x", x)
        logits, _ = import_array("router_logits", router_logits)
        return kind.export(self._native.run(tensor, logits, kind.stream()))
