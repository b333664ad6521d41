"""/v1/chat/completions."""

import re
import secrets
from typing import Any

from nybble._native import Error
from nybble.chat import plain_messages
from nybble.replies.dialects import ReplyParser
from nybble.replies.grammar import Constraint
from nybble.replies.reply import Piece
from nybble.server.engine import Job, News
from nybble.server.fields import Fields, sampling_params
from nybble.server.model import ServedModel
from nybble.server.structured import ANY_OBJECT, answer_rule
from nybble.server.view import Json, View, finite

_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_NO_PARAMETERS = {"additionalProperties": False}


class Tools:
    """A request's functions, and which of them the model may or must call."""

    def __init__(self, fields: Fields) -> None:
        self.declared: list[Json] = fields.get("tools", list) or []
        self.schemas: dict[str, Json] = {}
        self._strict: set[str] = set()
        for index, tool in enumerate(self.declared):
            self._declare(Fields(tool, f"tools[{index}]"), f"tools[{index}]")
        self.parallel = fields.flag("parallel_tool_calls", default=True)

        choice = fields.values.get("tool_choice", "auto")
        self._must_call = choice not in ("auto", "none")
        if isinstance(choice, dict):
            name = fields.child("tool_choice").child("function").required("name", str)
            self.schemas = {name: self.schemas[name]} if name in self.schemas else {}
            self.parallel = False
        elif choice == "none":
            self.declared, self.schemas = [], {}
        elif choice not in ("auto", "required"):
            raise Error(f"tool_choice: expected auto, none or required, found {choice!r:.60}")
        if self._must_call and not self.schemas:
            raise Error("tool_choice: it asks for a function that is not in tools")

    def _declare(self, tool: Fields, path: str) -> None:
        if (kind := tool.get("type", str)) not in (None, "function"):
            raise Error(f"{path}.type: {kind!r:.60} is not implemented")
        function = tool.child("function")
        name = function.required("name", str)
        if not _NAME.fullmatch(name) or name in self.schemas:
            raise Error(f"{path}: expected a unique name like get_time-2, found {name!r:.60}")
        self.schemas[name] = (function.get("parameters", dict) or _NO_PARAMETERS) | ANY_OBJECT
        if function.flag("strict"):
            self._strict.add(name)

    def constraint(self, answer: str | None) -> Constraint | None:
        if not (answer or self._must_call or self._strict & self.schemas.keys()):
            return None
        schemas = {
            name: schema if self._must_call or name in self._strict else ANY_OBJECT
            for name, schema in self.schemas.items()
        }
        return Constraint(answer, schemas, self._must_call, self.parallel)


def chat_prompt(model: ServedModel, fields: Fields, tools: Tools) -> dict[str, Any]:
    fields.refuse("echo", "add_special_tokens", "chat_template", "continue_final_message")
    chat = model.chat(for_tools=bool(tools.declared))
    if tools.declared and chat.dialect.calls is None:
        raise Error("tools: the server knows no format for this model's calls (--tool-call-parser)")
    messages = plain_messages(fields.required("messages", list))
    for index, message in enumerate(messages):
        checked = Fields(message, f"messages[{index}]")
        checked.get("content", str)
        checked.refuse("audio", "function_call")
    messages, declared = chat.history.fit(messages, tools.declared)

    variables = dict(model.template_variables)
    if effort := fields.get("reasoning_effort", str):
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    variables |= fields.child("chat_template_kwargs").values
    variables |= {
        "tools": declared,
        "documents": fields.get("documents", list),
        "add_generation_prompt": fields.flag("add_generation_prompt", default=True),
    }
    return chat.template.prompt(messages, **variables)


class _Message:
    """One choice's message, delta by delta."""

    def __init__(self, parser: ReplyParser, *, parallel_calls: bool) -> None:
        self.calls = 0
        self._parser = parser
        self._parallel_calls = parallel_calls

    def delta(self, text: str, *, last: bool) -> Json:
        delta: Json = {}
        for piece in self._parser.add(text, last=last):
            if piece.kind in ("reasoning", "content"):
                delta[piece.kind] = delta.get(piece.kind, "") + piece.text
                continue
            self.calls += piece.kind == "name"
            if self._parallel_calls or self.calls == 1:
                self._add_to_calls(delta.setdefault("tool_calls", []), piece)
        if "reasoning" in delta:  # Clients of trtllm-serve and of older vLLM read this name.
            delta["reasoning_content"] = delta["reasoning"]
        return delta

    def _add_to_calls(self, calls: list[Json], piece: Piece) -> None:
        call: Json = {"index": self.calls - 1, "function": {"arguments": ""}}
        if piece.kind == "name":
            call["function"]["name"] = piece.text
            calls.append(call | {"id": f"call_{secrets.token_hex(12)}", "type": "function"})
            return
        if not calls:
            calls.append(call)
        calls[-1]["function"]["arguments"] += piece.text


class ChatView(View):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, fields: Fields) -> None:
        limit = (
            "max_completion_tokens" if "max_completion_tokens" in fields.values else "max_tokens"
        )
        top = fields.get("top_logprobs", int) or 0
        if top and not fields.flag("logprobs"):
            raise Error("top_logprobs: needs logprobs to be true")
        params = sampling_params(
            fields,
            max_tokens=fields.get(limit, int),
            logprobs=top if fields.flag("logprobs") else None,
        )
        tools = Tools(fields)
        constraint = tools.constraint(answer_rule(fields))
        prompt = chat_prompt(model, fields, tools)
        text, dialect = prompt["prompt"], model.chat(for_tools=bool(tools.declared)).dialect
        if not tools.schemas:
            dialect = dialect.without_calls()

        matchers = None
        if constraint:
            matchers = model.grammars.matchers(dialect, text, constraint, params, params.n)
        tokenizer = model.tokenizer.showing(dialect.markers)
        self.job = Job([prompt["prompt_token_ids"]], params, tokenizer, matchers)
        self._include_reasoning = fields.flag("include_reasoning", default=True)
        self._messages = [
            _Message(ReplyParser(dialect, text, tools.schemas), parallel_calls=tools.parallel)
            for _ in range(params.n)
        ]

    def choice(self, news: News, *, streamed: bool) -> Json | None:
        message, reason = self._messages[news.index], news.output.finish_reason
        delta = message.delta(news.output.text, last=reason is not None)
        if not self._include_reasoning:
            delta = {key: value for key, value in delta.items() if "reasoning" not in key}
        if news.is_first:
            only_calls = "tool_calls" in delta and not streamed
            delta = {"role": "assistant", "content": None if only_calls else ""} | delta
        if not (delta or reason or news.tokens):
            return None
        if not streamed:
            for call in delta.get("tool_calls", []):
                del call["index"]
        return {
            "index": news.index,
            "delta" if streamed else "message": delta,
            "logprobs": None if self.job.params.logprobs is None else self._logprobs(news),
            "finish_reason": "tool_calls" if reason == "stop" and message.calls else reason,
            "stop_reason": news.output.stop_reason,
        }

    def _logprobs(self, news: News) -> Json:
        return {
            "content": [
                self._entry(new.token, found.logprob)
                | {"top_logprobs": [self._entry(*pair) for pair in found.top]}
                for new in news.tokens
                if (found := new.logprobs)
            ]
        }

    def _entry(self, token: int, logprob: float) -> Json:
        data = self.job.tokenizer.token_bytes(token)
        return {
            "token": data.decode(errors="replace"),
            "logprob": finite(logprob),
            "bytes": [*data],
        }
