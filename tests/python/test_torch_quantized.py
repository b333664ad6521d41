"""Graphs that hold ModelOpt's quantize ops."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.export._trace import _export

import nybble.torch as torchtrt
from fixtures.towers import (
    Function,
    compile_whole,
    distance,
    op_names,
    pe_core,
    qwen_visual,
    randn,
    round_in_blocks,
    round_on_grid,
    run_in_float32,
    trained_like,
)
from nybble import Error

mtq = pytest.importorskip("modelopt.torch.quantization")

NVFP4 = (16, 4, 2, 8, 4)
in_blocks = torch.ops.tensorrt.dynamic_block_quantize_op
on_grid = torch.ops.tensorrt.quantize_op


def quantized(model, recipe, *inputs, rules=()):
    config = copy.deepcopy(getattr(mtq, recipe))
    config["quant_cfg"] += rules
    return mtq.quantize(model, config, lambda model: model(*inputs))


def export(model, *inputs, exporter=torch.export.export, **options):
    with torch.no_grad(), mtq.utils.export_torch_mode():
        return exporter(model, inputs, strict=False, **options)


def formats_of(program, target="cpu"):
    return {row["format"]: row["weights"] for row in program.explain(target=target)["formats"]}


def quantized_shapes(exported):
    nodes = exported.graph.nodes
    return [node.meta["val"].shape for node in nodes if str(node.target).startswith("tensorrt.")]


def assert_rounds_as_declared(found, exported, x):
    """Any rounding error flips some codes, so results are compared by how far they moved."""
    full = run_in_float32(exported, x, round_activations=False)
    declared = distance(run_in_float32(exported, x), full)
    assert 0.75 * declared < distance(found, full) < 1.25 * declared


def test_nvfp4_tower_on_sixteen_frames_with_maxima_in_16_bits(device):
    """The patches have 588 values in blocks of 14, and a frame has 577 tokens."""
    x = randn(1, 16, 3, 336, 336).bfloat16()
    model = pe_core(depth=1, embed_dim=64, num_heads=1, img_size=336).bfloat16()
    exported = export(quantized(model, "NVFP4_DEFAULT_CFG", x[:, :1]), x)
    maxima = [value for name, value in exported.state_dict.items() if name.endswith("_amax")]
    assert {amax.dtype for amax in maxima} == {torch.bfloat16}
    program = torchtrt.dynamo.compile(
        exported,
        inputs=[x],
        min_block_size=1,
        use_explicit_typing=True,
        cache_built_engines=False,
        reuse_cached_engines=False,
        require_full_compilation=True,
    )
    found = program(x.to(device))
    assert found.dtype == torch.bfloat16
    assert_rounds_as_declared(found, exported, x)
    for card in ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120"):
        assert (
            formats_of(program, card)["nvfp4"] == 9
        )  # All but the patches' and a constant query's.


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8"])
def test_each_recipe_from_the_dispatchers_ops(format, device):
    """Torch-TensorRT's examples export with `_export`, which lowers linear layers and attention."""
    x = randn(1, 4, 3, 56, 56)
    model = pe_core(depth=1)
    if format.startswith("mx"):  # These need no calibration.
        model = mtq.quantize(model, getattr(mtq, f"{format.upper()}_DEFAULT_CFG"))
    else:
        model = quantized(model, f"{format.upper()}_DEFAULT_CFG", x)
    exported = export(model, x, exporter=_export)
    program = compile_whole(exported)
    assert formats_of(program)[format] >= 9
    reference = export(model, x)
    if format == "fp8":  # The one format that ModelOpt itself runs on a CPU.
        assert distance(run_in_float32(reference, x), model(x)) < 1e-5
    assert_rounds_as_declared(program(x.to(device)), reference, x)
    full = compile_whole(exported, activations="full")
    assert "quantize" not in op_names(full)
    expected = run_in_float32(reference, x, round_activations=False)
    assert distance(full(x.to(device)), expected) < {"cpu": 2e-4, "cuda": 2e-2}[device]


