"""An answer as it grows, and the results in vLLM's classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from nybble import _native
from nybble.sampling import SamplingParams
from nybble.tokenizer import Detokenizer, Tokenizer


@dataclass
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None


# By token id: a position's own token, then the likeliest.
Logprobs: TypeAlias = dict[int, Logprob]


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None = None  # "stop" or "length"; None while the answer goes on.
    stop_reason: int | str | None = None  # Which of `stop` or `stop_token_ids` ended it.
    cumulative_logprob: float | None = None
    logprobs: list[Logprobs] | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool = True
    prompt_logprobs: list[Logprobs | None] | None = None  # The first token has none.
    num_cached_tokens: int = 0


class StopStrings:
    """Passes text on up to the first stop string, holding back whatever might begin one."""

    def __init__(self, strings: Sequence[str], *, include: bool = False) -> None:
        self.found: str | None = None
        self._strings = strings
        self._include = include
        self._held = ""

    def add(self, text: str) -> str:
        text, self._held = self._held + text, ""
        # The first to be complete wins, so the result does not depend on how the text is cut up.
        matches = [(at + len(s), at, s) for s in self._strings if (at := text.find(s)) >= 0]
        if matches:
            end, start, self.found = min(matches)
            return text[: end if self._include else start]
        for start in range(len(text)):
            if any(string.startswith(text[start:]) for string in self._strings):
                text, self._held = text[:start], text[start:]
                break
        return text

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held


class Answer:
    """Collects one request's tokens and turns them into text. Without a tokenizer there is none."""

    def __init__(self, index: int, params: SamplingParams, tokenizer: Tokenizer | None) -> None:
        self.finish_reason: str | None = None
        self.first: _native.NewToken | None = None  # It tells about the prompt too.
        self._index = index
        self._tokenizer = tokenizer
        self._params = params
        self._detokenizer = (
            None
            if tokenizer is None
            else Detokenizer(tokenizer, skip_special_tokens=params.skip_special_tokens)
        )
        self._stops = StopStrings(params.stop, include=params.include_stop_str_in_output)
        self._stop_reason: int | str | None = None
        self._token_ids: list[int] = []
        self._pieces: list[str] = []
        self._length = 0
        self._logprobs: list[Logprobs] = []
        self._cumulative_logprob = 0.0

    def receive(self, new: _native.NewToken) -> None:
        """Adds the token, and keeps what the engine says about it."""
        self.first = self.first or new
        if (found := new.logprobs) is not None:
            self._logprobs.append(self.spell_out(new.token, found))
            self._cumulative_logprob += found.logprob
        self.add(new.token, new.finish_reason)

    def spell_out(self, token: int, found: _native.Logprobs) -> Logprobs:
        entries = {token: (found.logprob, found.rank)}
        for rank, (other, logprob) in enumerate(found.top, start=1):
            entries.setdefault(other, (logprob, rank))
        tokenizer = self._tokenizer
        return {
            other: Logprob(*entry, tokenizer.token_text(other) if tokenizer else None)
            for other, entry in entries.items()
        }

    def add(self, token: int, finish_reason: str | None) -> None:
        self.finish_reason = finish_reason
        if finish_reason == "error":
            return
        self._token_ids.append(token)
        self._length += 1
        is_stop_token = finish_reason == "stop"
        if is_stop_token and token in self._params.stop_token_ids:
            self._stop_reason = token
        if self._detokenizer is None:
            return

        shown = not is_stop_token or self._params.include_stop_str_in_output
        text = self._detokenizer.add(token) if shown else ""
        if finish_reason:
            text += self._detokenizer.finish()
        may_stop = self._length > self._params.min_tokens
        self._pieces.append(self._stops.add(text) if may_stop else text)
        if self._stops.found is not None:
            self.finish_reason, self._stop_reason = "stop", self._stops.found
        elif finish_reason:
            self._pieces.append(self._stops.finish())

    def has_news(self) -> bool:
        return bool(self._token_ids) or self.finish_reason is not None

    def take(self) -> CompletionOutput:
        """What has arrived since the last call."""
        news = CompletionOutput(
            self._index,
            "".join(self._pieces),
            self._token_ids,
            self.finish_reason,
            self._stop_reason,
        )
        if self._params.logprobs is not None:
            news.logprobs, news.cumulative_logprob = self._logprobs, self._cumulative_logprob
        self._token_ids, self._pieces, self._logprobs = [], [], []
        return news
