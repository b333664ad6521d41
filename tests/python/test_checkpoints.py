"""Checkpoints from the real exporters give the logits of their dequantized weights."""

import json
import re
import subprocess
import sys

import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.numpy import load_file

import nybble
from fixtures.dequantize import dequantized_model
from fixtures.exporters import (
    export_compressed_tensors,
    export_modelopt,
    modelopt_recipe,
    modelopt_rules,
)
from fixtures.layouts import export_block_fp8
from fixtures.models import (
    FAMILIES,
    LOGITS_TOLERANCE,
    clearly_routed_ids,
    edit_json,
    edit_tensors,
    logits_of,
    reference_logits,
    relative_error,
    save_tiny_model,
    token_ids,
)

IDS = token_ids()
MODELOPT = [
    "NVFP4_DEFAULT_CFG",
    "W4A16_NVFP4_CFG",
    "W4A8_NVFP4_FP8_CFG",
    "MXFP4_DEFAULT_CFG",
    "W4A8_MXFP4_FP8_CFG",
    "MXFP8_DEFAULT_CFG",
    "FP8_DEFAULT_CFG",
    "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "INT8_WEIGHT_ONLY_CFG",
]
# These multiply a layer's input by a `pre_quant_scale`.
MODELOPT_SMOOTHED = ["INT8_SMOOTHQUANT_CFG", "INT4_AWQ_CFG", "W4A8_AWQ_BETA_CFG"]
COMPRESSED_TENSORS = [
    "NVFP4",
    "MXFP4A16",
    "MXFP8",
    "FP8",
    "FP8_DYNAMIC",
    "FP8_BLOCK",
    "W8A8",
    "W8A16",
    "W4A16",
    "W4A16_ASYM",
]


def logits(folder, device, ids=IDS, activations="full"):
    return nybble.LLM(folder, device, activations=activations, max_model_len=64).logits(ids)


def assert_matches(folder, device):
    model = dequantized_model(folder)
    ids = clearly_routed_ids(model)
    assert relative_error(logits(folder, device, ids), logits_of(model, ids)) < LOGITS_TOLERANCE


def stored_types(folder, *modules):
    tensors = {}
    edit_tensors(folder, tensors.update)
    return [tensors.get(f"{m}.weight_packed", tensors.get(f"{m}.weight")).dtype for m in modules]


@pytest.mark.parametrize("recipe", MODELOPT)
@pytest.mark.parametrize("family", FAMILIES)
def test_modelopt(family, recipe, device, tmp_path):
    assert_matches(export_modelopt(tmp_path, family, modelopt_recipe(recipe)), device)


@pytest.mark.parametrize("recipe", MODELOPT_SMOOTHED)
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_modelopt_with_smoothed_inputs(family, recipe, device, tmp_path):
    assert_matches(export_modelopt(tmp_path, family, modelopt_recipe(recipe)), device)


@pytest.mark.parametrize("preset", COMPRESSED_TENSORS)
@pytest.mark.parametrize("family", FAMILIES)
def test_compressed_tensors(family, preset, device, tmp_path):
    assert_matches(export_compressed_tensors(tmp_path, family, preset), device)


@pytest.mark.parametrize(
    ("preset", "group", "symmetric"),
    [("W4A16", 32, True), ("W4A16", 64, False), ("W8A16", 32, False)],
)
def test_other_integer_groups(preset, group, symmetric, device, tmp_path):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = type(scheme.weights)(
        num_bits=scheme.weights.num_bits, group_size=group, symmetric=symmetric
    )
    assert_matches(export_compressed_tensors(tmp_path, "qwen3_moe", scheme), device)


def test_block_fp8_as_deepseek_and_qwen_publish_it(device, tmp_path):
    assert_matches(export_block_fp8(tmp_path, "qwen3_moe"), device)


