"""Nemotron-H and Qwen3.5 in their published formats, from the real exporters."""

import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import load_file

from fixtures.dequantize import dequantized_model
from fixtures.exporters import (
    export_compressed_tensors,
    export_modelopt,
    modelopt_recipe,
    modelopt_rules,
)
from fixtures.hybrids import assert_matches, make_multimodal
from fixtures.models import (
    LONG_IDS,
    logits_of,
)


def stored_types(folder, *endings):
    tensors = load_file(folder / "model.safetensors")
    return [
        next(x.dtype for name, x in tensors.items() if name.removesuffix("_packed").endswith(end))
        for end in (f"{ending}.weight" for ending in endings)
    ]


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
