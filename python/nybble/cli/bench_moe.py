"""`nybble bench moe`: one mixture-of-experts layer, against its floor."""

import dataclasses
import itertools
import re
import signal
from typing import Annotated, Any

import typer

from nybble import _native, checks
from nybble._native import Error
from nybble.cli import arguments
from nybble.cli.output import device_name, print_json, print_table, size


@dataclasses.dataclass(frozen=True)
class MoeShape:
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    activation: str = "swiglu"
    biases: bool = False

    def __str__(self) -> str:
        biases = ", biases" if self.biases else ""
        return (
            f"hidden {self.hidden}, intermediate {self.intermediate},"
            f" top-{self.top_k} of {self.experts}, {self.activation}{biases}"
        )


_NAMED_SHAPES = {
    "nemotron-3-nano": MoeShape(2688, 1856, 128, 6, "relu2"),
    "gpt-oss-20b": MoeShape(2880, 2880, 32, 4, "clamped_swiglu", biases=True),
    "gpt-oss-120b": MoeShape(2880, 2880, 128, 4, "clamped_swiglu", biases=True),
    "deepseek-v3": MoeShape(7168, 2048, 256, 8),
    "llama4-scout": MoeShape(5120, 8192, 16, 1),
    "qwen3-30b-a3b": MoeShape(2048, 768, 128, 8),
}
_EXPLICIT_SHAPE = re.compile(
    r"(\d{1,7})x(\d{1,7})x(\d{1,5})x(\d{1,5})(?::(\w+))?(\+bias)?", re.ASCII
)

# What the families call each size in config.json, the most specific name first.
_CONFIG_FIELDS = (
    ("hidden_size",),
    ("moe_intermediate_size", "intermediate_size"),
    ("num_experts", "num_local_experts", "n_routed_experts"),
    ("num_experts_per_tok", "top_k_experts"),
)
_GATED_FORMS = {"silu": "swiglu", "gelu": "geglu", "gelu_pytorch_tanh": "geglu_tanh"}


def bench_moe(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SHAPE",
            help=f"{', '.join(_NAMED_SHAPES)}; a model; or hidden x intermediate x experts x top-k,"
            " as in 2048x768x128x8, 2688x1856x128x6:relu2 or 512x512x8x2:swiglu+bias.",
        ),
    ] = None,
    formats: Annotated[
        str,
        typer.Option("--format", help=f"Weight formats, with commas: bf16, {arguments.FORMATS}."),
    ] = "nvfp4",
    tokens: Annotated[str, typer.Option(help="Token counts, with commas.")] = "1,4,32",
    as_json: arguments.Json = False,
    device: arguments.Device = "auto",
    activations: arguments.Activations = "auto",
    threads: arguments.Threads = None,
) -> None:
    """Time a mixture-of-experts layer on random weights, and check its output."""
    # A timing cannot be interrupted from Python, and there is nothing to clean up.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    counts = _token_counts(tokens)
    names = [checks.text("format", name.strip()) for name in formats.split(",")]
    found = {name: find_shape(name) for name in shapes or ["qwen3-30b-a3b"]}
    setup: dict[str, Any] = {
        "device": checks.text("device", device),
        "threads": checks.integer("threads", threads or 0),
        "activations": checks.text("activations", activations),
    }

    info, bandwidth = _native.measure_device(setup["device"], setup["threads"])
    if not as_json:
        rates = f"reads {size(bandwidth)}/s"
        if info["kind"] == "cuda":
            rates += f", peak {info['nominal_flops_per_second'] / 1e12:,.0f} TFLOP/s"
        print(f"{device_name(info)}: {rates}")
    results: list[dict[str, Any]] = []
    try:
        for (name, shape), format in itertools.product(found.items(), names):
            cells = _measure(shape, format, counts, bandwidth, setup)
            case = {"shape": name, **dataclasses.asdict(shape), "format": format}
            results += [case | cell for cell in cells]
            if not as_json:
                print(f"\n{name} ({shape}): {format}, {cells[0]['activations']} activations")
                _print_cells(cells)
    finally:  # A case that is refused must not cost the measurements before it.
        if as_json and results:
            print_json({"device": info, "read_bytes_per_second": bandwidth, "results": results})


def _measure(
    shape: MoeShape, format: str, counts: list[int], bandwidth: float, setup: dict[str, Any]
) -> list[dict[str, Any]]:
    gated = "glu" in shape.activation
    bench = _native.MoeBench(**dataclasses.asdict(shape), gated=gated, format=format, **setup)
    return [bench.run(count, bandwidth) for count in counts]


def _print_cells(cells: list[dict[str, Any]]) -> None:
    print_table(
        [">tokens", ">experts", ">us", ">floor us", ">of floor", "bound", ">error", "kernel"],
        (
            [
                str(cell["tokens"]),
                f"{cell['experts_touched']:.1f}",
                f"{cell['microseconds']:,.1f}",
                f"{cell['floor_microseconds']:,.1f}",
                f"{cell['share_of_floor']:.0%}",
                cell["bound"],
                f"{cell['relative_error']:.1e}",
                cell["kernel"],
            ]
            for cell in cells
        ),
    )
    if cells[0]["may_fit_cache"]:
        total = size(cells[0]["weight_bytes"])
        print(f"All copies of these weights take only {total}, so caches may beat the floor.")


def _token_counts(tokens: str) -> list[int]:
    try:
        return [checks.integer("--tokens", int(count), least=1) for count in tokens.split(",")]
    except ValueError:
        raise Error(f"--tokens: expected numbers such as 1,4,32, found '{tokens}'") from None


def find_shape(name: str) -> MoeShape:
    if name in _NAMED_SHAPES:
        return _NAMED_SHAPES[name]
    if match := _EXPLICIT_SHAPE.fullmatch(name):
        hidden, intermediate, experts, top_k = map(int, match.groups()[:4])
        return MoeShape(hidden, intermediate, experts, top_k, match[5] or "swiglu", bool(match[6]))

    from nybble.files import read_json
    from nybble.hub import find_model

    try:
        folder = find_model(name, configs_only=True)
    except Error as error:
        raise Error(f"{error}; the named shapes are {', '.join(_NAMED_SHAPES)}") from None
    return _shape_in_config(name, read_json(folder / "config.json"))


def _shape_in_config(name: str, config: dict[str, Any]) -> MoeShape:
    if isinstance(config.get("text_config"), dict):
        config = config | config["text_config"]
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
        return MoeShape(hidden, intermediate, experts, top_k, "clamped_swiglu", biases=True)
    fields = ("mlp_hidden_act", "hidden_act", "hidden_activation")
    function = str(next((config[field] for field in fields if field in config), "silu"))
    return MoeShape(hidden, intermediate, experts, top_k, _GATED_FORMS.get(function, function))
