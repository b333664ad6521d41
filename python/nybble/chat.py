"""Chat templates, rendered as transformers renders them. They come with the model, so they run in
Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, TypeAlias

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from nybble._native import Error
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


def _plain_message(index: int, message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise Error(f"messages[{index}]: expected a dict with a 'role', found {message!r:.60}")
    content = message.get("content")
    if not isinstance(content, list):
        return dict(message)
    # Most templates take only a string, so OpenAI's list of parts is joined.
    for part in content:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            raise Error(f"messages[{index}]: only text content is implemented, found {part!r:.60}")
    return {**message, "content": "\n".join(part["text"] for part in content)}


class ChatTemplate:
    def __init__(
        self, tokenizer: Tokenizer, source: str | None = None, *, for_tools: bool = False
    ) -> None:
        source = source or find_template(tokenizer, for_tools=for_tools)
        if source is None:
            raise Error(
                f"{tokenizer.folder} has no chat template (chat_template.jinja, or chat_template in"
                " tokenizer_config.json), so it cannot chat; give it a plain prompt to continue"
            )
        try:
            self._template = _environment().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise Error(f"chat template, line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError):
            raise Error("chat template: nested too deeply") from None
        self._tokenizer = tokenizer

    def prompt(self, messages: Sequence[Message], **variables: Any) -> dict[str, Any]:
        """A prompt for `LLM`. The template writes every special token, so none is added."""
        text = self.render(messages, **variables)
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return {"prompt": text, "prompt_token_ids": ids}

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        if isinstance(messages, str | Mapping) or not messages:
            raise Error(f"messages: expected a list of messages, found {messages!r:.60}")
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        plain = [_plain_message(index, message) for index, message in enumerate(messages)]
        try:
            return self._template.render(
                defaults | self._tokenizer.special_tokens | variables, messages=plain
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Error(f"chat template: {str(error) or type(error).__name__}") from None
