"""`nybble quantize` and `nybble eval`, against the libraries that read and write such files."""

import json
import resource
import subprocess

import numpy as np
import pytest
import torch
import transformers
from modelopt.torch.quantization import qtensor
from safetensors.torch import load_file, save_file

import nybble
from fixtures.command import command_line
from fixtures.dequantize import dequantized_model, dequantized_tensors
from fixtures.families import FIELDS
from fixtures.models import (
    LONG_IDS,
    assert_prefill_and_decode_match,
    edit_tensors,
    logits_of,
    reference_logits,
    relative_error,
    tiny_model,
)
from fixtures.scripted import TEMPLATE, byte_tokenizer
from nybble.cli import app
from nybble.corpus import read_sequences

FORMATS = ["nvfp4", "mxfp4", "mxfp8", "fp8", "fp8-channel", "fp8-block", "int8", "int4"]
TEXT = bytes(np.random.default_rng(0).integers(33, 127, 1024, np.uint8)).decode()
ATTENTION = "model.layers.0.self_attn"


def save(folder, family="llama", **fields):
    tiny_model(family, **FIELDS.get(family, {}), vocab_size=264, **fields).save_pretrained(folder)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def load(folder, **options):
    return nybble.LLM(folder, "cpu", **{"activations": "full", "max_model_len": 256} | options)


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "source")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(capsys):
    def report(*arguments, device="cpu"):
        words = [*arguments, "--context", 128, "--device", device, "--json"]
        app(list(map(str, words)), standalone_mode=False)
        return json.loads(capsys.readouterr().out)

    return report


@pytest.mark.parametrize("dialect", ["modelopt", "compressed-tensors"])
@pytest.mark.parametrize("format", FORMATS)
def test_calibrated_files_decode_to_our_logits(format, dialect, run, source, text, out):
    options = ["--format", format, "--dialect", dialect, "--calibration", text]
    run("quantize", source, out, *options)
    expected = logits_of(dequantized_model(out), LONG_IDS)
    assert_prefill_and_decode_match(load(out), expected, [0])
    exact, rounded = (load(source, quantize=f).logits(LONG_IDS) for f in (None, format))
    # The ids are not those of the calibration, and random weights leave little to carry over.
    assert relative_error(expected, exact) < 1.25 * relative_error(rounded, exact)


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "int4"])
def test_modelopts_dequantizers_agree_with_that_reference(format, run, source, text, out):
    """Its class for int4 has another packing than the one that it exports."""
    run("quantize", source, out, "--format", format, "--dialect", "modelopt", "--calibration", text)
    name, stored = "model.layers.1.mlp.down_proj.weight", load_file(out / "model.safetensors")
    expected, scale = dequantized_tensors(out)[name], stored[name + "_scale"]
    blocks = {"nvfp4": {-1: 16}, "mxfp4": {-1: 32}, "fp8-block": {-2: 128, -1: 128}}
    packed = getattr(qtensor, f"{format.partition('-')[0].upper()}QTensor")
    found = packed(expected.shape, torch.float32, stored[name]).dequantize(
        scale=scale.reshape(len(scale), -1) if scale.ndim else scale,
        double_scale=stored.get(name + "_scale_2"),
        block_sizes=blocks.get(format),
    )
    assert torch.equal(found, expected)


