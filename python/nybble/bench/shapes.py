"""The shapes of layers: by name, spelled out, or from a model's config."""

import dataclasses
import re
from typing import Any

from nybble import checks
from nybble._native import Error


@dataclasses.dataclass(frozen=True)
class LayerShape:
    """Without experts, a linear layer from `hidden` to `intermediate`."""

    hidden: int
    intermediate: int
    experts: int = 0
    top_k: int = 0
    activation: str = "none"
    biases: bool = False

    @property
    def gated(self) -> bool:
        return "glu" in self.activation

    def __str__(self) -> str:
        sizes = f"{self.intermediate} outputs, {self.hidden} inputs"
        if self.experts:
            sizes = (
                f"hidden {self.hidden}, intermediate {self.intermediate},"
                f" top-{self.top_k} of {self.experts}"
            )
        function = "" if self.activation == "none" else f", {self.activation}"
        return f"{sizes}{function}{', biases' if self.biases else ''}"


NAMED_MOE_SHAPES = {
    "nemotron-3-nano": LayerShape(2688, 1856, 128, 6, "relu2"),
    "gpt-oss-20b": LayerShape(2880, 2880, 32, 4, "clamped_swiglu", biases=True),
    "gpt-oss-120b": LayerShape(2880, 2880, 128, 4, "clamped_swiglu", biases=True),
    "deepseek-v3": LayerShape(7168, 2048, 256, 8, "swiglu"),
    "llama4-scout": LayerShape(5120, 8192, 16, 1, "swiglu"),
    "qwen3-30b-a3b": LayerShape(2048, 768, 128, 8, "swiglu"),
}
# Hidden and intermediate sizes.
NAMED_DENSE_SIZES = {"llama-3.1-8b": (4096, 14336), "qwen3-8b": (4096, 12288)}

_EPILOGUE = r"(?::(\w+))?(\+bias)?"
_MOE_SHAPE = re.compile(r"(\d{1,7})x(\d{1,7})x(\d{1,5})x(\d{1,5})" + _EPILOGUE, re.ASCII)
_LINEAR_SHAPE = re.compile(r"(\d{1,7})x(\d{1,7})" + _EPILOGUE, re.ASCII)

# What the families call each size in config.json, the most specific name first.
_CONFIG_FIELDS = (
    ("hidden_size",),
    ("moe_intermediate_size", "intermediate_size"),
    ("num_experts", "num_local_experts", "n_routed_experts"),
    ("num_experts_per_tok", "top_k_experts"),
)
_GATED_FORMS = {"silu": "swiglu", "gelu": "geglu", "gelu_pytorch_tanh": "geglu_tanh"}


def find_moe_shape(name: str) -> LayerShape:
    if name in NAMED_MOE_SHAPES:
        return NAMED_MOE_SHAPES[name]
    if match := _MOE_SHAPE.fullmatch(name):
        hidden, intermediate, experts, top_k = map(int, match.groups()[:4])
        checks.integer("experts", experts, least=1)
        return LayerShape(
            hidden, intermediate, experts, top_k, match[5] or "swiglu", bool(match[6])
        )
    return _moe_in_config(name, _config_of(name, NAMED_MOE_SHAPES))


def find_linear_shapes(name: str) -> dict[str, LayerShape]:
    """A model gives a square layer, its MLP's gate and up as one matrix, and its MLP's down."""
    if match := _LINEAR_SHAPE.fullmatch(name):
        outputs, inputs = map(int, match.groups()[:2])
        return {name: LayerShape(inputs, outputs, 0, 0, match[3] or "none", bool(match[4]))}
    if name in NAMED_DENSE_SIZES:
        hidden, inner = NAMED_DENSE_SIZES[name]
    else:
        config = _config_of(name, NAMED_DENSE_SIZES)
        fields = ("hidden_size", "intermediate_size")
        hidden, inner = (checks.integer(field, config.get(field), least=1) for field in fields)
    sizes = [(hidden, hidden), (2 * inner, hidden), (hidden, inner)]
    return {f"{outputs}x{inputs}": LayerShape(inputs, outputs) for outputs, inputs in sizes}


def _config_of(name: str, known_names: dict[str, Any]) -> dict[str, Any]:
    from nybble.files import read_json
    from nybble.hub import find_model

    try:
        folder = find_model(name, configs_only=True)
    except Error as error:
        raise Error(f"{error}; the named shapes are {', '.join(known_names)}") from None
    config = read_json(folder / "config.json")
    return config | config["text_config"] if isinstance(config.get("text_config"), dict) else config


def _moe_in_config(name: str, config: dict[str, Any]) -> LayerShape:
    sizes = []
    for fields in _CONFIG_FIELDS:
        field = next((field for field in fields if config.get(field)), None)
        if field is None:
            raise Error(
                f"{name} has no mixture of experts: config.json lacks {' or '.join(fields)}"
            )
        sizes.append(checks.integer(field, config[field], least=1))
    hidden, intermediate, experts, top_k = sizes
    if config.get("model_type") == "gpt_oss":
        return LayerShape(hidden, intermediate, experts, top_k, "clamped_swiglu", biases=True)
    fields = ("mlp_hidden_act", "hidden_act", "hidden_activation")
    function = str(next((config[field] for field in fields if field in config), "silu"))
    return LayerShape(hidden, intermediate, experts, top_k, _GATED_FORMS.get(function, function))
