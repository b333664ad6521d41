"""How programs are made, called, saved and loaded."""

import json
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch import nn
from typer.testing import CliRunner

import nybble
import nybble.torch as torchtrt
from fixtures.towers import TOLERANCE, Function, distance, randn, trained_like
from nybble import Error
from nybble.cli import app


def mlp(width=32):
    return trained_like(nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, 32)))


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = mlp()

    def forward(self, x, keep, scale=1.0):
        y = self.mlp(x) * keep[..., None] * scale
        return {"y": y, "more": (~keep, None, y)}


@pytest.fixture(scope="module")
def scorer():
    model, keep = Scorer(), torch.tensor([True, False, True, True, False])
    rows = {0: torch.export.Dim("rows", min=4, max=64)}
    program = torchtrt.compile(
        model,
        arg_inputs=[randn(5, 32)],
        kwarg_inputs={"keep": keep, "scale": 2.0},
        dynamic_shapes={"x": rows, "keep": rows, "scale": None},
    )
    return model, program, randn(5, 32), keep


def test_torch_tensorrts_call_works(device):
    model = mlp().to(device)
    spec = torchtrt.Input(min_shape=(1, 32), opt_shape=(1, 32), max_shape=(9, 32))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        program = torchtrt.compile(
            model, ir="dynamo", inputs=[spec], enabled_precisions={torch.float16}, min_block_size=1
        )
    for x in (randn(1, 32).to(device), randn(32, 9).to(device).T):
        assert distance(program(x), model(x).cpu()) < TOLERANCE[device]
    with pytest.warns(UserWarning, match="ignores: quantise"):
        torchtrt.compile(model, [x], quantise="fp8")


def test_arguments_come_by_position_or_by_name(scorer):
    model, program, x, keep = scorer
    for found in (program(x, keep, 2.0), program(scale=2.0, keep=keep, x=x)):
        torch.testing.assert_close(found, model(x, keep, 2.0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": randn(5, 32).half()}, "x: expected float32, found float16"),
        ({"x": randn(5, 31)}, "x: expected"),
        ({"x": randn(6, 32)}, "keep: expected"),
        ({"x": randn(3, 32), "keep": torch.ones(3).bool()}, "at least 4"),
        ({"x": randn(65, 32), "keep": torch.ones(65).bool()}, "64"),
        ({"x": "text"}, "x: expected a tensor, found str"),
        ({"x": [randn(5, 32)]}, "nest"),
        ({"scale": 3.0}, "expected 2.0, which export fixed"),
        ({"other": 1}, "expected x, keep, scale"),
    ],
)
def test_a_wrong_input_is_refused(scorer, change, message):
    _, program, x, keep = scorer
    with pytest.raises(Error, match=message):
        program(**{"x": x, "keep": keep, "scale": 2.0} | change)


def test_results_and_weights_are_the_programs_own(device):
    model, x = mlp(), randn(4, 32)
    expected = model(x)
    program = torchtrt.compile(model, x)
    model[0].weight.zero_()
    first = program(x.to(device))
    for _ in range(3):
        program(-x.to(device))
    assert distance(first, expected) < TOLERANCE[device]


@pytest.mark.parametrize(
    ("options", "format", "limit"),
    # One matrix in NVFP4 is off by about 0.095 and one in INT8 by 0.006; the model has two.
    [({"quantize": "nvfp4"}, "nvfp4", 0.2), ({"activations": "int8"}, "int8", 0.02)],
)
def test_a_model_that_was_never_quantized_can_be(options, format, limit):
    model, x = mlp(), randn(16, 32)
    program = torchtrt.compile(model, x, **options)
    assert 0 < distance(program(x), model(x)) < limit
    assert format in {row["format"] for row in program.explain()["formats"]}


