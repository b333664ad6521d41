"""gpt-oss, Llama 4, DeepSeek, Granite and multimodal checkpoints; the FP8 KV cache."""

import json

import pytest
import torch
import transformers

import nybble
from fixtures.families import FIELDS, YARN, Fp8Cache
from fixtures.models import (
    LONG_IDS,
    assert_prefill_and_decode_match,
    edit_json,
    edit_tensors,
    logits_of,
    reference_logits,
    relative_error,
    save_tiny_model,
    tiny_model,
)

VARIANTS = {family: (family, {}) for family in FIELDS} | {
    "llama4-dense-layer": ("llama4_text", {"interleave_moe_layer_step": 2, "use_qk_norm": False}),
    "llama4-rope-gain": ("llama4_text", {"rope_parameters": YARN}),
    "deepseek-halves": ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False}),
    "deepseek-groups": (
        "deepseek_v2",
        {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 1},
    ),
    "deepseek-published-heads": ("deepseek_v2", {"kv_lora_rank": 512, "qk_rope_head_dim": 64}),
}


def load(folder, device, **options):
    return nybble.LLM(folder, device, **{"activations": "full"} | options)


def save(folder, family, **overrides):
    return save_tiny_model(folder, family, **FIELDS[family] | overrides)


def rename(folder, new_name):
    def edit(tensors):
        renamed = {new_name(name): tensors.pop(name) for name in list(tensors)}
        tensors.update(renamed)

    edit_tensors(folder, edit)


def nest_config(folder, architecture, model_type):
    def edit(config):
        text = {name: config.pop(name) for name in list(config)}
        config.update(architectures=[architecture], model_type=model_type, text_config=text)

    edit_json(folder / "config.json", edit)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(variant, device, tmp_path):
    family, fields = VARIANTS[variant]
    expected = reference_logits(save(tmp_path, family, **fields), LONG_IDS)
    assert_prefill_and_decode_match(load(tmp_path, device), expected)


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_layer_patterns_have_their_defaults(family, device, tmp_path):
    def drop_lists(config):
        config.update(no_rope_layers=[], layer_types=None, moe_layers=None)

    expected = reference_logits(save(tmp_path, family), LONG_IDS)
    edit_json(tmp_path / "config.json", drop_lists)
    assert_prefill_and_decode_match(load(tmp_path, device), expected)


@pytest.mark.parametrize("missing", [True, False])
def test_a_missing_chunk_size_is_the_default_and_a_null_one_is_none(missing, tmp_path):
    def edit(config):
        config.update(layer_types=None, attention_chunk_size=None)
        if missing:
            del config["attention_chunk_size"]

    def last_logits(first_token):
        return llm.logits([first_token] + [5] * 8191 + [7])[-1]

    small = {"hidden_size": 16, "head_dim": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    save(tmp_path, "llama4_text", max_position_embeddings=9000, **small)
    edit_json(tmp_path / "config.json", edit)
    llm = load(tmp_path, "cpu")
    assert (last_logits(3) == last_logits(4)).all() == missing


def test_scout_loads_as_text_with_its_experts_stored_one_by_one(device, tmp_path, caplog):
    def unstack(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            block, _, stack = name.rpartition(".")
            parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
            for expert, matrix in enumerate(tensors.pop(name)):
                for part, rows in zip(parts, matrix.T.chunk(len(parts)), strict=True):
                    tensors[f"{block}.{expert}.{part}.weight"] = rows.contiguous()

    expected = reference_logits(save(tmp_path, "llama4_text"), LONG_IDS)
    edit_tensors(tmp_path, unstack)
    rename(tmp_path, lambda name: "language_model." + name)
    edit_tensors(tmp_path, lambda tensors: tensors.update({"vision_model.x": torch.ones(3)}))
    nest_config(tmp_path, "Llama4ForConditionalGeneration", "llama4")
    assert_prefill_and_decode_match(load(tmp_path, device), expected)
    assert "only its text model is loaded" in caplog.text


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_qwen3_vl_loads_as_text(family, device, tmp_path):
    def published(tensors):
        tensors.clear()
        for name, x in model.state_dict().items():
            name = name.replace("model.", "model.language_model.")
            tensors[name] = x.mT.contiguous() if x.ndim == 3 else x

    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, published)
    sections = {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
    edit_json(tmp_path / "config.json", lambda config: config["rope_parameters"].update(sections))
    kind = "Moe" * family.endswith("moe")
    nest_config(tmp_path, f"Qwen3VL{kind}ForConditionalGeneration", "qwen3_vl")
    assert_prefill_and_decode_match(load(tmp_path, device), logits_of(model.float(), LONG_IDS))


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("gpt_oss", "swiglu_limit", 5.0),
        ("gpt_oss", "layer_types", ["chunked_attention"] * 2),
        ("gpt_oss", "attention_chunk_size", 64),
        ("llama4_text", "no_rope_layers", [1]),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "attention_bias", True),
        ("deepseek_v2", "topk_method", "noaux_tc"),
        ("deepseek_v2", "norm_topk_prob", True),
    ],
)
def test_settings_that_are_not_implemented_are_refused(family, field, value, tmp_path):
    edit_json(save(tmp_path, family) / "config.json", lambda config: config.update({field: value}))
    with pytest.raises(nybble.Error, match=field):
        load(tmp_path, "cpu")