def test_qwen_tower_with_its_conv3d_quantized(device):
    x = randn(11520, 1536).half()
    visual = qwen_visual(depth=1).half()
    calibration = torchtrt.Qwen3VLTower(visual, torch.tensor([[1, 4, 4]]))
    quantized(visual, "NVFP4_DEFAULT_CFG", 1.5 * x[:16], torch.tensor([[1, 4, 4]]))
    visual.patch_embed.proj.train()
    exported = export(torchtrt.Qwen3VLTower(visual, torch.tensor([[20, 24, 24]])), x)
    assert (11520, 3, 2, 16, 16) in quantized_shapes(exported)
    program = compile_whole(exported)
    assert_rounds_as_declared(program(x.to(device)), exported, x)
    assert "strided" not in op_names(program)[:3]

    # Given a module, `compile` gets past the Conv3d's private kernel by itself.
    assert formats_of(compile_whole(calibration.eval(), [x[:16]])) == formats_of(program)
    assert not visual.patch_embed.proj.training


@pytest.mark.parametrize("shape", [(11520, 3, 2, 16, 16), (48,), (2, 3, 5, 14), (2, 2, 3, 40)])
def test_a_quantize_op_takes_any_rank(shape, device):
    x, amax = randn(*shape).half(), torch.tensor(4.25).half()
    program = compile_whole(Function(lambda x: in_blocks(x, 16, amax, *NVFP4[1:])), [x])
    found = program(x.to(device)).cpu()
    rows = x.reshape(-1, shape[-1])
    assert found.shape == shape
    assert torch.equal(found.view_as(rows), round_in_blocks(rows, 16, amax, *NVFP4[1:]))


def test_one_program_serves_every_length_of_a_reshaped_input(device):
    model = Function(lambda x, linear: linear(x.reshape(1, x.shape[1], -1)), fc=nn.Linear(2048, 32))
    x = randn(1, 9, 32, 64)
    model = quantized(trained_like(model), "NVFP4_DEFAULT_CFG", x)
    exported = export(model, x, dynamic_shapes=(({1: Dim("s")},),))
    program = compile_whole(exported)
    assert "2048" in str(program.explain())
    for length in (1, 7, 577):
        x = randn(1, length, 32, 64).bfloat16().float()
        assert distance(program(x.to(device)), run_in_float32(exported, x)) < 5e-3


def test_weights_keep_a_maximum_that_is_not_their_own(device):
    weight, x = randn(24, 64), randn(5, 64, seed=1)
    rows = weight.abs().amax(1, keepdim=True)
    cases = {
        "nvfp4": (in_blocks, round_in_blocks, 16, torch.tensor(2.0), *NVFP4[1:]),
        "fp8": (on_grid, round_on_grid, torch.tensor(9.0), 8, 4, False, False),
        "fp8-channel": (on_grid, round_on_grid, rows, 8, 4, False, False),
        "int8": (on_grid, round_on_grid, 0.8 * rows, 8, 0, False, False),
        "fp32": (on_grid, round_on_grid, rows, 4, 0, False, True),
    }

    def products(x, which=0):
        return [nn.functional.linear(x, case[which](weight, *case[2:])) for case in cases.values()]

    program = compile_whole(Function(products), [x])
    assert distance(program(x.to(device)), products(x, 1)) < {"cpu": 1e-5, "cuda": 5e-3}[device]
    assert formats_of(program) == dict.fromkeys(cases, 1)


def test_activations_with_other_scales(device):
    def roundings(x, on_grid=on_grid, in_blocks=in_blocks):
        columns = torch.linspace(1, 3, 32)
        return [
            on_grid(x, torch.tensor(2.1), 8, 0, False, False),
            on_grid(x, columns, 8, 0, False, True),
            on_grid(x.abs(), torch.tensor(2.1), 4, 0, True, False),
            on_grid(x, columns, 8, 4, False, False),
            on_grid(x, x.abs().amax(-1, keepdim=True), 8, 4, False, False),
            in_blocks(x, 16, x.abs().max(), *NVFP4[1:]),
        ]

    x = randn(3, 5, 32)
    program = compile_whole(Function(roundings), [x])
    assert distance(program(x.to(device)), roundings(x, round_on_grid, round_in_blocks)) < 1e-3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((32, None, 6, 3, 9, 8), "6-bit elements in blocks of 32"),
        ((16, torch.tensor(float("nan")), 4, 2, 8, 4), "calibrated"),
    ],
)
def test_a_rounding_that_cannot_be_honoured_is_refused(arguments, message):
    with pytest.raises(Error, match=message):
        torchtrt.compile(Function(lambda x: in_blocks(x, *arguments)), [randn(2, 32)])
