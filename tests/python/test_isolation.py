"""A request's result does not depend on what runs beside it."""

import numpy as np
import pytest
import torch

import nybble
from fixtures.layouts import export_block_fp8
from fixtures.models import VOCABULARY, edit_tensors

LOUD = VOCABULARY // 2  # The tokens from here on.


def make_half_the_tokens_loud(tensors):
    """They alone fill channel 0, which no layer writes and each layer's norms multiply by 64.

    So their normalised activations reach 64 * sqrt(128) = 724, where the others' stay below 7.
    """
    table = tensors["model.embed_tokens.weight"]
    table[:LOUD, 0], table[LOUD:, 0] = 0, 1e4
    for name, x in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            x.view(torch.uint8)[0] = 0
        if name.endswith("layernorm.weight"):
            x[0] = 64


@pytest.mark.parametrize("activations", ["auto", "checkpoint"])
def test_neighbours_with_far_larger_activations_change_nothing(activations, device, tmp_path):
    edit_tensors(export_block_fp8(tmp_path, "qwen3_moe"), make_half_the_tokens_loud)
    llm = nybble.LLM(tmp_path, device, activations=activations, threads=1, max_num_seqs=257)
    random = np.random.default_rng(0)

    def logprobs(others, highest_id):
        prompts = [[3, 14, 15, 92], *random.integers(highest_id, size=(others, 4)).tolist()]
        params = nybble.SamplingParams(max_tokens=2, logprobs=20, allowed_token_ids=[65])
        return llm.generate(prompts, params)[0].outputs[0].logprobs

    alone = logprobs(0, LOUD)
    for others in (3, 15, 63, 256):
        among_loud = logprobs(others, VOCABULARY)
        assert among_loud == logprobs(others, LOUD)
        tolerance = 0.01 if device == "cpu" else 0.1
        assert among_loud[0][65].logprob == pytest.approx(alone[0][65].logprob, abs=tolerance)
