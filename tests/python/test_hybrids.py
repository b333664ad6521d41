"""Nemotron-H and Qwen3.5, whose layers keep a state for each sequence."""

import json
import re

import numpy as np
import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import load_file

import nybble
from fixtures.dequantize import dequantized_model
from fixtures.exporters import (
    edit_json,
    edit_tensors,
    export_compressed_tensors,
    export_modelopt,
    modelopt_recipe,
    modelopt_rules,
)
from fixtures.models import (
    LONG_IDS,
    assert_prefill_and_decode_match,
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


def load(folder, device, **options):
    return nybble.LLM(folder, device=device, activations="full", **options)


def assert_matches(folder, device, expected):
    assert_prefill_and_decode_match(load(folder, device), expected, chunkings=(0, 1, 23))


def stored_types(folder, *endings):
    tensors = load_file(folder / "model.safetensors")
    return [
        next(x.dtype for name, x in tensors.items() if name.removesuffix("_packed").endswith(end))
        for end in (f"{ending}.weight" for ending in endings)
    ]


def make_multimodal(folder):
    """Moves a Qwen3.5 text model to where the published checkpoints have it."""

    def move(names):
        return re.sub(r"\bmodel\.(?!language_model)", "model.language_model.", names)

    def move_tensors(tensors):
        for name in list(tensors):
            tensors[move(name)] = tensors.pop(name)
        tensors["model.visual.pos_embed.weight"] = torch.zeros(4, 8)
        tensors["mtp.fc.weight"] = torch.zeros(8, 16)

    edit_tensors(folder, move_tensors)
    for path in folder.glob("*config.json"):
        path.write_text(move(path.read_text()))
    text = json.loads((folder / "config.json").read_text())
    architecture = text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
    config = {
        "architectures": [architecture],
        "quantization_config": text.pop("quantization_config", None),
        "text_config": text,
    }
    (folder / "config.json").write_text(json.dumps(config))


def assert_greedy_as_transformers(folder, llm, prompts):
    model = dequantized_model(folder)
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


def unquantized(*modules):
    return [{"quantizer_name": module + "*", "enable": False} for module in modules]


@pytest.mark.parametrize(
    ("recipe", "stored"),
    [("FP8_DEFAULT_CFG", torch.float8_e4m3fn), ("NVFP4_DEFAULT_CFG", torch.uint8)],
)
def test_nemotron_from_modelopt(recipe, stored, device, tmp_path):
    left = unquantized("*conv1d", "*layers.2.", "*layers.3.")
    export_modelopt(tmp_path, "nemotron_h", modelopt_recipe(recipe, *left))
    types = stored_types(tmp_path, "0.mixer.in_proj", "experts.1.up_proj", "3.mixer.in_proj")
    assert types == [stored, stored, torch.bfloat16]
    assert_matches(tmp_path, device, logits_of(dequantized_model(tmp_path), LONG_IDS))


def test_nemotron_with_only_its_experts_in_int8(device, tmp_path):
    scheme = preset_name_to_scheme("W8A16", [r"re:.*\.experts\..*_proj"])
    scheme.weights = type(scheme.weights)(num_bits=8, strategy="channel")
    export_compressed_tensors(tmp_path, "nemotron_h", scheme)
    types = stored_types(tmp_path, "experts.1.up_proj", "shared_experts.up_proj", "in_proj")
    assert types == [torch.int32, torch.bfloat16, torch.bfloat16]
    assert_matches(tmp_path, device, logits_of(dequantized_model(tmp_path), LONG_IDS))


def test_qwen_in_mixed_precision_with_a_packed_head(device, tmp_path):
    rules = [
        *modelopt_rules("FP8_DEFAULT_CFG", "*_attn"),
        *modelopt_rules("W4A16_NVFP4_CFG", "*lm_head"),
        *unquantized("*conv1d", "*in_proj_a", "*in_proj_b"),
    ]
    export_modelopt(tmp_path, "qwen3_5_moe_text", modelopt_recipe("W4A16_NVFP4_CFG", *rules))
    types = stored_types(tmp_path, "in_proj_a", "in_proj_z", "q_proj", "1.up_proj", "lm_head")
    assert types == [torch.bfloat16, *2 * [torch.float8_e4m3fn], *2 * [torch.uint8]]
    expected = logits_of(dequantized_model(tmp_path), LONG_IDS)
    assert_matches(tmp_path, device, expected)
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
