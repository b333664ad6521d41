"""Structured output: what a request demands, and llguidance's matcher for it."""

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from nybble import checks
from nybble._native import Error
from nybble.llm import LLM
from nybble.replies.dialects import Dialect
from nybble.replies.grammar import Constraint, choice_rule, json_rule, regex_rule, write_grammar
from nybble.sampling import SamplingParams
from nybble.server import limits
from nybble.server.fields import Fields, parse_object

ANY_OBJECT = {"type": "object"}


def _response_format(fields: Fields) -> list[str]:
    kind = fields.get("type", str)
    if kind == "json_schema":
        return [json_rule(fields.child("json_schema").required("schema", dict))]
    if kind not in (None, "text", "json_object"):
        raise Error(f"response_format.type: {kind!r:.60} is not implemented")
    return [json_rule(ANY_OBJECT)] if kind == "json_object" else []


def _structured_outputs(fields: Fields) -> list[str]:
    known = {"json", "json_object", "regex", "choice", "disable_any_whitespace"}
    fields.refuse(*sorted(fields.values.keys() - known))
    rules = [json_rule(ANY_OBJECT)] if fields.flag("json_object") else []
    if isinstance(schema := fields.values.get("json"), str):
        rules.append(json_rule(parse_object("structured_outputs.json", schema)))
    elif schema is not None:
        rules.append(json_rule(fields.required("json", dict)))
    if (pattern := fields.get("regex", str)) is not None:
        rules.append(regex_rule(pattern))
    if (choices := fields.get("choice", list)) is not None:
        rules.append(choice_rule([checks.text("structured_outputs.choice", c) for c in choices]))
    return rules


def answer_rule(fields: Fields) -> str | None:
    rules = _response_format(fields.child("response_format"))
    rules += _structured_outputs(fields.child("structured_outputs"))
    if len(rules) > 1:
        raise Error(f"structured_outputs: expected one format in all, found {len(rules)}")
    return rules[0] if rules else None


def _vocabulary(llm: LLM) -> LLTokenizer | str:
    """Or why llguidance cannot use it, which need not stop the server."""
    backend = llm.tokenizer.backend
    ends = [llm.tokenizer.special_id("eos_token"), *llm.info["defaults"]["stop_token_ids"]]
    size = max(llm.info["vocabulary"], backend.get_vocab_size())
    try:
        return LLTokenizer(backend.to_str(), size, [end for end in ends if end is not None] or None)
    except ValueError as error:
        return str(error)


class Grammars:
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        # This holds the GIL for seconds, so it must be over before any stream is open.
        self._vocabulary = _vocabulary(llm)

    def matchers(
        self,
        dialect: Dialect,
        prompt: str,
        constraint: Constraint,
        params: SamplingParams,
        count: int,
    ) -> list[LLMatcher]:
        if isinstance(self._vocabulary, str):
            raise Error(f"structured output cannot use this tokenizer: {self._vocabulary}")
        for name in ("ignore_eos", "min_tokens", "allowed_token_ids"):
            if getattr(params, name):
                raise Error(f"{name}: not implemented together with structured output")
        ids = {text: self._llm.tokenizer.backend.token_to_id(text) for text in dialect.markers}
        tokens = {
            text: token
            for text, token in ids.items()
            if token is not None and self._vocabulary.is_special_token(token)
        }
        name = "response_format" if constraint.answer else "tools"
        grammar = checks.text(name, write_grammar(dialect, prompt, constraint, tokens))
        checks.integer(f"{name}: characters", len(grammar), most=limits.GRAMMAR_CHARACTERS)
        quiet = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=quiet)
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0]
            raise Error(f"{name}: cannot be enforced: {reason:.300}")
        return [matcher.deep_copy() for _ in range(count)]
