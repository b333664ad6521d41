"""How tokens are chosen, and when to stop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nybble import _native, checks
from nybble._native import Error

# vLLM's fields that nybble lacks, each with the value at which it does nothing.
_NOT_IMPLEMENTED: dict[str, Any] = {
    "bad_words": [],
    "structured_outputs": None,
    "truncate_prompt_tokens": None,
}
# The fields that the engine takes as they are.
_NATIVE = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "max_tokens",
    "min_tokens",
    "stop_token_ids",
    "ignore_eos",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logprobs",
    "prompt_logprobs",
)


def _real(name: str, value: Any) -> float | None:
    return None if value is None else checks.real(name, value)


def _logprobs(name: str, count: Any) -> int | None:
    return None if count is None else checks.integer(name, count, most=_native.max_logprobs)


def _logit_bias(bias: Any) -> dict[int, float]:
    """JSON spells the ids as strings. The values are clamped, as OpenAI and vLLM clamp them."""
    if not isinstance(bias, Mapping):
        raise Error(f"logit_bias: expected token ids mapped to numbers, found {bias!r:.60}")
    checked = {}
    for key, value in bias.items():
        is_spelled = isinstance(key, str) and key.isdecimal() and len(key) < 20
        token = checks.integer("logit_bias", int(key) if is_spelled else key)
        checked[token] = min(max(checks.real("logit_bias", value), -100), 100)
    return checked


def _refuse_others(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if name not in _NOT_IMPLEMENTED:
            raise Error(f"SamplingParams has no field '{name}'")
        if value is not None and value != _NOT_IMPLEMENTED[name]:
            raise Error(f"SamplingParams: {name}={value!r:.60} is not implemented")


@dataclass(init=False)
class SamplingParams:
    """vLLM's sampling parameters.

    `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty` default to the model's
    generation_config.json. With `max_tokens=None`, an answer may fill the context. A vLLM field
    that nybble does not implement is refused, unless its value does nothing.
    """

    n: int
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    max_tokens: int | None
    min_tokens: int
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: dict[int, float]
    allowed_token_ids: list[int] | None
    logprobs: int | None
    prompt_logprobs: int | None
    stop: list[str]
    stop_token_ids: list[int]
    ignore_eos: bool
    detokenize: bool
    skip_special_tokens: bool
    include_stop_str_in_output: bool

    def __init__(
        self,
        *,
        n: int = 1,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        max_tokens: int | None = 16,
        min_tokens: int = 0,
        repetition_penalty: float | None = None,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        logit_bias: Mapping[int, float] | Mapping[str, float] | None = None,
        allowed_token_ids: Sequence[int] | None = None,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        stop: str | Sequence[str] | None = None,
        stop_token_ids: Sequence[int] | None = None,
        ignore_eos: bool = False,
        detokenize: bool = True,
        skip_special_tokens: bool = True,
        include_stop_str_in_output: bool = False,
        **others: Any,
    ) -> None:
        _refuse_others(others)
        self.n = checks.integer("n", n, least=1, most=16384)
        self.temperature = _real("temperature", temperature)
        self.top_k = None if top_k is None else checks.integer("top_k", top_k, least=-1)
        self.top_p = _real("top_p", top_p)
        self.min_p = _real("min_p", min_p)
        self.seed = None if seed is None else checks.integer("seed", seed, -(2**63), 2**64 - 1)
        self.max_tokens = (
            None if max_tokens is None else checks.integer("max_tokens", max_tokens, 1, 2**62)
        )
        self.min_tokens = checks.integer("min_tokens", min_tokens or 0)
        self.repetition_penalty = _real("repetition_penalty", repetition_penalty)
        self.presence_penalty = _real("presence_penalty", presence_penalty) or 0
        self.frequency_penalty = _real("frequency_penalty", frequency_penalty) or 0
        self.logit_bias = {} if logit_bias is None else _logit_bias(logit_bias)
        self.allowed_token_ids = (
            None
            if allowed_token_ids is None
            else checks.integers("allowed_token_ids", allowed_token_ids)
        )
        if self.allowed_token_ids == []:
            raise Error("allowed_token_ids: expected at least one id, found an empty list")
        self.logprobs = _logprobs("logprobs", logprobs)
        self.prompt_logprobs = _logprobs("prompt_logprobs", prompt_logprobs)
        stops = [] if stop is None else stop if isinstance(stop, list | tuple | set) else [stop]
        self.stop = [checks.text("stop", string) for string in stops]
        if "" in self.stop:
            raise Error("stop: expected strings with at least one character, found an empty one")
        self.stop_token_ids = checks.integers(
            "stop_token_ids", [] if stop_token_ids is None else stop_token_ids
        )
        self.ignore_eos = bool(ignore_eos)
        self.detokenize = bool(detokenize)
        self.skip_special_tokens = bool(skip_special_tokens)
        self.include_stop_str_in_output = bool(include_stop_str_in_output)

    def to_native(self, index: int = 0) -> _native.SamplingParams:
        """For answer `index` of the `n`. Only the first gets the prompt's log-probabilities."""
        native = _native.SamplingParams()
        for name in _NATIVE:
            if (value := getattr(self, name)) is not None and not (
                index and name == "prompt_logprobs"
            ):
                setattr(native, name, value)
        if self.seed is not None:
            native.seed = (self.seed + index) % 2**64
        native.logit_bias = list(self.logit_bias.items())
        native.allowed_token_ids = self.allowed_token_ids or []
        return native
