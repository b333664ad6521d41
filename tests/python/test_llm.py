"""The LLM class, on a model whose answers are known."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import nybble
from fixtures.scripted import ANSWER, BOS, CONTEXT, END_OF_TURN, EOS, VOCABULARY, write_model
from nybble import SamplingParams

QUESTION = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm(tmp_path_factory, device):
    return nybble.LLM(write_model(tmp_path_factory.mktemp("model")), device)


def answer(llm, prompt=":", **params):
    (result,) = llm.generate(prompt, SamplingParams(**params))
    return result.outputs[0]


def test_generate_returns_vllms_classes(llm):
    (result,) = llm.generate("Say:")
    assert (result.prompt, result.prompt_token_ids) == ("Say:", [BOS, *b"Say:"])
    assert result.outputs == [
        nybble.CompletionOutput(0, ANSWER, [*ANSWER.encode(), END_OF_TURN], "stop")
    ]


def test_prompts_are_text_or_ids_and_keep_their_order(llm):
    prompts = ["H", [ord("i")], {"prompt_token_ids": np.array([ord("]")])}, {"prompt": "~"}]
    results = llm.generate(prompts, [SamplingParams(max_tokens=n) for n in (1, 1, 2, 3)])
    assert [result.outputs[0].text for result in results] == ["i", " ", "Hi", "~~~"]
    assert results[1].prompt_token_ids == [ord("i")]
    assert answer(llm, [BOS, ord(":")]).text == ANSWER
    assert llm.generate([]) == []


def test_chat_has_exactly_one_bos(llm):
    for result in [*llm.chat(QUESTION), *llm.chat([QUESTION, QUESTION])]:
        assert result.prompt == "<s>user=Hi<|end|>assistant:"
        assert result.prompt_token_ids == [BOS, *b"user=Hi", END_OF_TURN, *b"assistant:"]
        assert result.outputs[0].text == ANSWER


def test_each_way_to_stop_gives_its_reason(llm):
    def ending(**params):
        output = answer(llm, **params)
        return output.text, output.finish_reason, output.stop_reason

    assert ending(max_tokens=8) == ("[b]Hi \ufffd", "length", None)
    assert ending(stop="i 😀") == ("[b]H", "stop", "i 😀")
    assert ending(stop=["!?"]) == (ANSWER, "stop", None)
    assert ending(stop="H", min_tokens=4) == (ANSWER, "stop", None)
    assert ending(stop_token_ids=[ord("H")]) == ("[b]", "stop", ord("H"))
    assert answer(llm, ignore_eos=True, max_tokens=14).token_ids[-3:] == [END_OF_TURN, 63, EOS]
    assert len(answer(llm, "~", max_tokens=None).token_ids) == CONTEXT - 2


def test_seeds_repeat_and_several_answers_differ(llm):
    params = SamplingParams(n=3, temperature=100, seed=-1, ignore_eos=True)
    first, second = ([o.token_ids for o in llm.generate(":", params)[0].outputs] for _ in range(2))
    assert first == second
    assert len({tuple(ids) for ids in first}) == 3


def test_a_stream_gives_whole_characters_and_can_be_left(llm):
    assert [news.text for news in llm.stream(":") if news.text] == list(ANSWER)
    endless = llm.stream("~", SamplingParams(max_tokens=None))
    assert next(endless).text == "~"
    assert answer(llm).text == ANSWER
    endless.close()
    assert llm.logits([0]).shape == (1, VOCABULARY)  # Refused while any request is open.


def test_threads_get_their_own_answers(llm):
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda n: answer(llm, "~", max_tokens=n).text, range(1, 20)))
    assert texts == ["~" * n for n in range(1, 20)]


def test_a_refused_prompt_leaves_no_request_behind(llm):
    with pytest.raises(nybble.Error, match=str(CONTEXT)):
        llm.generate(["~", "x" * CONTEXT])
    assert llm.logits([ord("H")]).argmax() == ord("i")


def test_logits_come_back_as_the_ids_kind(llm, device):
    logits = llm.logits(torch.tensor(list(b":[b"), device=device))
    assert (logits.dtype, logits.device.type) == (torch.float32, device)
    assert logits.argmax(-1).tolist() == list(b"[b]")
    assert isinstance(llm.logits(np.array([1], np.uint16)), np.ndarray)


def test_token_ids_need_no_tokenizer(scripted_model):
    (scripted_model / "tokenizer.json").unlink()
    llm = nybble.LLM(scripted_model)
    output = answer(llm, [ord(":")], max_tokens=3)
    assert (output.text, output.token_ids) == ("", list(b"[b]"))
    with pytest.raises(nybble.Error, match=r"no tokenizer\.json"):
        llm.generate("text")


def test_ctrl_c_interrupts_loading(scripted_model, monkeypatch):
    reports = []

    def progress(done, total):
        reports.append((done, total))
        os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr("nybble.llm.progress_bar", lambda *_, **__: nullcontext(progress))
    with pytest.raises(KeyboardInterrupt):
        nybble.LLM(scripted_model)
    ((done, total),) = reports
    assert done < total


def test_fields_that_do_nothing_are_accepted():
    assert SamplingParams(bad_words=[], structured_outputs=None) == SamplingParams()


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        (":", {"bad_words": ["a"]}, "bad_words=.* is not implemented"),
        (":", {"logprobs": 21}, "logprobs: expected at most 20"),
        (":", {"logit_bias": {"abc": 1}}, "logit_bias: expected an integer"),
        (":", {"logit_bias": {"191222": -100}}, "logit_bias: token id 191222"),
        (":", {"temprature": 1}, "no field 'temprature'"),
        (":", {"temperature": -1}, "temperature"),
        (":", {"temperature": "hot"}, "temperature: expected a number"),
        (":", {"top_p": 0}, "top_p"),
        (":", {"max_tokens": 0}, "max_tokens"),
        (":", {"stop": [""]}, "stop: "),
        (":", {"stop": 3}, "stop: expected a string"),
        (b":", {}, "prompts: .*bytes"),
        ([b":"], {}, "bytes"),
        ([VOCABULARY], {}, str(VOCABULARY)),
        ([2**40], {}, "prompt_token_ids"),
        ([1.5], {}, "expected an integer"),
        ([[]], {}, "prompt"),
        (None, {}, "prompts: expected text or token ids"),
        ("\udcff", {}, "not valid Unicode"),
        ({"prompt": ":", "multi_modal_data": {}}, {}, "multi_modal_data"),
    ],
)
def test_a_bad_request_is_named(llm, prompt, params, message):
    with pytest.raises(nybble.Error, match=message):
        answer(llm, prompt, **params)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"messages": [{"role": "user", "text": "Hi"}]}, r"messages\[0\]: .*'content'.*text"),
        ({"sampling_params": {"temperature": 0}}, "sampling_params: .*dict"),
        ({"sampling_params": [0.5]}, "sampling_params: .*float"),
        ({"chat_template": 3}, "chat_template: .*int"),
        ({"chat_template_kwargs": "{}"}, "chat_template_kwargs: "),
    ],
)
def test_a_bad_chat_is_named(llm, arguments, message):
    with pytest.raises(nybble.Error, match=message):
        llm.chat(**{"messages": QUESTION} | arguments)
