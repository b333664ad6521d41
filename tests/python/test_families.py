"""gpt-oss, Llama 4, DeepSeek, Granite and multimodal checkpoints, in their published layouts."""

import pytest
import torch
import transformers

import nybble
from fixtures.dequantize import dequantized_model, round_to_nvfp4
from fixtures.exporters import (
    edit_json,
    edit_tensors,
    export_block_fp8,
    export_compressed_tensors,
    export_modelopt,
    export_openai_mxfp4,
    modelopt_recipe,
    modelopt_rules,
)
from fixtures.models import (
    LONG_IDS,
    assert_prefill_and_decode_match,
    logits_of,
    reference_logits,
    relative_error,
    save_tiny_model,
    tiny_model,
    usual_error,
)

NVFP4 = "NVFP4_DEFAULT_CFG"
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "kv_lora_rank": 144,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 48,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 1.5,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.707},
}
FIELDS = {
    "gpt_oss": EXPERTS | {"sliding_window": 20, "rope_parameters": YARN | {"truncate": False}},
    "llama4_text": EXPERTS
    | {
        "num_experts_per_tok": 1,
        "intermediate_size_mlp": 160,
        "attention_chunk_size": 48,
        "no_rope_layer_interval": 2,
        "floor_scale": 16,
        "attn_scale": 0.3,
    },
    "deepseek_v3": DEEPSEEK | {"q_lora_rank": 96, "n_group": 4, "topk_group": 2},
    "deepseek_v2": DEEPSEEK | {"q_lora_rank": None, "n_shared_experts": 2},
    "granitemoe": EXPERTS
    | {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.6,
        "logits_scaling": 6.0,
    },
}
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
EXPORTERS = {
    "openai-mxfp4": export_openai_mxfp4,
    "block-fp8": export_block_fp8,
    "modelopt-nvfp4": lambda folder, family, **fields: export_modelopt(
        folder, family, modelopt_recipe(NVFP4), **fields
    ),
    "modelopt-fp8": lambda folder, family, **fields: export_modelopt(
        folder, family, modelopt_recipe("FP8_DEFAULT_CFG"), **fields
    ),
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
    llm = load(tmp_path, device)
    assert exporter.split("-")[1] in " ".join(entry["format"] for entry in llm.explain()["formats"])
    assert_prefill_and_decode_match(llm, logits_of(dequantized_model(tmp_path), LONG_IDS))


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_layer_patterns_have_their_defaults(family, device, tmp_path):
    def drop_lists(config):
        config.update(no_rope_layers=[], layer_types=None, moe_layers=None)

    expected = reference_logits(save(tmp_path, family), LONG_IDS)
    edit_json(tmp_path / "config.json", drop_lists)
    assert_prefill_and_decode_match(load(tmp_path, device), expected)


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


class Fp8Cache(transformers.DynamicCache):
    def __init__(self, scales):
        super().__init__()
        self.scales = scales

    def update(self, keys, values, *args, **kwargs):
        rounded = [
            (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for x, scale in zip((keys, values), self.scales, strict=True)
        ]
        return super().update(*rounded, *args, **kwargs)


def with_kv_scales(folder, family="qwen3", **scales):
    """An FP8 checkpoint that declares an FP8 cache, and stores these scales in each layer."""

    def store(tensors):
        for layer in range(2):
            for which, scale in scales.items():
                name = f"model.layers.{layer}.self_attn.{which}_scale"
                tensors[name] = torch.tensor(scale)

    export_compressed_tensors(folder, family, "FP8_DYNAMIC", **FIELDS.get(family, {}))
    model = dequantized_model(folder)
    edit_tensors(folder, store)
    scheme = {"kv_cache_scheme": {"type": "float", "num_bits": 8}}
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(scheme))
    return model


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
    with pytest.raises(nybble.Error, match=r"layers\.0\.self_attn\.k_scale"):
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


@pytest.mark.parametrize("cache", ["bf16", "fp8"])
def test_attention_rounds_its_output_with_and_without_rotation(cache, device, tmp_path):
    amax = {0: 0.8, 1: 0.4}  # Low enough to clip. Layer 1 has no rotation.
    names = {layer: f"model.layers.{layer}.self_attn.o_proj" for layer in amax}
    rules = [{"quantizer_name": "*", "enable": False}, *modelopt_rules(NVFP4, "*o_proj")]
    export_modelopt(
        tmp_path, "llama4_text", modelopt_recipe(NVFP4, *rules), **FIELDS["llama4_text"]
    )
    scales = {f"{names[i]}.input_scale": torch.tensor(amax[i] / 2688) for i in amax}
    edit_tensors(tmp_path, lambda tensors: tensors.update(scales))

    def reference(rounded_layers):
        model = dequantized_model(tmp_path)
        for i in rounded_layers:
            model.get_submodule(names[i]).register_forward_pre_hook(
                lambda _, inputs, i=i: round_to_nvfp4(inputs[0][0], amax[i])[None]
            )
        return logits_of(model, LONG_IDS, cache=Fp8Cache((1, 1)) if cache == "fp8" else None)

    llm = load(tmp_path, device, activations="checkpoint", kv_cache_dtype=cache)
    assert "quantize" not in [op["op"] for op in llm.explain()["ops"]]
    full, expected = logits_of(dequantized_model(tmp_path), LONG_IDS), reference([0, 1])
    for chunk_tokens in (0, 1):
        found = llm.logits(LONG_IDS, chunk_tokens=chunk_tokens)
        assert usual_error(found, full) < 1.25 * usual_error(expected, full)
        for layer in amax:
            assert usual_error(found, expected) < usual_error(found, reference([layer]))
