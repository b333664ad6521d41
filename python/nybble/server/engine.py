"""The engine, seen from the event loop. Its steps run on a C++ thread and never wait for Python."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nybble import _native
from nybble._native import Error
from nybble.generation import Answer, CompletionOutput
from nybble.llm import LLM
from nybble.sampling import SamplingParams
from nybble.server.errors import HttpError
from nybble.server.metrics import Metrics
from nybble.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MASK_THREADS = 8


@dataclass(frozen=True)
class Job:
    prompts: list[list[int]]
    params: SamplingParams
    tokenizer: Tokenizer
    matchers: "list[LLMatcher] | None" = None  # One for each choice.


@dataclass(frozen=True)
class News:
    """What one choice has gained."""

    index: int  # Among all the choices of a job, prompt by prompt.
    output: CompletionOutput
    tokens: list[_native.NewToken]  # Kept only if log-probabilities were asked for.
    is_first: bool


class _Choice:
    def __init__(self, generation: "Generation", index: int) -> None:
        job = generation.job
        self.generation = generation
        self.index = index
        self.prompt = job.prompts[index // job.params.n]
        self.answer = Answer(index, job.params, job.tokenizer)
        self.matcher = job.matchers[index] if job.matchers else None
        self.tokens: list[_native.NewToken] = []
        self.count = self.taken = self.cached_tokens = 0
        self.submitted = self.first_at = self.last_at = time.monotonic()

    def take(self) -> News:
        news = News(self.index, self.answer.take(), self.tokens, is_first=not self.taken)
        self.tokens, self.taken = [], self.count
        return news


class Generation:
    """A job while it runs."""

    def __init__(self, job: Job, arrived: float, *, streamed: bool) -> None:
        self.job = job
        self.arrived = arrived
        self.choices = [_Choice(self, index) for index in range(len(job.prompts) * job.params.n)]
        self.unfinished = len(self.choices)
        self.requests: list[int] = []
        self._streamed = streamed
        self._error: Error | None = None
        self._changed = asyncio.Event()

    def notify(self) -> None:
        if self._streamed or not self.unfinished:
            self._changed.set()

    def fail(self, error: Error) -> None:
        self._error = self._error or error
        self._changed.set()

    async def news(self) -> list[News]:
        """Waits for any token if streamed, and otherwise for the end."""
        await self._changed.wait()
        self._changed.clear()
        if self._error:
            raise self._error
        return [choice.take() for choice in self.choices if choice.count > choice.taken]

    def usage(self) -> dict[str, object]:
        firsts = self.choices[:: self.job.params.n]
        prompt = sum(len(choice.prompt) for choice in firsts)
        completion = sum(choice.taken for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in firsts)},
        }


class Engine:
    def __init__(self, llm: LLM, metrics: Metrics, max_queue: int) -> None:
        self.capacity: int = llm.info["max_sequences"] + max_queue
        self.failure: asyncio.Future[Error] = asyncio.Future()
        self._llm = llm
        self._metrics = metrics
        self._open: dict[int, _Choice] = {}
        self._refusal: Error | None = None
        self._masks = ThreadPoolExecutor(_MASK_THREADS, "mask")
        self._steps = _native.StepLoop(llm.engine)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._steps.fileno(), self._receive)

    def check_room(self, requests: int) -> None:
        if requests > self.capacity:
            raise HttpError(429, f"the queue is full: at most {self.capacity} requests may be open")

    def abort(self, error: Error) -> None:
        """Fails the open requests, and all later ones."""
        self._refusal = self._refusal or error
        for choice in self._open.values():
            choice.generation.fail(error)

    def close(self) -> None:
        self._loop.remove_reader(self._steps.fileno())
        self._masks.shutdown(cancel_futures=True)
        del self._steps

    @contextlib.contextmanager
    def run(self, generation: Generation, cache_salt: str) -> Iterator[None]:
        """Whatever is unfinished on leaving is cancelled."""
        if self._refusal:
            raise HttpError(503, str(self._refusal))
        self.check_room(len(self._open) + len(generation.choices))
        params = generation.job.params
        try:
            for choice, index in zip(generation.choices, itertools.cycle(range(params.n))):
                masked = choice.matcher is not None
                request = self._llm.submit(
                    choice.prompt, params, index, cache_salt=cache_salt, masked=masked
                )
                generation.requests.append(request)
                self._open[request] = choice
                self._allow_next(request, choice, None)
            yield
            self._metrics.longest_answer.observe(max(c.count for c in generation.choices))
        finally:
            for request in generation.requests:
                self._close(request, "abort")
            generation.choices.clear()  # They point back, and would wait for the collector.

    def _close(self, request: int, reason: str) -> None:
        if self._open.pop(request, None) is not None:
            self._llm.engine.cancel(request)
            self._metrics.ended[reason].inc()

    def _receive(self) -> None:
        try:
            tokens, step_sizes = self._steps.take()
        except Error as error:
            self._loop.remove_reader(self._steps.fileno())
            self.abort(HttpError(500, f"the engine has failed ({error})"))
            self.failure.set_result(error)
            return
        now = time.monotonic()
        for new in tokens:
            if (choice := self._open.get(new.request)) is not None:
                self._add(choice, new, now)
        self._metrics.generation_tokens.inc(len(tokens))
        for size in step_sizes:
            self._metrics.step_size.observe(size)

    def _add(self, choice: _Choice, new: _native.NewToken, now: float) -> None:
        generation = choice.generation
        if new.finish_reason == "error":
            self._close(new.request, "error")
            generation.fail(HttpError(500, "the logits are not finite, or no token is allowed"))
            return
        if choice.count:
            self._metrics.between_tokens.observe(now - choice.last_at)
        else:
            choice.first_at, choice.cached_tokens = now, new.cached_tokens
            self._observe_start(choice, new.queued_seconds)
        choice.count, choice.last_at = choice.count + 1, now
        if generation.job.params.logprobs is not None:
            choice.tokens.append(new)
        choice.answer.add(new.token, new.finish_reason)
        if reason := choice.answer.finish_reason:
            self._close(new.request, reason)
            self._observe_end(choice)
            generation.unfinished -= 1
        else:
            self._allow_next(new.request, choice, new.token)
        generation.notify()

    def _allow_next(self, request: int, choice: _Choice, token: int | None) -> None:
        """Has a thread move the grammar past `token`. Only this request waits for it."""
        if (matcher := choice.matcher) is None:
            return

        def advance() -> None:
            if token is not None:
                matcher.consume_token(token)
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                reason = matcher.get_error().partition("\n")[0]
                error = Error(f"the grammar cannot be followed further: {reason:.300}")
                self._loop.call_soon_threadsafe(choice.generation.fail, error)
            else:
                self._llm.engine.allow_tokens(request, mask)

        self._masks.submit(advance)

    def _observe_start(self, choice: _Choice, queued_seconds: float) -> None:
        metrics = self._metrics
        metrics.prompt_tokens.inc(len(choice.prompt))
        metrics.first_token.observe(choice.first_at - choice.generation.arrived)
        metrics.queue.observe(queued_seconds)
        metrics.prefill.observe(max(0, choice.first_at - choice.submitted - queued_seconds))

    def _observe_end(self, choice: _Choice) -> None:
        metrics, decode_seconds = self._metrics, choice.last_at - choice.first_at
        metrics.latency.observe(choice.last_at - choice.generation.arrived)
        metrics.decode.observe(decode_seconds)
        if choice.count > 1:
            metrics.per_token.observe(decode_seconds / (choice.count - 1))
        metrics.prompt_size.observe(len(choice.prompt))
        metrics.answer_size.observe(choice.count)
