"""Reads a request's JSON. Null means absent, and a key that nobody defines is ignored."""

import json
from typing import Any, NoReturn, TypeVar, cast

from nybble import checks
from nybble._native import Error
from nybble.sampling import SamplingParams
from nybble.server import limits

T = TypeVar("T")

_KINDS = {
    bool: "true or false",
    dict: "an object",
    float: "a number",
    int: "an integer",
    list: "a list",
    str: "a string",
}
# The fields that SamplingParams takes under the same name.
_SAMPLING: dict[str, type] = {
    **dict.fromkeys(("n", "top_k", "seed", "min_tokens"), int),
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), float),
    **dict.fromkeys(("ignore_eos", "skip_special_tokens", "include_stop_str_in_output"), bool),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids"), list),
    "logit_bias": dict,
}
# Fields of OpenAI, vLLM and trtllm-serve that would change the result. Each is refused unless it is
# false or empty, or has the value given here.
_NOT_IMPLEMENTED: dict[str, Any] = {
    **dict.fromkeys(
        (
            *("audio", "bad_words", "bad", "chat_template", "continue_final_message"),
            *("disaggregated_params", "functions", "function_call", "guided_choice"),
            *("guided_grammar", "guided_json", "guided_regex", "kv_transfer_params"),
            *("logits_processors", "lora_request", "mm_processor_kwargs", "no_repeat_ngram_size"),
            *("priority", "prompt_embeds", "prompt_ignore_length", "return_token_ids"),
            *("return_tokens_as_token_ids", "structural_tag", "suffix", "thinking_token_budget"),
            *("truncate_prompt_tokens", "use_beam_search", "web_search_options"),
        )
    ),
    "best_of": 1,
    "length_penalty": 1,
    "modalities": ["text"],
}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    return bool(level)


def _object(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Error(f"{name}: expected an object, found {value!r:.60}")
    return value


def parse_object(name: str, text: str | bytes) -> dict[str, Any]:
    try:
        value = _object(name, json.loads(text, parse_constant=_refuse_constant))
        if not _too_deep(value):
            return value
    except ValueError as error:
        raise Error(f"{name}: not valid JSON: {error}") from None
    except RecursionError:
        pass
    raise Error(f"{name}: nested more than {limits.NESTING} deep")


class Fields:
    def __init__(self, value: Any, path: str = "") -> None:
        self.values = {key: item for key, item in _object(path, value).items() if item is not None}
        self._prefix = f"{path}." if path else ""

    def get(self, name: str, kind: type[T]) -> T | None:
        value: Any = self.values.get(name)
        if value is None or type(value) in (kind, int if kind is float else kind):
            return cast("T | None", value)
        raise Error(f"{self._prefix}{name}: expected {_KINDS[kind]}, found {value!r:.60}")

    def required(self, name: str, kind: type[T]) -> T:
        if (value := self.get(name, kind)) is None:
            raise Error(f"{self._prefix}{name}: expected {_KINDS[kind]}, found nothing")
        return value

    def flag(self, name: str, *, default: bool = False) -> bool:
        value = self.get(name, bool)
        return default if value is None else value

    def child(self, name: str) -> "Fields":
        return Fields(self.values.get(name, {}), self._prefix + name)

    def refuse(self, *names: str) -> None:
        """Refuses each of `names` that is set, and not to false or to something empty."""
        for name in names:
            if self.values.get(name):
                raise Error(f"{self._prefix}{name}: not implemented")


def _stop_strings(fields: Fields) -> list[str]:
    stop = fields.values.get("stop")
    strings = [stop] if isinstance(stop, str) else fields.get("stop", list) or []
    checks.integer("stop: strings", len(strings), most=limits.STOP_STRINGS)
    for string in strings:
        length = len(checks.text("stop", string))
        checks.integer("stop: characters", length, most=limits.STOP_STRING_CHARACTERS)
    return [string for string in strings if string]


def sampling_params(fields: Fields, **endpoints_own: Any) -> SamplingParams:
    fields.refuse(*(k for k, idle in _NOT_IMPLEMENTED.items() if fields.values.get(k) != idle))
    if "prompt_logprobs" in fields.values:
        raise Error("prompt_logprobs: not implemented; use echo and logprobs on /v1/completions")
    given: dict[str, Any] = {
        name: fields.get(name, kind) for name, kind in _SAMPLING.items() if name in fields.values
    }
    checks.integer("n", given.get("n", 1), 1, limits.CHOICES)
    return SamplingParams(**given, stop=_stop_strings(fields), **endpoints_own)