def test_shards_and_windows_line_ends(device, tmp_path):
    save_tiny_model(tmp_path, "llama", max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    expected = reference_logits(tmp_path, IDS)
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert relative_error(logits(tmp_path, device), expected) < LOGITS_TOLERANCE


@pytest.mark.parametrize("scale", ["weight_scale_2", "weight_global_scale"])
def test_fused_projections_keep_their_own_global_scales(scale, device, tmp_path):
    def spread_scales(tensors):
        factors = {"q_proj": 0.7, "k_proj": 1.3, "v_proj": 1.7, "up_proj": 2.14}
        for name in [name for name in tensors if name.endswith(scale)]:
            tensors[name] *= factors.get(name.split(".")[-2], 1)

    if scale == "weight_scale_2":
        export_modelopt(tmp_path, "llama", modelopt_recipe("NVFP4_DEFAULT_CFG"))
    else:
        export_compressed_tensors(tmp_path, "qwen3_moe", "NVFP4")
    edit_tensors(tmp_path, spread_scales)
    assert_matches(tmp_path, device)


@pytest.mark.parametrize("excluded", ["qkv", "k"])
def test_excluded_projections_load_in_16_bits(excluded, device, tmp_path):
    globs = [f"*.self_attn.{name}_proj" for name in excluded]
    rules = [{"quantizer_name": glob + ".*", "enable": False} for glob in globs]
    export_modelopt(tmp_path, "qwen3", modelopt_recipe("NVFP4_DEFAULT_CFG", *rules))
    edit_json(
        tmp_path / "hf_quant_config.json",
        lambda config: config["quantization"].update(exclude_modules=[*globs, "model.visual.*"]),
    )
    attention = "model.layers.0.self_attn."
    assert stored_types(tmp_path, attention + "k_proj", attention + "o_proj") == [
        torch.bfloat16,
        torch.uint8,
    ]
    assert_matches(tmp_path, device)


def test_an_excluded_module_that_is_stored_quantized_is_refused(tmp_path):
    export_modelopt(tmp_path, "llama", modelopt_recipe("NVFP4_DEFAULT_CFG"))
    edit_json(
        tmp_path / "hf_quant_config.json",
        lambda config: config["quantization"]["exclude_modules"].append("*.v_proj"),
    )
    with pytest.raises(nybble.Error, match=r"v_proj\.weight.*leaves it unquantized"):
        logits(tmp_path, "cpu")


def test_modelopt_mixed_precision_with_a_packed_head(device, tmp_path):
    rules = modelopt_rules("FP8_DEFAULT_CFG", "*self_attn") + modelopt_rules(
        "NVFP4_DEFAULT_CFG", "*lm_head"
    )
    export_modelopt(tmp_path, "qwen3", modelopt_recipe("NVFP4_DEFAULT_CFG", *rules))
    types = stored_types(
        tmp_path, "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.up_proj", "lm_head"
    )
    assert types == [torch.float8_e4m3fn, torch.uint8, torch.uint8]
    assert_matches(tmp_path, device)


@pytest.mark.parametrize("fp8_modules", ["re:.*self_attn.*_proj", "re:.*(gate|k)_proj"])
def test_compressed_tensors_mixed_precision(fp8_modules, device, tmp_path):
    export_compressed_tensors(
        tmp_path, "llama", preset_name_to_scheme("FP8_DYNAMIC", [fp8_modules]), "NVFP4"
    )
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["format"] == "mixed-precision"
    assert_matches(tmp_path, device)


@pytest.mark.parametrize("scale", [None, 0.0, 1e-42])
def test_an_expert_without_an_input_scale_runs_on_16_bit_activations(scale, device, tmp_path):
    def spoil(tensors):
        for name in [name for name in tensors if ".experts.5." in name and "input_scale" in name]:
            tensors.pop(name)
            if scale is not None:
                tensors[name] = torch.tensor(scale)

    export_modelopt(tmp_path, "qwen3_moe", modelopt_recipe("NVFP4_DEFAULT_CFG"), num_experts=8)
    edit_tensors(tmp_path, spoil)
    assert_matches(tmp_path, device)


def test_a_missing_input_scale_is_reported_when_it_is_needed(tmp_path, caplog):
    name = "model.layers.1.mlp.down_proj.input_scale"
    export_modelopt(tmp_path, "llama", modelopt_recipe("FP8_DEFAULT_CFG"))
    expected = logits(tmp_path, "cpu")
    declared_error = relative_error(logits(tmp_path, "cpu", activations="checkpoint"), expected)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(name))
    found = logits(tmp_path, "cpu", activations="checkpoint")
    assert f"{name} is missing" in caplog.text
    assert 0 < relative_error(found, expected) < 1.25 * declared_error


def test_a_nan_scale_is_refused_by_name(tmp_path):
    name = "model.layers.1.mlp.up_proj.weight_scale"
    export_modelopt(tmp_path, "llama", modelopt_recipe("NVFP4_DEFAULT_CFG"))
    edit_tensors(tmp_path, lambda tensors: tensors[name].view(torch.uint8)[-1].fill_(0x7F))
    with pytest.raises(nybble.Error, match=f"{name}: .*NaN"):
        logits(tmp_path, "cpu")


@pytest.mark.parametrize(
    "name", ["llama-modelopt-nvfp4-kvfp8", "llama4-modelopt-nvfp4", "qwen3-ct-nvfp4"]
)
def test_golden_checkpoints(name, device, data):
    folder = data / "golden/checkpoints" / name
    expected = load_file(f"{folder}.expected.safetensors")
    llm = nybble.LLM(folder, device, activations="full", kv_cache_dtype="bf16")
    found = llm.logits(expected["input_ids"])
    assert relative_error(found, expected["logits"]) < LOGITS_TOLERANCE


def test_loading_keeps_no_copy_of_the_file_in_memory(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 1536, "num_hidden_layers": 24}
    weights = save_tiny_model(tmp_path, "llama", **sizes) / "model.safetensors"
    script = (
        "import nybble, pathlib, sys;"
        "llm = nybble.LLM(sys.argv[1], 'cpu', 'nvfp4', threads=2, max_model_len=64);"
        "print(pathlib.Path('/proc/self/status').read_text())"
    )
    status = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    peak, final = (int(re.search(rf"{key}:\s*(\d+) kB", status)[1]) for key in ("VmHWM", "VmRSS"))
    assert (peak - final) * 1024 < 0.15 * weights.stat().st_size


def test_quantizing_at_load_reuses_its_buffers(tmp_path):
    config = {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "head_dim": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "vocab_size": 64,
        "max_position_embeddings": 64,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    script = (
        "import nybble, pathlib, sys;"
        "nybble.LLM(sys.argv[1], 'cpu', 'nvfp4', only='experts', random_weights=True, threads=1);"
        "print(pathlib.Path('/proc/self/status').read_text())"
    )
    status = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    packed_bytes = 8 * 3 * 2880 * 2880 * 9 // 16
    assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024 < packed_bytes + 100e6
