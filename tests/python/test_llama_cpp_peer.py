"""The peer is built from source, which takes minutes, so these run only where it is installed."""

import importlib.util
import json

import pytest

from fixtures.command import report_of, run_command

INSTALLED = all(map(importlib.util.find_spec, ["llama_cpp", "gguf"]))
needs_peer = pytest.mark.skipif(not INSTALLED, reason="needs llama-cpp-python and gguf")

SIZES = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "dtype": "bfloat16",
}
EXPERTS = {"num_experts_per_tok": 2}
FAMILIES = {
    "llama": {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": False},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True},
    "qwen3_moe": EXPERTS
    | {"architectures": ["Qwen3MoeForCausalLM"], "num_experts": 8, "moe_intermediate_size": 256},
    "gpt_oss": EXPERTS
    | {"architectures": ["GptOssForCausalLM"], "num_local_experts": 8, "sliding_window": 16},
}
RUN = ["--random-weights", "--device", "cpu", "--context", 20, "--steps", 2, "--batch", 2]


def write_config(folder, family):
    config = SIZES | FAMILIES[family] | {"model_type": family}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@needs_peer
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gets_a_model_of_the_same_size(family, tmp_path):
    options = ["--quantize", "nvfp4", "--llama-cpp-types", "same,q8_0"]
    report = report_of("bench", "model", write_config(tmp_path, family), *RUN, *options)
    same, wider = report["peers"]
    assert (same["name"], wider["name"]) == ("llama.cpp-nvfp4", "llama.cpp-q8_0")
    assert same["weight_bytes"] == pytest.approx(report["weight_bytes"], rel=0.02)
    assert wider["weight_bytes"] > 1.1 * same["weight_bytes"]
    assert same["decode_speed_up"] == pytest.approx(
        report["decode_tokens_per_second"] / same["decode_tokens_per_second"]
    )


@needs_peer
def test_llama_cpp_computes_the_same_layer():
    shapes = ["256x256x8x2:clamped_swiglu+bias", "256x512x8x3:relu2", "256x256x4x1"]
    options = ["--format", "mxfp4", "--tokens", "1,9", "--llama-cpp-types", "same,nvfp4,q4_k"]
    for cell in report_of("bench", "moe", *shapes, *options, "--device", "cpu")["results"]:
        errors = {peer["name"]: peer["relative_error"] for peer in cell["peers"]}
        # It rounds the inputs of both products to 8 bits.
        assert all(errors[f"llama.cpp-{type}"] < 3e-2 for type in ("mxfp4", "nvfp4", "q4_k"))


def test_a_peer_that_cannot_run_costs_only_a_note(tmp_path):
    options = ["--quantize", "nvfp4", "--llama-cpp-types", "q9", "--json"]
    result = run_command("bench", "model", write_config(tmp_path, "llama"), *RUN, *options)
    assert json.loads(result.stdout)["peers"] == []
    assert ("found 'q9'" if INSTALLED else "needs llama-cpp-python") in result.stderr