def with_kv_scales(folder, **scales):
    """A checkpoint that declares an FP8 cache, and stores these scales in each layer."""
    model = tiny_model("qwen3")
    model.save_pretrained(folder)
    stored = {
        f"model.layers.{layer}.self_attn.{which}_proj.{which}_scale": torch.tensor(scale)
        for layer in range(2)
        for which, scale in scales.items()
    }
    edit_tensors(folder, lambda tensors: tensors.update(stored))
    declared = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(declared))
    return model.float()


@pytest.mark.parametrize(
    ("stored", "dtype", "used", "warning"),
    [
        ({"k": 0.05, "v": 0.08}, "auto", (0.05, 0.08), None),
        ({"k": 0.05, "v": 0.002}, "auto", (0.05, 0.002), None),  # The values saturate.
        ({"k": 0.05, "v": 0.002}, "bf16", None, None),
        ({"v": 0.002}, "fp8", (1, 0.002), "no FP8 k_scale of model.layers.0.self_attn; each"),
        ({"v": 0.002}, "auto", None, "keep their KV cache in bf16"),
        ({}, "fp8", (1, 1), "missing scale of the KV cache is 1"),
    ],
)
def test_the_fp8_cache_uses_the_stored_scales(
    stored, dtype, used, warning, device, tmp_path, caplog
):
    model = with_kv_scales(tmp_path, **stored)
    llm = load(tmp_path, device, kv_cache_dtype=dtype)
    assert warning in caplog.text if warning else "KV cache" not in caplog.text
    assert llm.explain()["kv_bytes_per_token"] == (256 if used else 512)
    full = logits_of(model, LONG_IDS)
    if used is None:
        assert_prefill_and_decode_match(llm, full)
        return
    expected = logits_of(model, LONG_IDS, cache=Fp8Cache(used))
    for chunk_tokens in (0, 1):
        found = llm.logits(LONG_IDS, chunk_tokens=chunk_tokens)
        assert relative_error(found, full) < 1.25 * relative_error(expected, full)
        assert relative_error(found, expected) < relative_error(found, full)


@pytest.mark.parametrize("scale", [float("nan"), float("inf"), [0.05, 0.06]])
def test_unusable_kv_scales_are_refused(scale, tmp_path):
    with_kv_scales(tmp_path, k=scale, v=0.08)
    with pytest.raises(nybble.Error, match=r"layers\.0\.self_attn\.k_proj\.k_scale"):
        load(tmp_path, "cpu")


@pytest.mark.parametrize(("dtype", "element_bytes"), [("bf16", 2), ("fp8", 1)])
def test_the_latent_cache_holds_one_vector_a_token(dtype, element_bytes, device, tmp_path):
    save(tmp_path, "deepseek_v2", first_k_dense_replace=2)
    llm = load(tmp_path, device, kv_cache_dtype=dtype)
    assert llm.explain()["kv_bytes_per_token"] == 2 * (144 + 16) * element_bytes
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    full = logits_of(model, LONG_IDS)
    rounded = logits_of(model, LONG_IDS, cache=Fp8Cache((1, 1)))
    assert relative_error(llm.logits(LONG_IDS), full) < 1.25 * relative_error(rounded, full)
