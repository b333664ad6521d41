"""Linear and MoE against plain NumPy on the dequantized weights."""

import ml_dtypes
import numpy as np
import pytest
import torch

import nybble
from fixtures.layers import (
    FUNCTIONS,
    LINEAR_TOLERANCE,
    MOE_TOLERANCE,
    dequantized,
    experts,
    moe_reference,
    normal,
    on,
    values,
    weight,
)
from fixtures.models import relative_error

FORMATS = ["nvfp4", "mxfp4", "mxfp8", "fp8", "fp8-channel", "fp8-block", "int8", "int4"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_linear_matches_in_every_format(format, dtype, device):
    q, bias = nybble.quantize(weight(200, 328), format), normal(200)
    layer = nybble.Linear(q, bias, activations="full")
    for shape in [(328,), (5, 328), (2, 35, 328)]:
        x = on(device, normal(*shape), dtype)
        y = layer(x)
        assert (y.dtype, y.device) == (x.dtype, x.device)
        assert relative_error(values(y), values(x) @ q.dequantize().T + bias) < LINEAR_TOLERANCE


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_linear_takes_numpy_arrays_and_float_weights(dtype):
    w, x = weight(40, 96).astype(dtype), normal(96, 7).astype(dtype).T
    y = nybble.Linear(w)(x)
    assert isinstance(y, np.ndarray)
    assert y.dtype == dtype
    expected = x.astype(np.float32) @ w.astype(np.float32).T
    assert relative_error(y, expected) < LINEAR_TOLERANCE


@pytest.mark.parametrize("columns", [32, 48])
def test_tile_padding_never_shows_in_a_narrow_output(columns, device):
    q = nybble.quantize(weight(columns, 2048), "nvfp4")
    layer = nybble.Linear(q, activations="full")
    for rows in (1, 300):
        x = on(device, normal(rows, 2048))
        assert relative_error(values(layer(x)), values(x) @ q.dequantize().T) < LINEAR_TOLERANCE


@pytest.mark.parametrize("rows", [1, 64])
def test_the_sum_before_the_global_scale_may_exceed_float16(rows, device):
    sixes = np.full((32, 2048), 0x77, np.uint8)
    scales = np.full((32, 256), 448, ml_dtypes.float8_e4m3fn)
    layer = nybble.Linear(nybble.QuantizedTensor("nvfp4", (32, 4096), sixes, scales, 1e-5))
    y = layer(torch.full((rows, 4096), 8, dtype=torch.float16, device=device))
    np.testing.assert_allclose(values(y), 8 * 4096 * 6 * 448 * 1e-5, rtol=LINEAR_TOLERANCE)


@pytest.mark.parametrize("activation", FUNCTIONS)
@pytest.mark.parametrize("format", FORMATS)
def test_moe_matches_in_every_format(format, activation, device):
    weights = experts(format, 6, 136, 160, gated=activation != "relu2")
    layer = nybble.MoE(**weights, activation=activation, top_k=2, activations="full")
    for tokens in (1, 70):
        x, logits = on(device, normal(tokens, 160)), normal(tokens, 6)
        y = layer(x, on(device, logits, torch.float32))
        expected = moe_reference(values(x), logits, 2, activation, **dequantized(weights))
        assert relative_error(values(y), expected) < MOE_TOLERANCE


def test_moe_takes_biases_another_routing_and_any_rank():
    weights = experts("mxfp4", 4, 64, 96)
    biases = {"up_bias": normal(4, 64), "gate_bias": normal(4, 64, seed=1)}
    biases["down_bias"] = normal(4, 96)
    layer = nybble.MoE(
        **weights, **biases, activation="clamped_swiglu", top_k=3, routing="softmax_of_all"
    )
    x, logits = normal(6, 96, scale=4), normal(6, 4)
    y = layer(x.reshape(2, 3, 96), logits.reshape(2, 3, 4))
    expected = moe_reference(
        x, logits, 3, "clamped_swiglu", **dequantized(weights), **biases, of_all=True
    )
    assert relative_error(y, expected.reshape(2, 3, 96)) < MOE_TOLERANCE


def test_moe_routes_by_groups_and_adds_its_shared_expert(device):
    weights, bias = experts("fp8", 16, 64, 96), normal(16, scale=0.3)
    shared = {name: q.dequantize() for name, q in experts("fp8", 1, 128, 96).items()}
    layer = nybble.MoE(
        **weights,
        **{f"shared_{name}": stack[0] for name, stack in shared.items()},
        top_k=3,
        routing="sigmoid_renormalized",
        choice_bias=bias,
        groups=4,
        top_groups=2,
        scale=2.5,
    )
    x, logits = on(device, normal(40, 96)), normal(40, 16)
    scores = 1 / (1 + np.exp(-logits))
    keys = (scores + bias).reshape(40, 4, 4)
    worst_groups = np.sort(keys)[..., -2:].sum(-1).argsort()[:, :2]
    keys[np.arange(40)[:, None], worst_groups] = -np.inf
    keys = keys.reshape(40, 16)
    # A softmax over the logarithms of scores renormalises them.
    chosen = np.where(keys >= np.sort(keys)[:, [-3]], np.log(scores), -np.inf)
    expected = 2.5 * moe_reference(values(x), chosen, 3, "swiglu", **dequantized(weights))
    expected += moe_reference(values(x), logits[:, :1], 1, "swiglu", **shared)
    y = layer(x, on(device, logits, torch.float32))
    assert relative_error(values(y), expected) < MOE_TOLERANCE


def test_widening_a_gate_of_another_format_warns_once(caplog):
    nybble.MoE(**experts("int8", 4, 64, 96) | {"gate": experts("fp8", 4, 64, 96)["gate"]}, top_k=1)
    assert caplog.text.count("widened") == 1


def test_the_routers_weight_can_go_on_the_input(device):
    weights = experts("int8", 4, 64, 96)
    x, logits = on(device, normal(20, 96)), normal(20, 4)
    layer = nybble.MoE(**weights, routing="sigmoid", weigh_inputs=True, top_k=1)
    weighed = values(x) / (1 + np.exp(-logits.max(-1, keepdims=True)))
    expected = moe_reference(weighed, logits, 1, "swiglu", **dequantized(weights))
    y = layer(x, on(device, logits, torch.float32))
    assert relative_error(values(y), expected) < MOE_TOLERANCE


def test_a_linear_layer_rounds_its_input_on_request(device):
    q, x = nybble.quantize(weight(48, 128), "mxfp4"), on(device, normal(9, 128))
    expected = nybble.quantize(values(x), "mxfp8").dequantize() @ q.dequantize().T
    y = nybble.Linear(q, round_input="mxfp8")(x)
    assert relative_error(values(y), expected) < LINEAR_TOLERANCE


def test_sums_of_experts_reach_past_32_bit_offsets(device):
    if device == "cpu":
        pytest.skip("too large for the CPU, which takes 1,024 tokens at a time")
    weights, rows = experts("nvfp4", 16, 64, 4096), [0, 52428, 52429, 65535]
    x = torch.randn(65536, 4096, dtype=torch.bfloat16, device=device)
    logits = torch.randn(65536, 16, device=device)
    y = values(nybble.MoE(**weights, top_k=10)(x, logits)[rows])
    expected = moe_reference(
        values(x[rows]), values(logits[rows]), 10, "swiglu", **dequantized(weights)
    )
    assert max(map(relative_error, y, expected)) < MOE_TOLERANCE


class Int8Experts:
    """Random per-channel INT8 matrices, too many to hold dequantized."""

    def __init__(self, *shape):
        bits = np.random.default_rng(shape).bit_generator.random_raw(np.prod(shape) // 8)
        self.codes = bits.view(np.int8).reshape(shape)
        self.scales = (1 + abs(normal(*shape[:2]))) / (128 * shape[2] ** 0.5)
        self.tensor = nybble.QuantizedTensor("int8", shape, self.codes, self.scales)

    def __getitem__(self, expert):
        return self.codes[expert] * self.scales[expert, :, None]


def test_full_size_int8_experts_need_no_gate(device):
    up, down = Int8Experts(128, 1856, 2688), Int8Experts(128, 2688, 1856)
    layer = nybble.MoE(up.tensor, down.tensor, activation="relu2", top_k=6, activations="full")
    # These values are exact in both 16-bit types, so one reference serves.
    x, logits = np.round(normal(40, 2688) * 16) / 16, normal(40, 128)
    expected = moe_reference(x, logits, 6, "relu2", up=up, down=down)
    for dtype in (torch.float16, torch.bfloat16):
        for tokens in (1, 40):
            y = layer(on(device, x[:tokens], dtype), on(device, logits[:tokens], torch.float32))
            assert relative_error(values(y), expected[:tokens]) < MOE_TOLERANCE


def test_an_empty_gate_is_no_gate():
    weights = experts("int8", 4, 32, 64, gated=False)
    layer = nybble.MoE(**weights, gate=torch.empty(0), activation="relu2", top_k=2)
    x, logits = normal(3, 64), normal(3, 4)
    expected = moe_reference(x, logits, 2, "relu2", **dequantized(weights))
    assert relative_error(layer(x, logits), expected) < MOE_TOLERANCE


def test_no_tokens_and_then_idle_experts(device):
    weights = experts("nvfp4", 256, 32, 64)
    layer = nybble.MoE(**weights, top_k=8, activations="full")
    assert layer(on(device, normal(0, 64)), on(device, normal(0, 256))).shape == (0, 64)
    # Leaves NaN in whatever scratch memory the layer keeps.
    layer(on(device, normal(64, 64) * np.nan), on(device, normal(64, 256)))
    x, logits = on(device, normal(1, 64)), normal(1, 256)
    expected = moe_reference(values(x), logits, 8, "swiglu", **dequantized(weights))
    y = layer(x, on(device, logits, torch.float32))
    assert relative_error(values(y), expected) < MOE_TOLERANCE


def test_nvfp4_experts_need_no_input_scales(device):
    weights = experts("nvfp4", 8, 64, 128)
    x, logits = on(device, normal(8, 128)), 4 * np.eye(8, dtype=np.float32)
    y = nybble.MoE(**weights, top_k=1)(x, on(device, logits))
    expected = moe_reference(values(x), logits, 1, "swiglu", **dequantized(weights))
    assert max(map(relative_error, values(y), expected)) < MOE_TOLERANCE


def test_explain_names_the_kernel_of_the_device(device):
    report = nybble.Linear(nybble.quantize(weight(64, 64), "int4")).explain(4, device)
    (op,) = report["ops"]
    assert op["kernel"].startswith(f"{device}.")


def test_work_follows_the_callers_stream(device):
    if device == "cpu":
        pytest.skip("the CPU has no streams")
    q = nybble.quantize(on(device, weight(256, 512)), "nvfp4")
    layer = nybble.Linear(q)
    source = on(device, normal(16, 512))
    layer(source)
    x = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # Work on any other stream would still see zeros.
        y = values(layer(x.copy_(source)))
    assert relative_error(y, values(source) @ values(q.dequantize()).T) < LINEAR_TOLERANCE


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: nybble.Linear(w["up"].dequantize()[0])(normal(2, 60)), r"x: .*64.*\[2, 60\]"),
        (lambda w: nybble.Linear(w["up"].dequantize()[0], normal(5)), r"bias.*32.*5"),
        (lambda w: nybble.Linear(normal(8, 8), activations="fp2"), "activations: .*'fp2'"),
        (lambda w: nybble.Linear("weights"), "weight: expected an array, found str"),
        (lambda w: nybble.MoE(w["up"], w["down"], top_k=1), "swiglu needs a gate"),
        (lambda w: nybble.MoE(**w, top_k=1, activation="tanh"), "activation: .*'tanh'"),
        (lambda w: nybble.MoE(**w, top_k=5), "top_k.*5"),
        (lambda w: nybble.MoE(**w, top_k=0), "top_k.*0"),
        (lambda w: nybble.MoE(**w, top_k=1, groups=3), "groups: .*4 experts.*3"),
        (lambda w: nybble.MoE(**w, groups=2, top_k=3), "top_k: .*1 to 2.*3"),
        (lambda w: nybble.MoE(**w, top_k=1, choice_bias=normal(5)), "choice.bias.*4.*5"),
        (lambda w: nybble.MoE(**w, top_k=1, shared_up=normal(8, 64)), "shared_down"),
        (lambda w: nybble.MoE(**w, top_k=1, round_inner=("fp8", -1)), "amax.*-1"),
        (lambda w: nybble.MoE(w["up"], w["up"], w["gate"], top_k=1), "down"),
        (
            lambda w: nybble.MoE(**w, top_k=1)(normal(2, 64), normal(2, 5)),
            r"router_logits: .*\[2, 5\]",
        ),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(nybble.Error, match=message):
        make(experts("nvfp4", 4, 32, 64))