def test_a_saved_program_runs_without_torch(scorer, tmp_path):
    _, program, x, keep = scorer
    program.save(tmp_path / "scorer.safetensors")
    with safe_open(tmp_path / "scorer.safetensors", "numpy") as file:
        assert file.keys()
    np.savez(tmp_path / "inputs.npz", x=x, keep=keep)
    script = """
import json, sys, numpy, nybble
result = nybble.load("scorer.safetensors")(**numpy.load("inputs.npz"))
assert "torch" not in sys.modules
print(json.dumps([result["y"].tolist(), result["more"][0].tolist(), result["more"][1]]))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, timeout=60)
    y, dropped, nothing = json.loads(printed)
    assert torch.equal(torch.tensor(y), program(x, keep, 2.0)["y"])
    assert (dropped, nothing) == ((~keep).tolist(), None)


def test_a_loaded_program_runs_on_any_device(scorer, tmp_path, device):
    model, program, x, keep = scorer
    torchtrt.save(program, tmp_path / "scorer")
    loaded = nybble.load(tmp_path / "scorer")
    found = loaded(x.to(device), keep.to(device))
    assert distance(found["y"], model(x, keep, 2.0)["y"]) < TOLERANCE[device]
    assert loaded.explain(target="h100") == program.explain(target="h100")
    with pytest.raises(Error, match="expected x, keep; found 1 by position"):
        loaded(x)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-9],
        lambda data: b"",
        lambda data: data.replace(b"truths", b"truthz"),
    ],
)
def test_a_damaged_file_is_refused(scorer, tmp_path, damage):
    path = tmp_path / "scorer"
    scorer[1].save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(Error, match="scorer"):
        nybble.load(path)


def sorted_and_picked(x, first, second):
    y = first(x).sort(-1).values
    picked = y[y[:, 0] < y[0, 0] + 99]
    return second(y).reshape(x.shape[0], 2, -1), picked * 2, x.shape[0] + 1


def test_an_op_that_nybble_lacks_runs_in_pytorch(device, tmp_path):
    model = Function(sorted_and_picked, first=mlp(), second=mlp()).to(device)
    spec = torchtrt.Input(min_shape=(2, 32), opt_shape=(4, 32), max_shape=(9, 32))
    with pytest.warns(UserWarning, match="aten.sort") as caught:
        program = torchtrt.compile(model, [spec])
    assert len([w for w in caught if "nybble" in str(w.message)]) == 1
    assert program.torch_ops == ["aten.index.Tensor", "aten.sort.default"]
    x = randn(7, 32).to(device)
    *found, count = program(x)
    assert distance(found, [y.cpu() for y in model(x)[:2]]) < TOLERANCE[device]
    assert count == 8
    ops = program.explain()["ops"]
    assert [op["op"] for op in ops].count("linear") == 4
    assert [op["kernel"] for op in ops].count("pytorch") == 2
    with pytest.raises(Error, match=r"cannot save.*aten\.sort"):
        program.save(tmp_path / "partial")
    assert not list(tmp_path.iterdir())
    with pytest.raises(Error, match=r"require_full_compilation.*aten\.sort"):
        torchtrt.compile(model, [x], require_full_compilation=True)


def test_an_op_can_be_kept_in_pytorch():
    model, x = mlp(), randn(4, 32)
    program = torchtrt.compile(model, [x], torch_executed_ops={"torch.ops.aten.gelu.default"})
    assert program.torch_ops == ["aten.gelu.default"]
    assert distance(program(x), model(x)) < TOLERANCE["cpu"]


def test_a_module_in_training_mode_is_not_taken_for_one_in_eval_mode():
    with pytest.raises(Error, match="eval"):
        torchtrt.compile(nn.BatchNorm1d(32), [randn(4, 32)])
    with pytest.raises(Error, match="eval"):
        torchtrt.compile(nn.Dropout(), [randn(4, 32)], require_full_compilation=True)


def test_torch_compile_shares_the_importer(device, monkeypatch):
    programs, compile = [], torchtrt.api.compile

    def record(*args, **options):
        programs.append(compile(*args, **options))
        return programs[-1]

    monkeypatch.setattr(torchtrt.api, "compile", record)
    torch.compiler.reset()
    model = nn.Sequential(mlp(), nn.LayerNorm(32)).to(device).requires_grad_(False)
    options = {"require_full_compilation": True}
    compiled = torch.compile(model, backend="nybble", dynamic=True, options=options)

    def check(rows):
        x = randn(rows, 32).to(device)
        assert distance(compiled(x), model(x).cpu()) < TOLERANCE[device]

    check(5)
    check(9)
    assert len(programs) == 1
    model[0][0].weight.neg_()
    check(9)
    assert len(programs) == 2


def test_the_benchmark_reports_each_format(device):
    arguments = "bench vit test_vit --layers 1 --frames 2 --no-compile --format bf16 --format fp8"
    result = CliRunner().invoke(app, [*arguments.split(), "--device", device, "--json"])
    assert result.exit_code == 0, result.exception
    eager, bf16, fp8 = json.loads(result.stdout)["results"]
    assert (eager["name"], bf16["format"], fp8["format"]) == ("eager", "bf16", "fp8")
    assert 0 < bf16["distance_from_eager"] < fp8["distance_from_eager"] < 0.2
    assert fp8["frames_per_second"] == pytest.approx(2e3 / fp8["milliseconds"])
