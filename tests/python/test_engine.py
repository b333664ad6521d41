"""Sampling, the prefix cache and the step loop, on small models with random weights.

The reference is `LLM.logits` of the whole sequence, which uses no cached prefix and no sampler.
"""

import json
import select
from collections import Counter

import numpy as np
import pytest

import nybble
from nybble import SamplingParams, _native

VOCABULARY = 200
DENSE = {
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 4096,
}
WINDOWED = DENSE | {
    "use_sliding_window": True,
    "sliding_window": 1024,
    "layer_types": ["sliding_attention", "full_attention"],
}
MAMBA = DENSE | {
    "architectures": ["NemotronHForCausalLM"],
    "num_hidden_layers": 3,
    "hybrid_override_pattern": "M*-",
    "layer_norm_epsilon": 1e-5,
    "mamba_num_heads": 2,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 1,
    "conv_kernel": 4,
}


@pytest.fixture
def load(tmp_path, device):
    def load(config=DENSE, generation_config=None, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "generation_config.json").write_text(json.dumps(generation_config or {}))
        options.setdefault("activations", "full")
        return nybble.LLM(tmp_path, device, threads=1, random_weights=True, **options)

    return load


@pytest.fixture
def tolerance(device):
    """On logits whose deviation is 1."""
    return 0.01 if device == "cpu" else 0.1


def ids(length, seed):
    return np.random.default_rng(seed).integers(VOCABULARY, size=length).tolist()


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def answer_logits(llm, result):
    tokens = result.outputs[0].token_ids
    return llm.logits(result.prompt_token_ids + tokens[:-1])[-len(tokens) :]


def assert_greedy(llm, result, params, tolerance):
    """Each token is the best under vLLM's rules for biases, penalties and masks."""
    tokens = result.outputs[0].token_ids
    repetition = params.repetition_penalty or llm.info["defaults"]["repetition_penalty"]
    for step, logits in enumerate(answer_logits(llm, result)):
        for token, bias in params.logit_bias.items():
            logits[token] += bias
        seen = list({*result.prompt_token_ids, *tokens[:step]})
        logits[seen] *= np.where(logits[seen] > 0, 1 / repetition, repetition)
        for token, uses in Counter(tokens[:step]).items():
            logits[token] -= params.presence_penalty + uses * params.frequency_penalty
        if step < params.min_tokens:
            logits[params.stop_token_ids] = -np.inf
        allowed = params.allowed_token_ids or range(VOCABULARY)
        assert tokens[step] in allowed
        assert logits[tokens[step]] >= logits[allowed].max() - tolerance, step


def assert_logprobs(entries, tokens, logits, count, tolerance):
    for entry, token, expected in zip(entries, tokens, log_softmax(logits), strict=True):
        assert next(iter(entry)) == token
        assert len(entry) in (count, count + 1)
        ranked = np.sort(expected)[::-1]
        for other, found in entry.items():
            assert found.logprob == pytest.approx(expected[other], abs=tolerance)
            assert found.logprob == pytest.approx(ranked[found.rank - 1], abs=tolerance)


def assert_agrees_with_a_cold_run(llm, results, tolerance):
    for result in results:
        output = result.outputs[0]
        assert_logprobs(
            output.logprobs, output.token_ids, answer_logits(llm, result), 20, tolerance
        )


def test_each_request_of_a_batch_gets_its_own_adjustments(load, tolerance):
    llm = load(generation_config={"repetition_penalty": 1.5})
    settings = [
        {},
        {"repetition_penalty": 1},
        {"repetition_penalty": 0.5, "frequency_penalty": 0.5},
        {"presence_penalty": 2, "logit_bias": {3: 4, "5": 4.5}},
        {"repetition_penalty": 1, "frequency_penalty": 2, "allowed_token_ids": [1, 33, 199]},
        {"logit_bias": {7: 100}, "stop_token_ids": [7], "min_tokens": 9},
    ]
    params = [SamplingParams(max_tokens=30, **fields) for fields in settings]
    results = llm.generate([ids(40, seed) for seed in range(len(params))], params)
    assert [len(result.outputs[0].token_ids) for result in results] == [30] * 5 + [10]
    for result, its_params in zip(results, params, strict=True):
        assert_greedy(llm, result, its_params, tolerance)


def test_preempted_requests_keep_their_tokens_and_penalties(load, tolerance):
    llm = load(kv_cache_tokens=1024)
    params = SamplingParams(max_tokens=400, frequency_penalty=1)
    results = llm.generate([ids(100, seed) for seed in range(8)], params)
    stats = llm.engine.stats()
    assert stats.preemptions > 0
    assert (stats.running, stats.waiting, stats.cache_usage) == (0, 0, 0)
    for result in results:
        assert len(result.outputs[0].token_ids) == 400
        assert_greedy(llm, result, params, tolerance)


