"""How tokens are chosen, and when to stop."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from nybble import checks
from nybble._native import Error

# vLLM's fields that nybble lacks, each with the value at which it does nothing.
_NOT_IMPLEMENTED: dict[str, Any] = {
    "allowed_token_ids": None,
    "bad_words": [],
    "frequency_penalty": 0,
    "logit_bias": {},
    "logprobs": None,
    "min_tokens": 0,
    "presence_penalty": 0,
    "prompt_logprobs": None,
    "repetition_penalty": 1,
    "structured_outputs": None,
    "truncate_prompt_tokens": None,
}


def _real(name: str, value: Any) -> float | None:
    if value is not None and not isinstance(value, Real):
        raise Error(f"{name}: expected a number, found {value!r:.60}")
    return None if value is None else float(value)


def _refuse_others(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if name not in _NOT_IMPLEMENTED:
            raise Error(f"SamplingParams has no field '{name}'")
        if value is not None and value != _NOT_IMPLEMENTED[name]:
            raise Error(f"SamplingParams: {name}={value!r:.60} is not implemented")


@dataclass(init=False)
class SamplingParams:
    """vLLM's sampling parameters.

    `temperature`, `top_k`, `top_p` and `min_p` default to the model's generation_config.json. With
    `max_tokens=None`, an answer may fill the context. A vLLM field that nybble does not implement
    is refused, unless its value does nothing.
    """

    n: int
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    max_tokens: int | None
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
        stops = [stop] if isinstance(stop, str) else stop or []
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
