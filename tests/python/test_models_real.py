"""Small published models, from the Hub or its cache."""

import pytest

import nybble
from fixtures.command import run_command
from fixtures.models import LOGITS_TOLERANCE, reference_logits, relative_error
from fixtures.published import MODEL, download

MOE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
FORMATS = ["nvfp4", "mxfp4", "mxfp8", "fp8", "fp8-channel", "fp8-block", "int8", "int4"]
TEXT = (
    "A lighthouse keeper climbed the stairs each evening to trim the wick and wind the clockwork."
    " Ships passing the reef counted the seconds between flashes, and so knew where they were."
)


def answer_of(llm):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    greedy = nybble.SamplingParams(temperature=0, max_tokens=12)
    return llm.chat(question, greedy)[0].outputs[0].text


@pytest.fixture(scope="module")
def folder():
    return download(MODEL)


def test_unquantized_logits_match_transformers(folder, device):
    llm = nybble.LLM(folder, device=device)
    ids = llm.tokenizer.encode(TEXT + " " + TEXT)
    expected = reference_logits(folder, ids)
    for chunk_tokens in (0, 1):
        found = llm.logits(ids, chunk_tokens=chunk_tokens)
        assert relative_error(found, expected) < LOGITS_TOLERANCE


@pytest.mark.parametrize("format", FORMATS)
def test_it_answers_sensibly_in_every_format(folder, device, format):
    llm = nybble.LLM(folder, device=device, quantize=format)
    assert format in [entry["format"] for entry in llm.explain()["formats"]]
    assert "The capital of France is Paris" in answer_of(llm)


def test_the_commands_defaults_bring_an_answer_to_its_end(folder):
    question = "What is the capital of France?"
    result = run_command("run", folder, question, "--quantize", "nvfp4", "--device", "cpu")
    assert result.stdout.startswith("The capital of France is Paris")
    assert "cut off" not in result.stderr


def test_a_trained_mixture_of_experts_matches_transformers_and_answers(device):
    folder = download(MOE_MODEL)
    llm = nybble.LLM(folder, device=device)
    ids = llm.tokenizer.encode(TEXT)
    assert relative_error(llm.logits(ids), reference_logits(folder, ids)) < LOGITS_TOLERANCE
    assert "Paris" in answer_of(llm)
