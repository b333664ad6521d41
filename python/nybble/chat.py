"""Chat templates, rendered as transformers renders them. They come with the model, so they run in
Jinja's sandbox."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, TypeAlias

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from nybble import checks
from nybble._native import Error
from nybble.control_tokens import ControlTokens, unmarked
from nybble.files import read_text
from nybble.tokenizer import Tokenizer

Message: TypeAlias = Mapping[str, Any]


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its contents."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which the model never saw in training.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def find_template(tokenizer: Tokenizer, *, for_tools: bool = False) -> str | None:
    """The source of the model's own template; None for a base model."""
    path = tokenizer.folder / "chat_template.jinja"
    if path.exists():
        return read_text(path) or None
    found = tokenizer.config.get("chat_template")
    if isinstance(found, list):
        named = {item.get("name"): item.get("template") for item in found if isinstance(item, dict)}
        found = (for_tools and named.get("tool_use")) or named.get("default")
    if found is not None and not isinstance(found, str):
        raise Error(f"tokenizer_config.json: chat_template: expected text, found {found!r:.60}")
    return found or None


def _joined(name: str, parts: list[Any]) -> str:
    """Most templates take only a string, so OpenAI's list of parts is joined."""
    for part in parts:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            kind = part.get("type", part) if isinstance(part, Mapping) else part
            raise Error(f"{name}: only text content is implemented, found {kind!r:.60}")
    return "\n".join(part["text"] for part in parts)


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's tool calls hold JSON text, where most templates expect the object."""
    with contextlib.suppress(TypeError, KeyError, ValueError, RecursionError):
        function = call["function"]
        arguments = json.loads(function["arguments"] or "{}")
        return {**call, "function": {**function, "arguments": arguments}}
    return call


def plain_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Checked copies, whose content is one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise Error(f"messages: expected a list of messages, found {messages!r:.60}")
    result = []
    for index, message in enumerate(messages):
        name = f"messages[{index}]"
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise Error(f"{name}: expected a dict with a 'role', found {message!r:.60}")
        if message["role"] == "user" and "content" not in message:
            raise Error(
                f"{name}: expected a 'content', found only {', '.join(map(str, message)):.60}"
            )
        # Templates test whether a key is there, and clients send the unused ones as null.
        plain = {key: value for key, value in message.items() if value is not None and value != []}
        if isinstance(plain.setdefault("content", ""), list):
            plain["content"] = _joined(name, plain["content"])
        if not isinstance(plain.get("tool_calls", []), list):
            raise Error(f"{name}.tool_calls: expected a list, found {plain['tool_calls']!r:.60}")
        result.append(plain)
    return result


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str | None = None,
        *,
        for_tools: bool = False,
        context: int | None = None,
    ) -> None:
        source = source or find_template(tokenizer, for_tools=for_tools)
        if source is None:
            raise Error(
                f"{tokenizer.folder} has no chat template (chat_template.jinja, or chat_template in"
                " tokenizer_config.json), so it cannot chat; give it a plain prompt to continue"
            )
        try:
            self._template = _environment().from_string(checks.text("chat_template", source))
        except jinja2.TemplateSyntaxError as error:
            raise Error(f"chat template, line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError):
            raise Error("chat template: nested too deeply") from None
        self._context = context
        self.source = source
        self._tokenizer = tokenizer
        self._control = ControlTokens(tokenizer, source)

    def prompt(self, messages: Sequence[Message], /, **variables: Any) -> dict[str, Any]:
        """A prompt for `LLM`. Only the template writes control tokens, and none is added."""
        marked = self._render_marked(messages, variables)
        text = unmarked(marked)
        if self._context is not None:
            self._tokenizer.refuse_far_too_long(text, self._context)
        return {"prompt": text, "prompt_token_ids": self._control.encode(marked)}

    def render(self, messages: Sequence[Message], /, **variables: Any) -> str:
        return unmarked(self._render_marked(messages, variables))

    def _render_marked(self, messages: Sequence[Message], variables: dict[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        context = defaults | self._tokenizer.special_tokens
        context |= {name: self._control.mark(name, value) for name, value in variables.items()}
        plain = plain_messages(messages)
        try:
            return self._run(context, [self._marked(m, parse_arguments=True) for m in plain])
        except Error as error:
            # DeepSeek-R1's template takes a call's arguments only as text.
            with contextlib.suppress(Error):
                return self._run(context, [self._marked(m, parse_arguments=False) for m in plain])
            raise error

    def _marked(self, message: dict[str, Any], *, parse_arguments: bool) -> Message:
        if parse_arguments and (calls := message.get("tool_calls")):
            message = message | {"tool_calls": [_with_parsed_arguments(call) for call in calls]}
        marked: dict[str, Any] = self._control.mark("messages", message)
        if message["role"] == "assistant":
            marked["content"] = self._control.mark("messages", message["content"], from_model=True)
        return marked

    def _run(self, context: dict[str, Any], messages: list[Message]) -> str:
        try:
            return self._template.render(context, messages=messages)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Error(f"chat template: {unmarked(str(error)) or type(error).__name__}") from None
