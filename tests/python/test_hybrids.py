"""Nemotron-H and Qwen3.5, whose layers keep a state for each sequence."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import nybble
from fixtures.hybrids import assert_matches, load, make_multimodal
from fixtures.models import (
    LONG_IDS,
    edit_json,
    logits_of,
    reference_logits,
    save_tiny_model,
    token_ids,
)
from nybble import _native
from nybble.options import ModelOptions

HYBRIDS = ("nemotron_h", "qwen3_5_text", "qwen3_5_moe_text")
VARIANTS = {family: (family, {}) for family in HYBRIDS} | {
    "no-attention": (
        "nemotron_h",
        {"hybrid_override_pattern": "MM", "use_conv_bias": False, "use_cache": False},
    ),
    "nemotron-biases": ("nemotron_h", {"use_bias": True, "mlp_bias": True}),
    "latent-experts": ("nemotron_h", {"moe_latent_size": 64}),
    "qwen-biases": ("qwen3_5_text", {"attention_bias": True, "linear_num_key_heads": 4}),
}
GREEDY = nybble.SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


def assert_greedy_as_transformers(folder, llm, prompts):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    results = llm.generate(prompts, GREEDY)
    shortfalls = []
    for prompt, result in zip(prompts, results, strict=True):
        answer = result.outputs[0].token_ids
        logits = logits_of(model, prompt + answer)[len(prompt) - 1 : -1]
        shortfalls += list(logits.max(axis=1) - logits[range(12), answer])
    assert np.quantile(shortfalls, 0.95 if llm.info["experts"] else 1) < 0.1
    return results


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(variant, device, tmp_path):
    family, fields = VARIANTS[variant]
    save_tiny_model(tmp_path, family, **fields)
    assert_matches(tmp_path, device, reference_logits(tmp_path, LONG_IDS))


def test_nemotron_loads_with_the_pattern_of_older_configs(device, tmp_path):
    def make_old(config):
        del config["layers_block_type"]
        config.update(
            hybrid_override_pattern="M-*ME", num_hidden_layers=5, time_step_limit=[0, float("inf")]
        )

    expected = reference_logits(save_tiny_model(tmp_path, "nemotron_h"), LONG_IDS)
    assert "backbone.embeddings.weight" in load_file(tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", make_old)
    assert_matches(tmp_path, device, expected)


@pytest.mark.parametrize("family", HYBRIDS[1:])
def test_qwen_loads_from_its_multimodal_layout(family, device, tmp_path):
    save_tiny_model(tmp_path, family)
    expected = reference_logits(tmp_path, LONG_IDS)
    make_multimodal(tmp_path)
    assert_matches(tmp_path, device, expected)


@pytest.mark.parametrize("family", HYBRIDS[:2])
def test_a_mixed_batch_answers_as_transformers_does_each_prompt_alone(family, device, tmp_path):
    llm = load(save_tiny_model(tmp_path, family), device, max_num_batched_tokens=40)
    prompts = [token_ids(length, seed=length) for length in (1, 70, 5, 130, 64)]
    assert_greedy_as_transformers(tmp_path, llm, prompts)


@pytest.mark.parametrize("family", HYBRIDS[:2])
def test_requests_go_on_from_the_state_of_a_shared_prefix(family, device, tmp_path):
    llm = load(save_tiny_model(tmp_path, family), device)
    for seed in range(1, 4):
        prompt = token_ids(130) + token_ids(9, seed=seed)
        (result,) = assert_greedy_as_transformers(tmp_path, llm, [prompt])
    assert result.num_cached_tokens >= 64


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("nemotron_h", "conv_kernel", 3),
        ("nemotron_h", "time_step_limit", [0.01, 1.0]),
        ("nemotron_h", "mamba_hidden_act", "gelu"),
        ("nemotron_h", "n_groups", 3),
        ("nemotron_h", "layers_block_type", ["mamba", "window"]),
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_text", "layer_types", ["linear_attention", "sliding_attention"]),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(family, field, value, tmp_path):
    save_tiny_model(tmp_path, family)
    edit_json(tmp_path / "config.json", lambda config: config.update({field: value}))
    with pytest.raises(nybble.Error, match=field):
        load(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("name", "parameters", "formats", "state_bytes"),
    [
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4", 31.6e9, {"nvfp4"}, 23 * (2**21 + 12 * 6144)),
        (
            "NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4",
            31.6e9,
            {"nvfp4", "fp8"},
            23 * (2**21 + 12 * 6144),
        ),
        ("Qwen3.6-35B-A3B-NVFP4", 34.7e9, {"nvfp4", "fp8"}, 30 * (2**21 + 12 * 8192)),
    ],
)
@pytest.mark.parametrize(("tokens", "kernel"), [(1, "step"), (512, "chunked")])
def test_published_configs_are_planned(
    name, parameters, formats, state_bytes, tokens, kernel, data
):
    folder = str(data / "model-configs" / name)
    report = _native.explain_model(folder, ModelOptions().to_native(), tokens, "h100")
    assert sum(row["parameters"] for row in report["formats"]) == pytest.approx(parameters, 2e-3)
    assert {row["format"] for row in report["formats"]} - {"bf16", "fp32"} == formats
    assert report["state_bytes_per_sequence"] == state_bytes
    kernels = {op["kernel"] for op in report["ops"]}
    assert f"cuda.recurrent.{kernel}" in kernels
    assert not kernels & {"cuda.binary", "cuda.concat", "cuda.cast", "cuda.rope", "cuda.activate"}
