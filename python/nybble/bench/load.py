"""Puts load on an OpenAI-compatible server, and times its streams as vLLM's benchmark does."""

import asyncio
import itertools
import json
import random
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import numpy as np

from nybble._native import Error

_SILENCE_SECONDS = 600
# With a space in front, each is one token in the usual vocabularies.
_WORDS = (
    "the of and to in is that for it as was with be by on not he this are or his from at which but"
    " have an had they you were their one all we can her has there been if more when will would who"
    " so no time year day way man world life hand part child eye place work week case point number"
)


COMMON_WORDS = tuple(_WORDS.split())


def words_of(vocabulary: Iterable[str]) -> list[str]:
    """The tokens that are a word after a space, as byte-level BPE or SentencePiece spells it."""
    word = re.compile("[\u0120\u2581][a-z]+")
    if words := sorted(token[1:] for token in vocabulary if word.fullmatch(token)):
        return words
    raise Error("--tokenizer: none of its tokens is a whole word")


def random_prompt(
    generator: random.Random, tokens: int, words: Sequence[str] = COMMON_WORDS
) -> str:
    return "".join(f" {word}" for word in generator.choices(words, k=tokens))


@dataclass(frozen=True)
class Load:
    url: str
    model: str | None
    api_key: str | None
    chat: bool
    requests: int
    concurrency: int
    rate: float  # Requests a second, at random times.
    input_tokens: int
    output_tokens: int
    temperature: float | None
    seed: int
    words: Sequence[str] = COMMON_WORDS


@dataclass
class _Stream:
    start: float
    arrivals: list[float] = field(default_factory=list)  # Of each chunk that has a choice.
    usage: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    @property
    def output_tokens(self) -> int:
        return int(self.usage.get("completion_tokens") or len(self.arrivals))


_FAILURES = (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError, AttributeError)


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise ValueError(f"status {response.status}: {await response.text():.200}")


class _Client:
    def __init__(self, session: aiohttp.ClientSession, load: Load) -> None:
        self._session = session
        self._load = load
        self._url = load.url.rstrip("/").removesuffix("/v1") + "/v1"
        self._turns = asyncio.Semaphore(load.concurrency)

    async def first_model(self) -> str:
        try:
            async with self._session.get(f"{self._url}/models", allow_redirects=False) as response:
                await _check(response)
                return str((await response.json())["data"][0]["id"])
        except _FAILURES as error:
            raise Error(f"{self._url}/models: {type(error).__name__}: {error}") from None

    def body(self, model: str, prompt: str) -> dict[str, Any]:
        load = self._load
        body = {"model": model, "stream": True, "ignore_eos": True}
        body |= {"stream_options": {"include_usage": True}}
        if load.temperature is not None:
            body["temperature"] = load.temperature
        if load.chat:
            message = {"role": "user", "content": [{"type": "text", "text": prompt}]}
            return body | {"messages": [message], "max_completion_tokens": load.output_tokens}
        neutral = {"repetition_penalty": 1.0, "logprobs": None}
        return body | neutral | {"prompt": prompt, "max_tokens": load.output_tokens}

    async def stream(self, body: dict[str, Any], delay: float) -> _Stream:
        await asyncio.sleep(delay)
        url = self._url + ("/chat/completions" if self._load.chat else "/completions")
        async with self._turns:
            stream = _Stream(time.perf_counter())
            try:
                async with self._session.post(url, json=body, allow_redirects=False) as response:
                    await _check(response)
                    await _read_events(response, stream)
            except _FAILURES as error:
                stream.error = str(error) or type(error).__name__
        return stream


async def _read_events(response: aiohttp.ClientResponse, stream: _Stream) -> None:
    async for line in response.content:
        if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
            continue
        event = json.loads(data)
        if event.get("error"):
            raise ValueError(f"{event['error']!s:.200}")
        if event.get("choices"):
            stream.arrivals.append(time.perf_counter())
        stream.usage = event.get("usage") or stream.usage
    if not stream.arrivals:
        raise ValueError("the response held no chunk of a stream")


def _milliseconds(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    values = np.multiply(seconds, 1000)
    median, p90, p99 = map(float, np.percentile(values, [50, 90, 99]))
    return {"mean": float(values.mean()), "median": median, "p90": p90, "p99": p99}


def _report(model: str, streams: list[_Stream], seconds: float) -> dict[str, Any]:
    good = [stream for stream in streams if stream.error is None]
    first_error = next((stream.error for stream in streams if stream.error), None)
    if not good:
        raise Error(f"every request failed; the first: {first_error}")
    output_tokens = sum(stream.output_tokens for stream in good)
    details = [stream.usage.get("prompt_tokens_details") or {} for stream in good]
    longer = [stream for stream in good if stream.output_tokens > 1]
    return {
        "model": model,
        "completed": len(good),
        "failed": len(streams) - len(good),
        "first_error": first_error,
        "seconds": seconds,
        "input_tokens": sum(stream.usage.get("prompt_tokens") or 0 for stream in good),
        "cached_input_tokens": sum(detail.get("cached_tokens") or 0 for detail in details),
        "output_tokens": output_tokens,
        "requests_per_second": len(good) / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "ttft_ms": _milliseconds([s.arrivals[0] - s.start for s in good]),
        "tpot_ms": _milliseconds(
            [(s.arrivals[-1] - s.arrivals[0]) / (s.output_tokens - 1) for s in longer]
        ),
        "itl_ms": _milliseconds([b - a for s in good for a, b in itertools.pairwise(s.arrivals)]),
        "e2e_ms": _milliseconds([s.arrivals[-1] - s.start for s in good]),
    }


async def measure(load: Load) -> dict[str, Any]:
    generator = random.Random(load.seed)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_SECONDS),
        headers={"Authorization": f"Bearer {load.api_key}"} if load.api_key else None,
    ) as session:
        client = _Client(session, load)
        model = load.model or await client.first_model()
        bodies = [
            client.body(model, random_prompt(generator, load.input_tokens, load.words))
            for _ in range(load.requests)
        ]
        gaps = (generator.expovariate(load.rate) for _ in bodies[1:])
        start = time.perf_counter()
        streams = await asyncio.gather(
            *map(client.stream, bodies, itertools.accumulate(gaps, initial=0.0))
        )
        return _report(model, streams, time.perf_counter() - start)
