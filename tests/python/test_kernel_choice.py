"""Naming, excluding and logging kernels."""

import re

import pytest
import torch

import nybble
from fixtures.command import error_of, report_of, run_command
from fixtures.layers import (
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


def launched(log, op):
    return re.findall(rf"launched (\w+\.{op}\S*)", log)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_a_named_kernel_runs_or_says_why_not(format, device, caplog):
    weights = experts(format, 4, 96, 2880)
    for tokens in (4, 32, 128, 512):
        x, logits = on(device, normal(tokens, 2880)), normal(tokens, 4)
        expected = moe_reference(values(x), logits, 2, "swiglu", **dequantized(weights))
        (op,) = nybble.MoE(**weights, top_k=2).explain(tokens, device)["ops"]
        for kernel, reason in {op["kernel"]: "no faster", **op["rejected"]}.items():
            caplog.clear()
            layer = nybble.MoE(**weights, top_k=2, kernel=kernel, log_kernels=True)
            if reason.startswith("no faster"):
                y = layer(x, on(device, logits, torch.float32))
                assert launched(caplog.text, "moe") == [kernel]
                assert relative_error(values(y), expected) < MOE_TOLERANCE
            else:
                with pytest.raises(nybble.Error, match=re.escape(f"{kernel}: {reason}")):
                    layer(x, on(device, logits, torch.float32))
                assert not launched(caplog.text, "moe")


def test_the_log_shows_each_launch_once_and_no_excluded_kernel(device, caplog):
    (op,) = nybble.Linear(weight(64, 64)).explain(3, device)["ops"]
    layer = nybble.Linear(weight(64, 64), exclude_kernel=op["kernel"], log_kernels=True)
    layer.explain(3, device)
    assert not caplog.text
    for _ in range(2):
        layer(on(device, normal(3, 64)))
    (kernel,) = launched(caplog.text, "linear")
    assert kernel in op["rejected"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "fastest"}, r"'fastest'.*cpu\.linear"),
        ({"kernel": "cpu.rope"}, "no rope op"),
        ({"exclude_kernel": ["cpu.rope", "gpu.*"]}, r"'gpu\.\*'"),
        ({"exclude_kernel": "*.linear.*"}, "no linear kernel.*excluded"),
        ({"exclude_kernel": 3}, "exclude_kernel: expected a string"),
    ],
)
def test_a_wish_that_cannot_be_met_is_refused(options, message):
    with pytest.raises(nybble.Error, match=message):
        nybble.Linear(weight(8, 8), **options)(normal(1, 8))


def test_overlap_can_be_turned_on_and_off():
    def kernel(moe_overlap, tokens, target="h100"):
        layer = nybble.MoE(**experts("nvfp4", 8, 256, 256), top_k=2, moe_overlap=moe_overlap)
        return layer.explain(tokens, target)["ops"][0]["kernel"]

    for tokens in (200, 50_000):
        assert kernel("on", tokens) == kernel("off", tokens) + ".overlap"
    assert kernel("on", 200, "cpu") == kernel("off", 200, "cpu")
    with pytest.raises(nybble.Error, match=r"moe_overlap: .*'yes'"):
        kernel("yes", 200)


def test_a_model_runs_the_kernel_that_explain_shows(scripted_model, device):
    def linear_kernels(*options):
        report = report_of("explain", scripted_model, "--device", device, *options)
        return {op["kernel"] for op in report["ops"] if op["op"] == "linear"}

    (usual,) = linear_kernels()
    (other,) = linear_kernels("--exclude-kernel", usual)
    assert other != usual
    options = ["--device", device, "--kernel", other, "--log-kernels"]
    result = run_command("run", scripted_model, "Hi", "--max-tokens", 3, *options)
    assert result.returncode == 0
    assert set(launched(result.stderr, "linear")) == {other}
    assert "'fastest'" in error_of("run", scripted_model, "Hi", "--kernel", "fastest")