def test_logprobs_cover_the_whole_prompt_though_it_is_cached(load, tolerance):
    llm = load(max_num_seqs=4)
    prompt = ids(300, 0)
    llm.generate(prompt)
    params = SamplingParams(temperature=2, logit_bias={0: 3}, logprobs=5, prompt_logprobs=2)
    result, _ = llm.generate([prompt, ids(9, 1)], [params, SamplingParams()])
    output = result.outputs[0]
    assert result.prompt_logprobs[0] is None
    assert_logprobs(result.prompt_logprobs[1:], prompt[1:], llm.logits(prompt)[:-1], 2, tolerance)
    assert_logprobs(output.logprobs, output.token_ids, answer_logits(llm, result), 5, tolerance)
    own = [next(iter(entry.values())).logprob for entry in output.logprobs]
    assert output.cumulative_logprob == pytest.approx(sum(own))


def test_prefixes_are_shared_within_a_salt_unless_caching_is_off(load):
    def cached(llm, salt):
        prompt = {"prompt_token_ids": ids(150, 0), "cache_salt": salt}
        return llm.generate(prompt)[0].num_cached_tokens

    llm = load()
    assert [cached(llm, salt) for salt in (None, None, "a", "a")] == [0, 128, 0, 128]
    llm = load(enable_prefix_caching=False)
    assert [cached(llm, None) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("shared", [1500, 1600])
def test_a_recurrent_model_reuses_most_of_a_shared_prefix(load, tolerance, shared):
    llm = load(MAMBA, max_num_seqs=2)
    params = SamplingParams(max_tokens=3, logprobs=20)
    results = [llm.generate(ids(shared, 9) + ids(2200 - shared, i), params)[0] for i in range(3)]
    assert [result.num_cached_tokens for result in results] == [0, 1024, shared // 64 * 64]
    assert_agrees_with_a_cold_run(llm, results[1:], tolerance)


def test_a_windowed_model_reuses_a_prompt_whose_end_was_edited(load, tolerance):
    llm = load(WINDOWED, max_num_seqs=1)
    params = SamplingParams(max_tokens=3, logprobs=20)
    results = [llm.generate(ids(2970, 9) + ids(30, i), params)[0] for i in range(2)]
    assert results[1].num_cached_tokens == 2944
    assert_agrees_with_a_cold_run(llm, results[1:], tolerance)


@pytest.mark.parametrize("config", [DENSE, WINDOWED | {"sliding_window": 70}, MAMBA])
def test_a_request_evicted_in_mid_prompt_matches_a_cold_run(load, tolerance, config):
    llm = load(config, kv_cache_tokens=768, max_num_seqs=2, max_num_batched_tokens=8)
    params = [SamplingParams(max_tokens=count, logprobs=20) for count in (75, 5)]
    results = llm.generate([ids(60, 1), ids(630, 2)], params)
    assert llm.engine.stats().preemptions > 0
    assert_agrees_with_a_cold_run(llm, results, tolerance)


def take(loop):
    """The loop's next tokens."""
    while True:
        assert select.select([loop], [], [], 30)[0]
        if tokens := loop.take()[0]:
            return tokens


def test_a_masked_request_gets_what_it_allows_and_delays_no_other(load):
    llm = load()
    loop = _native.StepLoop(llm.engine)
    masked = llm.submit([1, 2], SamplingParams(max_tokens=None), masked=True)
    other = llm.submit([3], SamplingParams(max_tokens=5))
    received = []
    while len(received) < 5:
        received += [new.request for new in take(loop)]
    assert received == [other] * 5
    for token in (199, 0, 64):
        llm.engine.allow_tokens(masked, (1 << token).to_bytes(token // 8 + 1, "little"))
        assert [new.token for new in take(loop)] == [token]
    llm.engine.allow_tokens(masked, b"")
    assert [new.finish_reason for new in take(loop)] == ["error"]


def test_a_failed_step_ends_the_loop_and_refuses_new_requests(load):
    llm = load()
    loop = _native.StepLoop(llm.engine)
    llm.submit([1], SamplingParams(max_tokens=None))
    take(loop)
    llm.engine.inject_failure("out of luck")
    with pytest.raises(nybble.Error, match="out of luck"):
        list(iter(lambda: take(loop), None))
    with pytest.raises(nybble.Error, match="out of luck"):
        llm.submit([1], SamplingParams())
