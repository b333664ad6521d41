"""The served model, with all that turns a request into token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nybble import checks
from nybble._native import Error
from nybble.chat import ChatTemplate, find_template
from nybble.llm import LLM
from nybble.replies.dialects import Dialect
from nybble.replies.history import History
from nybble.server.structured import Grammars


@dataclass(frozen=True)
class ChatSettings:
    template: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    reasoning_parser: str = "auto"
    tool_call_parser: str = "auto"

    def __post_init__(self) -> None:
        self.dialect("")  # A wrong name shows before the model is loaded.

    def dialect(self, template: str) -> Dialect:
        return Dialect.of(template, self.reasoning_parser, self.tool_call_parser)


@dataclass(frozen=True)
class Chat:
    template: ChatTemplate
    dialect: Dialect
    history: History


class ServedModel:
    def __init__(self, llm: LLM, root: str, names: Sequence[str], settings: ChatSettings) -> None:
        self.llm = llm
        self.root = root
        self.names = list(names) or [root]
        self.tokenizer = llm.tokenizer
        self.context: int = llm.info["max_context"]
        self.grammars = Grammars(llm)
        self.template_variables = settings.variables
        self.template_source = settings.template or find_template(self.tokenizer)
        self._chats: dict[bool, Chat] = {}
        for for_tools in (False, True):
            if source := settings.template or find_template(self.tokenizer, for_tools=for_tools):
                dialect = settings.dialect(source)
                template = ChatTemplate(self.tokenizer, source, context=self.context)
                self._chats[for_tools] = Chat(template, dialect, History(source, dialect))

    def chat(self, *, for_tools: bool = False) -> Chat:
        if for_tools not in self._chats:
            raise Error(
                "messages: this model has no chat template; use /v1/completions, or start the"
                " server with --chat-template"
            )
        return self._chats[for_tools]

    def prompt_ids(self, prompt: Any, *, add_special_tokens: bool) -> list[int]:
        if not isinstance(prompt, str):
            return self.token_ids("prompt", prompt)
        self.tokenizer.refuse_far_too_long(prompt, self.context)
        return self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)

    def token_ids(self, name: str, values: list[Any]) -> list[int]:
        return checks.integers(name, values, most=self.llm.info["vocabulary"] - 1)
