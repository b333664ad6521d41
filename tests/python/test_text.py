"""Tokenizing, streaming detokenizing and stop strings."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from fixtures.scripted import BOS, byte_tokenizer, write_model
from nybble.generation import StopStrings
from nybble.tokenizer import Detokenizer, Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_model(tmp_path_factory.mktemp("model")))


def stream(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer)
    return [*map(detokenizer.add, ids), detokenizer.finish()]


def test_a_character_is_held_until_its_last_byte(tokenizer):
    assert stream(tokenizer, "a😀".encode()) == ["a", "", "", "", "😀", ""]


def test_only_broken_bytes_are_replaced(tokenizer):
    assert stream(tokenizer, b"\xf0\x9f") == ["", "", "\ufffd"]
    assert stream(tokenizer, b"\xe5a") == ["", "\ufffda", ""]


@given(st.lists(st.binary(max_size=6) | st.text(max_size=3).map(str.encode)).map(b"".join))
def test_streamed_text_equals_the_decoded_bytes(tokenizer, data):
    assert "".join(stream(tokenizer, data)) == data.decode(errors="replace")


def test_a_run_of_broken_bytes_is_not_held_back(tokenizer):
    assert len(stream(tokenizer, b"\xff" * 100)[-1]) <= 3


def test_sentencepiece_keeps_its_spaces_and_joins_its_bytes(tmp_path):
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁Hello", "▁world", "a"]
    source = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True)
    )
    steps = tokenizers.decoders
    source.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", left=1)]
    )
    source.save(str(tmp_path / "tokenizer.json"))
    ids = [256, *"😀😀\n".encode(), 257, 0xF0]
    assert "".join(stream(Tokenizer(tmp_path), ids)) == " Hello😀😀\n world\ufffd"


def test_a_prompt_gets_one_bos_even_if_it_spells_it(tokenizer):
    assert tokenizer.encode("hi") == tokenizer.encode("<s>hi") == [BOS, *b"hi"]


def test_training_settings_neither_cut_nor_pad_a_prompt(tmp_path):
    source = byte_tokenizer()
    source.enable_truncation(4)
    source.enable_padding(length=32)
    source.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(tmp_path).encode("0123456789") == [BOS, *b"0123456789"]


def until_stop(strings, pieces, **options):
    stops = StopStrings(strings, **options)
    sent = []
    for piece in pieces:
        sent.append(stops.add(piece))
        if stops.found:
            return sent
    return [*sent, stops.finish()]


def test_no_piece_of_a_stop_string_is_sent():
    assert until_stop(["END NOW"], ["ok E", "ND", " NOWhere"]) == ["ok ", "", ""]
    assert until_stop(["END NOW"], ["ok E", "ND"]) == ["ok ", "", "END"]
    assert "".join(until_stop(["END NOW"], ["ok E", "ND NOWhere"], include=True)) == "ok END NOW"


@given(
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3),
    st.lists(st.text("abc", max_size=4)),
)
def test_the_text_ends_at_the_first_complete_stop_string(strings, pieces):
    text = expected = "".join(pieces)
    for end in range(len(text), 0, -1):
        if lengths := [len(string) for string in strings if text[:end].endswith(string)]:
            expected = text[: end - max(lengths)]
    assert "".join(until_stop(strings, pieces)) == expected
