"""/v1/completions."""

import itertools
from typing import Any

from nybble import _native, checks
from nybble._native import Error
from nybble.replies.dialects import Dialect
from nybble.replies.grammar import Constraint
from nybble.server import limits
from nybble.server.engine import Job, News
from nybble.server.fields import Fields, sampling_params
from nybble.server.model import ServedModel
from nybble.server.structured import answer_rule
from nybble.server.view import Json, View, finite

_DEFAULT_MAX_TOKENS = 16


def _prompts(fields: Fields) -> list[Any]:
    prompt = fields.values.get("prompt")
    if not isinstance(prompt, str | list) or prompt == []:
        raise Error(f"prompt: expected text, token ids or a list of them, found {prompt!r:.60}")
    is_batch = isinstance(prompt, list) and isinstance(prompt[0], str | list)
    return list(prompt) if is_batch else [prompt]


class CompletionView(View):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: ServedModel, fields: Fields) -> None:
        self._tokenizer = tokenizer = model.tokenizer
        echo, logprobs = fields.flag("echo"), fields.get("logprobs", int)
        max_tokens = fields.get("max_tokens", int)
        # The engine always makes a token, which is then not shown.
        self._only_echo = echo and max_tokens == 0
        params = sampling_params(
            fields,
            max_tokens=_DEFAULT_MAX_TOKENS if max_tokens is None else max_tokens + self._only_echo,
            logprobs=logprobs,
            prompt_logprobs=logprobs if echo else None,
        )
        if params.prompt_logprobs is not None and params.n > 1 and fields.flag("stream"):
            raise Error("n: more than 1 is not implemented in a stream with echo and logprobs")

        given = _prompts(fields)
        choices = checks.integer("prompt: choices", len(given) * params.n, most=limits.CHOICES)
        special = fields.flag("add_special_tokens", default=True)
        prompts = [model.prompt_ids(prompt, add_special_tokens=special) for prompt in given]
        matchers = None
        if rule := answer_rule(fields):
            plain = Dialect(thinks=False, calls=None)
            matchers = model.grammars.matchers(plain, "", Constraint(rule), params, choices)
        self.job = Job(prompts, params, tokenizer, matchers)
        self._echoes = [
            prompt
            if isinstance(prompt, str)
            else tokenizer.decode(prompt, skip_special_tokens=False)
            for prompt in (given if echo else [])
        ]
        self._prompt_logprobs: dict[int, list[_native.Logprobs]] = {}
        self._offsets = [0] * choices

    def choice(self, news: News, *, streamed: bool) -> Json:
        output, params = news.output, self.job.params
        text = "" if self._only_echo else output.text
        if self._echoes and news.is_first:
            text = self._echoes[news.index // params.n] + text
        return {
            "index": news.index,
            "text": text,
            "logprobs": None if params.logprobs is None else self._logprobs(news),
            "finish_reason": "length" if self._only_echo else output.finish_reason,
            "stop_reason": output.stop_reason,
        }

    def _logprobs(self, news: News) -> Json:
        entries = [] if self._only_echo else [(new.token, new.logprobs) for new in news.tokens]
        if self._echoes and news.is_first:
            at = news.index // self.job.params.n
            found = self._prompt_logprobs.setdefault(at, news.tokens[0].prompt_logprobs)
            entries = [*zip(self.job.prompts[at], [None, *found], strict=True), *entries]
        texts = [self._tokenizer.token_text(token) for token, _ in entries]
        offsets = list(itertools.accumulate(map(len, texts), initial=self._offsets[news.index]))
        self._offsets[news.index] = offsets.pop()
        return {
            "tokens": texts,
            "token_logprobs": [found and finite(found.logprob) for _, found in entries],
            "top_logprobs": [found and self._top(token, found) for token, found in entries],
            "text_offset": offsets,
        }

    def _top(self, token: int, logprobs: _native.Logprobs) -> dict[str, float]:
        """Of two tokens with the same text, the likelier is kept."""
        top: dict[str, float] = {}
        for other, logprob in [*logprobs.top, (token, logprobs.logprob)]:
            top.setdefault(self._tokenizer.token_text(other), finite(logprob))
        return top
