"""gpt-oss, Llama 4 and DeepSeek in the quantized layouts that they are published in."""

import pytest
import torch

import nybble
from fixtures.dequantize import dequantized_model, round_to_nvfp4
from fixtures.families import FIELDS, Fp8Cache
from fixtures.layouts import export_block_fp8, export_openai_mxfp4
from fixtures.models import (
    LONG_IDS,
    assert_prefill_and_decode_match,
    edit_tensors,
    logits_of,
    usual_error,
)

NVFP4 = "NVFP4_DEFAULT_CFG"


def modelopt_exporter(recipe, only=None):
    def export(folder, family, **fields):
        exporters = pytest.importorskip("fixtures.exporters")
        rules = (
            [{"quantizer_name": "*", "enable": False}, *exporters.modelopt_rules(recipe, only)]
            if only
            else []
        )
        exporters.export_modelopt(
            folder, family, exporters.modelopt_recipe(recipe, *rules), **fields
        )

    return export


EXPORTERS = {
    "openai-mxfp4": export_openai_mxfp4,
    "block-fp8": export_block_fp8,
    "modelopt-nvfp4": modelopt_exporter(NVFP4),
    "modelopt-fp8": modelopt_exporter("FP8_DEFAULT_CFG"),
}


@pytest.mark.parametrize(
    ("family", "exporter"),
    [
        ("gpt_oss", "openai-mxfp4"),
        ("gpt_oss", "modelopt-nvfp4"),
        ("llama4_text", "modelopt-nvfp4"),
        ("llama4_text", "modelopt-fp8"),
        ("deepseek_v3", "block-fp8"),
        ("deepseek_v3", "modelopt-nvfp4"),
    ],
)
def test_quantized_layouts_match_their_dequantized_weights(family, exporter, device, tmp_path):
    EXPORTERS[exporter](tmp_path, family, **FIELDS[family])
    llm = nybble.LLM(tmp_path, device, activations="full")
    assert exporter.split("-")[1] in " ".join(entry["format"] for entry in llm.explain()["formats"])
    assert_prefill_and_decode_match(llm, logits_of(dequantized_model(tmp_path), LONG_IDS))


@pytest.mark.parametrize("cache", ["bf16", "fp8"])
def test_attention_rounds_its_output_with_and_without_rotation(cache, device, tmp_path):
    amax = {0: 0.8, 1: 0.4}  # Low enough to clip. Layer 1 has no rotation.
    names = {layer: f"model.layers.{layer}.self_attn.o_proj" for layer in amax}
    modelopt_exporter(NVFP4, only="*o_proj")(tmp_path, "llama4_text", **FIELDS["llama4_text"])
    scales = {f"{names[i]}.input_scale": torch.tensor(amax[i] / 2688) for i in amax}
    edit_tensors(tmp_path, lambda tensors: tensors.update(scales))

    def reference(rounded_layers):
        model = dequantized_model(tmp_path)
        for i in rounded_layers:
            model.get_submodule(names[i]).register_forward_pre_hook(
                lambda _, inputs, i=i: round_to_nvfp4(inputs[0][0], amax[i])[None]
            )
        return logits_of(model, LONG_IDS, cache=Fp8Cache((1, 1)) if cache == "fp8" else None)

    llm = nybble.LLM(tmp_path, device, activations="checkpoint", kv_cache_dtype=cache)
    assert "quantize" not in [op["op"] for op in llm.explain()["ops"]]
    full, expected = logits_of(dequantized_model(tmp_path), LONG_IDS), reference([0, 1])
    for chunk_tokens in (0, 1):
        found = llm.logits(LONG_IDS, chunk_tokens=chunk_tokens)
        assert usual_error(found, full) < 1.25 * usual_error(expected, full)
        for layer in amax:
            assert usual_error(found, expected) < usual_error(found, reference([layer]))
