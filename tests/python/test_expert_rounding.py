"""Experts in ModelOpt's W4A4 form, with their activations left alone or rounded as declared."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import nybble
from fixtures.dequantize import dequantized_model, round_to_nvfp4
from fixtures.models import LOGITS_TOLERANCE, logits_of, save_tiny_model, token_ids, usual_error

IDS = token_ids(60)
EXPERTS = "model.layers.0.mlp.experts"
# Calibrated maxima, low enough to clip. Each expert has a share of them, and the last has it all.
INPUT_AMAX, INNER_AMAX = 2.5, 1.5


def write_model(folder, fifth_scale="calibrated"):
    """Its attention adds nothing, so that the CPU's only roundings are the declared ones."""
    save_tiny_model(folder, "qwen3_moe", num_hidden_layers=1, num_experts=8)
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.0.self_attn.o_proj.weight"].zero_()
    for module in [name.removesuffix(".weight") for name in tensors if name.startswith(EXPERTS)]:
        q, expert = (
            nybble.quantize(tensors[f"{module}.weight"], "nvfp4"),
            int(module.split(".")[-2]),
        )
        tensors[f"{module}.weight"] = q.codes
        tensors[f"{module}.weight_scale"] = q.scales.view(torch.float8_e4m3fn)
        tensors[f"{module}.weight_scale_2"] = torch.tensor(float(q.global_scale))
        amax = (INNER_AMAX if "down" in module else INPUT_AMAX) * (expert + 1) / 8
        scale = fifth_scale if expert == 5 and fifth_scale != "calibrated" else amax / 2688
        if scale is not None:
            tensors[f"{module}.input_scale"] = torch.tensor(scale)
    save_file(tensors, folder / "model.safetensors")
    settings = {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "*self_attn*", "*mlp.gate"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return folder


def rounded_logits(folder, input_amax, inner_amax):
    model = dequantized_model(folder)
    stacks = model.get_submodule(EXPERTS)

    def forward(x, chosen, shares):
        x, y = round_to_nvfp4(x, input_amax), 0
        for rank in range(chosen.shape[1]):
            experts = chosen[:, rank]
            gate, up = (stacks.gate_up_proj[experts] @ x[..., None])[..., 0].chunk(2, -1)
            inner = round_to_nvfp4(torch.nn.functional.silu(gate) * up, inner_amax)
            y += shares[:, [rank]] * (stacks.down_proj[experts] @ inner[..., None])[..., 0]
        return y

    stacks.forward = forward
    return logits_of(model, IDS)


def assert_rounded(folder, device, input_amax, inner_amax):
    found = nybble.LLM(folder, device=device, activations="checkpoint").logits(IDS)
    expected = rounded_logits(folder, input_amax, inner_amax)
    effect = usual_error(logits_of(dequantized_model(folder), IDS), expected)
    assert effect > 0.1
    # Values that were held in bf16 first often tip to the next code.
    assert usual_error(found, expected) < (1e-4 if device == "cpu" else 2 / 3 * effect)


def test_experts_share_the_largest_of_their_input_scales(device, tmp_path, caplog):
    assert_rounded(write_model(tmp_path), device, INPUT_AMAX, INNER_AMAX)
    assert "input_scale" not in caplog.text


@pytest.mark.parametrize("scale", [None, 0.0, 1e-42])
def test_an_unusable_input_scale_matters_only_if_it_is_needed(scale, device, tmp_path, caplog):
    folder = write_model(tmp_path, scale)
    found = nybble.LLM(folder, device=device, activations="full").logits(IDS)
    assert usual_error(found, logits_of(dequantized_model(folder), IDS)) < LOGITS_TOLERANCE
    assert "input_scale" not in caplog.text

    assert_rounded(folder, device, None, None)
    assert f"{EXPERTS}.5.down_proj.input_scale is" in caplog.text
    assert "by its own largest value" in caplog.text
