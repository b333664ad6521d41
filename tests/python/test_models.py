"""Each family and config variant against transformers, on tiny random models."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import nybble
from fixtures.models import (
    FAMILIES,
    LONG_IDS,
    assert_prefill_and_decode_match,
    edit_json,
    edit_tensors,
    logits_of,
    reference_logits,
    save_tiny_model,
    tiny_model,
    token_ids,
)

SLIDING = {"use_sliding_window": True, "sliding_window": 20}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def rope(**fields):
    return {"rope_parameters": {"rope_theta": 500.0} | fields}


VARIANTS = {family: (family, {}) for family in FAMILIES} | {
    "fp16": ("llama", {"dtype": torch.float16}),
    "fp32": ("qwen3_moe", {"dtype": torch.float32}),
    "sharded": ("qwen3_moe", {"max_shard_size": "200KB"}),
    "tied": ("qwen3", {"tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen3-biases": ("qwen3", {"attention_bias": True}),
    "one-kv-head": ("llama", {"num_key_value_heads": 1, "head_dim": 64}),
    "odd-widths": ("qwen3", {"hidden_size": 72, "intermediate_size": 100, "vocab_size": 203}),
    "gelu": ("llama", {"hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 0.01}),
    "rope-linear": ("llama", rope(rope_type="linear", factor=4.0)),
    "rope-llama3": ("llama", rope(**LLAMA3)),
    "rope-yarn": ("qwen2", rope(**YARN)),
    "rope-yarn-untruncated": ("qwen3", rope(**YARN, truncate=False, beta_fast=4.0, beta_slow=2.0)),
    "rope-yarn-mscale": ("qwen3", rope(**YARN, mscale=0.5, mscale_all_dim=2.0)),
    "rope-yarn-gain": ("qwen3", rope(**YARN, attention_factor=0.8)),
    "window-layers": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "layer-types": ("qwen3", SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}),
    "moe-window": ("qwen3_moe", SLIDING),
    "moe-unnormalised": ("qwen3_moe", {"norm_topk_prob": False}),
    "moe-dense-layer": ("qwen3_moe", {"mlp_only_layers": [1]}),
    "moe-sparse-step": ("qwen3_moe", {"decoder_sparse_step": 2}),
}


def load(folder, device, **options):
    return nybble.LLM(folder, device=device, activations="full", **options)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(variant, device, tmp_path):
    family, fields = VARIANTS[variant]
    save_tiny_model(tmp_path, family, **fields)
    assert_prefill_and_decode_match(load(tmp_path, device), reference_logits(tmp_path, LONG_IDS))


@pytest.mark.parametrize("variant", ["rope-llama3", "rope-yarn", "window-layers", "qwen3_moe"])
def test_configs_from_before_transformers_5_mean_the_same(variant, device, tmp_path):
    def make_old(config):
        scaling = config.pop("rope_parameters")
        config["rope_theta"] = scaling.pop("rope_theta")
        scaling["type"] = scaling.pop("rope_type")
        config["rope_scaling"] = None if scaling["type"] == "default" else scaling
        config.pop("layer_types", None)
        if "num_local_experts" in config:
            config["num_experts"] = config.pop("num_local_experts")

    family, fields = VARIANTS[variant]
    expected = reference_logits(save_tiny_model(tmp_path, family, **fields), LONG_IDS)
    edit_json(tmp_path / "config.json", make_old)
    assert_prefill_and_decode_match(load(tmp_path, device), expected)


def test_stacked_experts_load(device, tmp_path):
    model = tiny_model("qwen3_moe")
    model.config.save_pretrained(tmp_path)
    assert "model.layers.0.mlp.experts.gate_up_proj" in model.state_dict()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert_prefill_and_decode_match(load(tmp_path, device), logits_of(model.float(), LONG_IDS))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_answers_as_transformers_does_each_prompt_alone(family, device, tmp_path):
    llm = load(save_tiny_model(tmp_path, family), device, max_num_batched_tokens=40)
    prompts = [token_ids(length, seed=length) for length in (1, 70, 5, 130, 64)]
    greedy = nybble.SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    shortfalls = []
    for prompt, result in zip(prompts, llm.generate(prompts, greedy), strict=True):
        answer = result.outputs[0].token_ids
        logits = reference_logits(tmp_path, prompt + answer)[len(prompt) - 1 : -1]
        shortfalls += list(logits.max(axis=1) - logits[range(12), answer])
    # The logits' deviation is 1. As above, a token or two may meet another expert.
    assert np.quantile(shortfalls, 0.95 if llm.info["experts"] else 1) < 0.1


def test_non_finite_logits_fail_that_request_alone(device, tmp_path):
    def overflow_on_token_7(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][7, 0] = 1
        tensors["model.layers.0.input_layernorm.weight"][0] = 3e38

    edit_tensors(save_tiny_model(tmp_path, "llama"), overflow_on_token_7)
    llm = load(tmp_path, device)
    params = nybble.SamplingParams(temperature=0, max_tokens=8, stop_token_ids=[7])
    alone = llm.generate([3, 4], params)[0].outputs[0].token_ids

    stream = llm.stream([3, 4], params)
    among = list(next(stream).token_ids)
    with pytest.raises(nybble.Error, match="not finite"):
        llm.generate([7, 5], params)
    among += [token for piece in stream for token in piece.token_ids]
    assert among == alone
    assert llm.generate([3, 4], params)[0].outputs[0].token_ids == alone


def test_a_tensor_that_contradicts_the_config_is_named(tmp_path):
    edit_json(
        save_tiny_model(tmp_path, "llama") / "config.json",
        lambda c: c.update(intermediate_size=512),
    )
    with pytest.raises(nybble.Error, match=r"layers\.0\.mlp\.gate_proj.*512.*256"):
        load(tmp_path, "cpu")


@pytest.mark.parametrize("trained", [False, True])
def test_a_tied_head_that_is_stored_counts_only_if_it_differs(trained, tmp_path):
    def copy_table(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    save_tiny_model(tmp_path, "llama")
    if not trained:
        edit_tensors(tmp_path, copy_table)
    expected = reference_logits(tmp_path, LONG_IDS)
    untied_bytes = load(tmp_path, "cpu").explain()["weight_bytes"]
    edit_json(tmp_path / "config.json", lambda config: config.update(tie_word_embeddings=True))
    llm = load(tmp_path, "cpu")
    assert_prefill_and_decode_match(llm, expected)
    assert (llm.explain()["weight_bytes"] == untied_bytes) == trained


@pytest.mark.parametrize(
    ("fields", "unused"),
    [
        ({}, None),
        ({"attention_bias": False}, "layers.0.self_attn.k_proj.bias"),
        ({"num_hidden_layers": 1}, "layers.1.input_layernorm.weight"),
        ({"num_hidden_layers": 1, "num_nextn_predict_layers": 1}, None),
    ],
)
def test_tensors_that_the_config_leaves_out_are_reported(fields, unused, tmp_path, caplog):
    save_tiny_model(tmp_path, "llama", attention_bias=True)
    edit_json(tmp_path / "config.json", lambda config: config.update(fields))
    load(tmp_path, "cpu")
    assert unused in caplog.text if unused else "no place" not in caplog.text
