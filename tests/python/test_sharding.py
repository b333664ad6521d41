"""A model split over CPU ranks gives what it gives on one. The ranks are started once."""

import functools
import json

import numpy as np
import pytest

import nybble
from fixtures.families import FIELDS
from fixtures.models import LONG_IDS, edit_tensors, relative_error, save_tiny_model, usual_error
from fixtures.ranks import needs_mpich
from nybble import _native
from nybble.options import ModelOptions
from nybble.ranks import launcher

pytestmark = needs_mpich

# Sums change their order, which now and then tips a key's rounding to bf16.
TOLERANCE = 2e-3
IDS = LONG_IDS[:70]

FOUR_HEADS = {"num_attention_heads": 4, "head_dim": 64}
MODELS = {
    "llama": {"tie_word_embeddings": True, "vocab_size": 203, "mlp_bias": True},
    "qwen2": {"num_attention_heads": 6, "num_key_value_heads": 3},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 6},
    "nemotron_h": {"n_groups": 4, "use_bias": True},
    "nemotron_h latent": {"n_groups": 4, "moe_latent_size": 64},
    "qwen3_5_text": FOUR_HEADS | {"attention_bias": True},
    "qwen3_5_moe_text": FOUR_HEADS,
    **FIELDS,
}


@pytest.fixture(scope="module", autouse=True)
def _shared_ranks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher, "ranks_for", functools.cache(launcher.ranks_for))
        yield


def load(folder, ranks=1, **options):
    options = {"activations": "full", "threads": 1} | options
    return nybble.LLM(folder, "cpu", tensor_parallel_size=ranks, **options)


def save(folder, name):
    return save_tiny_model(folder, name.split()[0], **MODELS[name])


def assert_splits_match(folder, sizes=(2, 4), **options):
    whole = load(folder, **options)
    expected = whole.logits(IDS)
    for ranks in sizes:
        for experts in (False, True) if whole.info["experts"] else (False,):
            split = load(folder, ranks, enable_expert_parallel=experts, **options)
            found, decoded = split.logits(IDS), split.logits(IDS[:4], chunk_tokens=1)
            del split
            rows = np.argsort(np.linalg.norm(found - expected, axis=1))
            if whole.info[
                "experts"
            ]:  # Where two experts nearly tie, rounding may choose the other.
                rows = rows[:-1]
            assert relative_error(found[rows], expected[rows]) < TOLERANCE, (ranks, experts)
            assert relative_error(decoded, expected[:4]) < TOLERANCE, (ranks, experts)


@pytest.mark.parametrize("name", MODELS)
def test_every_family_gives_the_logits_of_one_rank(name, tmp_path):
    assert_splits_match(save(tmp_path, name))


@pytest.mark.parametrize("quantize", ["nvfp4", "mxfp4", "fp8", "fp8-block", "int8", "int4"])
def test_weights_quantized_while_loading_keep_the_scales_of_the_whole(quantize, tmp_path):
    assert_splits_match(save(tmp_path, "qwen3_moe"), sizes=[4], quantize=quantize)


@pytest.mark.parametrize("recipe", ["NVFP4_DEFAULT_CFG", "W4A8_AWQ_BETA_CFG"])
def test_calibrated_activations_are_rounded_as_on_one_rank(recipe, tmp_path):
    exporters = pytest.importorskip("fixtures.exporters")
    folder = exporters.export_modelopt(tmp_path, "llama", exporters.modelopt_recipe(recipe))
    expected, found = (load(folder, n, activations="checkpoint").logits(IDS) for n in (1, 4))
    assert usual_error(found, expected) < TOLERANCE


def test_heads_that_end_inside_a_block_stay_whole(tmp_path, caplog):
    assert_splits_match(save(tmp_path, "deepseek_v3"), sizes=[4], quantize="mxfp4")
    assert "every rank holds all of" in caplog.text
    assert "layers.0.self_attn.o_proj" in caplog.text


def test_requests_get_the_answers_of_one_rank(tmp_path):
    folder = save(tmp_path, "nemotron_h")
    params = nybble.SamplingParams(
        temperature=0.8,
        seed=3,
        max_tokens=6,
        ignore_eos=True,
        frequency_penalty=1,
        allowed_token_ids=list(range(50, 150)),
        logprobs=2,
    )
    prompts = [IDS, IDS[:66], IDS[5:9]]
    expected, found = (load(folder, ranks).generate(prompts, params) for ranks in (1, 2))
    assert found[1].num_cached_tokens == 64
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
        assert ours.outputs[0].cumulative_logprob == pytest.approx(
            theirs.outputs[0].cumulative_logprob, abs=0.02
        )


def test_a_fault_in_the_slice_of_one_rank_is_reported(tmp_path):
    folder = save(tmp_path, "qwen3")
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"][-1].fill_(float("nan")))
    with pytest.raises(nybble.Error, match=r"^rank 1: lm_head\.weight: expected finite"):
        load(folder, 2)


def test_an_interrupted_load_frees_the_ranks(tmp_path):
    def interrupt(_done, _total):
        raise KeyboardInterrupt

    folder = save(tmp_path, "qwen3")
    options = ModelOptions(device="cpu", tensor_parallel_size=2).to_native()
    with pytest.raises(KeyboardInterrupt):
        _native.LLM(str(folder), options, interrupt)
    held = load(folder, 2)
    with pytest.raises(nybble.Error, match="already hold a model"):
        load(folder, 2)
    assert relative_error(held.logits(IDS), load(folder).logits(IDS)) < TOLERANCE


def explain(folder, **options):
    return _native.explain_model(str(folder), ModelOptions(**options).to_native(), 1, "h100")


def test_explain_counts_what_is_exchanged(tmp_path):
    report = explain(save(tmp_path, "deepseek_v3"), tensor_parallel_size=4)
    sums = 1 + 2 * 2  # The embedding, and two in each layer: a shared expert needs none of its own.
    assert (report["ranks"], report["collectives"]) == (4, sums + 1)
    assert report["exchanged_bytes_per_token"] == (2 * sums * 128 * 2 + 200 * 4) * 3 // 4
    json.dumps(report)


@pytest.mark.parametrize("experts", [False, True])
@pytest.mark.parametrize(
    "name", ["DeepSeek-V3.1-NVFP4", "NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4", "Qwen3-30B-A3B-FP8"]
)
def test_a_rank_holds_little_more_than_its_share(name, experts, data):
    folder = data / "model-configs" / name
    share = explain(folder, tensor_parallel_size=8, enable_expert_parallel=experts)
    assert share["weight_bytes"] <= 1.15 / 8 * explain(folder)["weight_bytes"]