@pytest.mark.parametrize("format", FORMATS)
def test_transformers_reads_sharded_compressed_tensors(format, run, tmp_path, out):
    source = save(tmp_path / "source", intermediate_size=4096)
    options = ["--format", format, "--dialect", "compressed-tensors", "--shard-size", 1]
    assert run("quantize", source, out, *options)["activations"] is None
    assert len(list(out.glob("*.safetensors"))) > 1
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    dequantized = transformers.CompressedTensorsConfig(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(out, quantization_config=dequantized)
    assert_prefill_and_decode_match(load(out), logits_of(model.float(), LONG_IDS), [0])


@pytest.mark.parametrize("format", ["mxfp4", "fp8-channel", "int4"])
def test_transformers_reads_experts(format, run, tmp_path, out):
    """It drops the global scales of experts, so it cannot judge those in NVFP4."""
    run("quantize", save(tmp_path / "source", "qwen3_moe"), out, "--format", format)
    dequantized = transformers.CompressedTensorsConfig(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(out, quantization_config=dequantized)
    assert_prefill_and_decode_match(load(out), logits_of(model.float(), LONG_IDS), [0])


def test_max_gives_modelopts_bits_with_shared_scales_and_zero_blocks(run, source, out):
    def clear_a_block(tensors):
        tensors[f"{ATTENTION}.k_proj.weight"].clamp_(-0.02, 0.02)[0, :16] = 0

    edit_tensors(source, clear_a_block)
    run("quantize", source, out, "--format", "nvfp4", "--method", "max")
    floats, stored = (load_file(folder / "model.safetensors") for folder in (source, out))
    names = [f"{ATTENTION}.{part}_proj.weight" for part in "qkv"]
    shared = max(floats[name].float().abs().max() for name in names) / 2688
    for name in names:
        codes, scales, _ = qtensor.NVFP4QTensor.quantize(floats[name], 16, None, shared)
        assert stored[name + "_scale_2"] == shared
        assert torch.equal(stored[name], codes._quantized_data)
        assert torch.equal(stored[name + "_scale"].float(), scales.float())
    assert not stored[names[1]][0, :8].any()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4"])
def test_each_method_loses_less_than_the_one_before(format, device, run, source, text, tmp_path):
    errors, divergences = [], []
    for method in ("max", "search", "gptq"):
        out = tmp_path / method
        options = ["--format", format, "--method", method, "--calibration", text]
        report = run("quantize", source, out, *options, device=device)
        errors.append(np.array([row["relative_error"] for row in report["quantized"]]))
        divergences.append(run("eval", out, "--against", source, "--text", text)["kl"])
    assert (errors[1] < errors[0]).all()
    assert divergences[2] < 0.7 * divergences[1]


@pytest.mark.parametrize("only", [None, "experts"])
@pytest.mark.parametrize("format", ["nvfp4", "fp8-block", "int4"])
def test_stacked_experts_quantize_alike_at_load(format, only, device, run, tmp_path, out):
    source = save(tmp_path / "source", "qwen3_moe")
    save_file(tiny_model("qwen3_moe", vocab_size=264).state_dict(), source / "model.safetensors")
    options = ["--format", format, "--dialect", "modelopt", *(["--only", only] if only else [])]
    report = run("quantize", source, out, *options)
    assert len(report["quantized"]) == 2 * (4 * 3 + (0 if only else 4))
    stored = load_file(out / "model.safetensors").values()
    assert sum(report["bytes_by_format"].values()) == sum(x.nbytes for x in stored)
    reasons = {row["name"]: row["reason"] for row in report["kept"]}
    assert reasons["model.layers.0.mlp.gate.weight"] == "routers and gates"
    assert reasons["lm_head.weight"] == "output head"
    expected = logits_of(dequantized_model(out), LONG_IDS)
    at_load = nybble.LLM(source, device, format, "full", only=only, max_model_len=256)
    for llm in (load(out), at_load):
        assert_prefill_and_decode_match(llm, expected, [0])


@pytest.mark.parametrize("dialect", ["modelopt", "compressed-tensors"])
@pytest.mark.parametrize("family", [*FIELDS, "nemotron_h", "qwen3_5_moe_text"])
def test_every_family_calibrates(family, dialect, run, text, tmp_path, out):
    source = save(tmp_path / "source", family)
    run("quantize", source, out, "--format", "nvfp4", "--dialect", dialect, "--calibration", text)
    measure = ["--against", source, "--text", text]
    data_free = run("eval", source, "--quantize", "nvfp4", *measure)["kl"]
    assert run("eval", out, *measure)["kl"] < data_free


def test_scales_are_the_maxima_that_transformers_sees(run, source, text, out):
    options = ["--format", "fp8", "--calibration", text, "--kv-cache-dtype", "fp8"]
    run("quantize", source, out, *options)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    seen = {"mlp.down_proj.input": [], "self_attn.k_proj.k": [], "self_attn.v_proj.v": []}
    inputs, keys, values = seen.values()
    model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
    for ids in read_sequences(text, source, tokens=9999, context=128):
        cache = model(torch.tensor([ids]), use_cache=True).past_key_values.layers[1]
        keys.append(cache.keys)
        values.append(cache.values)
    stored = load_file(out / "model.safetensors")
    for name, arrays in seen.items():
        amax = max(x.abs().max().item() for x in arrays)
        assert 448 * stored[f"model.layers.1.{name}_scale"].item() == pytest.approx(amax, 0.02)


def test_unreached_experts_are_listed_and_get_the_layers_scales(run, text, tmp_path, out):
    source = save(tmp_path / "source", "qwen3_moe", num_experts=8)
    options = ["--format", "nvfp4", "--calibration", text, "--calibration-tokens", 2]
    unreached = run("quantize", source, out, *options)["unreached_experts"]
    assert len(unreached) >= 8
    stored = load_file(out / "model.safetensors")
    assert all(stored[f"{expert}.down_proj.input_scale"] > 0 for expert in unreached)
    assert np.isfinite(load(out, activations="checkpoint").logits(LONG_IDS)).all()


def test_an_exclusion_covers_children(run, source, out):
    report = run("quantize", source, out, "--format", "int8_wo", "--exclude", "*.1.mlp")
    excluded = [row["name"] for row in report["kept"] if row["reason"] == "excluded"]
    assert excluded == [f"model.layers.1.mlp.{x}_proj.weight" for x in ("down", "gate", "up")]


def test_eval_agrees_with_torch(run, source, text, tmp_path):
    other = save(tmp_path / "other", seed=1)
    report = run("eval", other, "--against", source, "--text", text, "--tokens", 100, "--costs")
    (ids,) = read_sequences(text, source, tokens=100, context=128)
    own, base = (
        torch.tensor(reference_logits(x, ids))[:-1].log_softmax(1) for x in (other, source)
    )
    assert report["perplexity"] == pytest.approx(
        (-own[range(99), ids[1:]]).mean().exp().item(), 5e-3
    )
    assert report["kl"] == pytest.approx((base.exp() * (base - own)).sum(1).mean().item(), 5e-3)
    agreement = (own.argmax(1) == base.argmax(1)).float().mean().item()
    assert report["top1_agreement"] == pytest.approx(agreement, abs=0.011)
    assert report["costs"]["--kv-cache-dtype fp8"]["kl"] != report["kl"]


def test_json_lines_hold_text_or_chats(source, tmp_path):
    path = tmp_path / "text.jsonl"
    lines = '{"text": "one"}\n\n{"messages": [{"role": "user", "content": "two"}]}\n'
    path.write_text(lines, encoding="utf-8-sig", newline="\r\n")
    plain, chat = map(byte_tokenizer().decode, read_sequences(path, source, tokens=99, context=99))
    assert plain == "one"
    assert "two" in chat
    path.write_text(lines + '{"body": "three"}')
    with pytest.raises(nybble.Error, match='line 4: expected "text" or "messages"'):
        read_sequences(path, source, tokens=99, context=99)


def test_refusals_leave_nothing_behind(run, source, text, tmp_path, out):
    def refused(message, model, output, *options):
        before = sorted(tmp_path.rglob("*"))
        with pytest.raises(nybble.Error, match=message):
            run("quantize", model, output, "--format", "mxfp4", *options)
        assert sorted(tmp_path.rglob("*")) == before

    text.write_text(" \n")
    refused("empty file", source, out, "--calibration", text)
    refused("'q_proj' matches no module", source, out, "--exclude", "q_proj")
    refused("has no experts", source, out, "--only", "experts")
    refused("gptq needs calibration", source, out, "--method", "gptq")
    refused("outside the source", source, source / "new")
    run("quantize", source, tmp_path / "done", "--format", "nvfp4")
    refused("not empty", source, tmp_path / "done")
    refused("already quantized", tmp_path / "done", out)
    for name, bad in [(f"{ATTENTION}.o_proj.weight", np.nan), ("model.norm.weight", np.inf)]:
        edit_tensors(source, lambda tensors, name=name, bad=bad: tensors[name][-1:].fill_(bad))
        refused(f"{name}: expected finite", source, out)


def test_a_failed_write_leaves_nothing_behind(source, out):
    result = subprocess.run(
        command_line("quantize", source, out, "--format", "fp8"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
    )
    assert "model.safetensors: cannot write" in result.stderr
    assert not out.exists()
