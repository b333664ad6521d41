"""`nybble run`: stream an answer, or chat."""

import contextlib
import random
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nybble._native import Error
from nybble.cli import arguments
from nybble.cli.output import counted, device_name, note

if TYPE_CHECKING:
    from nybble.chat import ChatTemplate
    from nybble.generation import CompletionOutput
    from nybble.llm import LLM, Prompt
    from nybble.sampling import SamplingParams

_MAX_TOKENS = 1024
_RANDOM_MAX_TOKENS = 64
_RANDOM_PROMPT_TOKENS = 16
_MILD_PENALTY = 1.05
_CHAT_HELP = "Ctrl-C stops an answer, /clear forgets the conversation, /exit or Ctrl-D leaves"


@arguments.with_model_options
def run(
    model: arguments.Model,
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="Without it: chat, or read the prompt from a pipe."),
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(help=f"The longest answer; by default {_MAX_TOKENS}.")
    ] = None,
    temperature: arguments.Temperature = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from this much probability.")] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(help="Above 1, tokens that have appeared become less likely.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    max_model_len: Annotated[
        int | None, typer.Option(help="The context, prompt plus answer, in tokens.")
    ] = None,
    **options: Any,
) -> None:
    """Stream a model's answer to a prompt, or chat with it."""
    from nybble.chat import ChatTemplate, find_template
    from nybble.llm import LLM
    from nybble.sampling import SamplingParams

    if raw and system is not None:
        raise Error("--system needs the chat template, which --raw leaves out")
    random_weights = options["random_weights"]
    if max_tokens is None:
        max_tokens = _RANDOM_MAX_TOKENS if random_weights else _MAX_TOKENS
    params = SamplingParams(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        max_tokens=max_tokens,
    )
    llm = LLM(model, max_model_len=max_model_len, max_num_seqs=1, **options)
    if temperature is None and repetition_penalty is None and _would_loop(llm):
        params.repetition_penalty = _MILD_PENALTY

    if random_weights and not llm.has_tokenizer:
        note("there is no tokenizer, so the prompt is random token ids and the answer is ids too")
        _answer(llm, _random_ids(llm), params, _ids)
        return
    if prompt is not None and system is None and not raw and not find_template(llm.tokenizer):
        note("this model has no chat template, so it continues the prompt as plain text")
        raw = True
    template = None if raw else ChatTemplate(llm.tokenizer)
    opening = [] if system is None else [{"role": "system", "content": system}]

    if prompt is None and template is not None and sys.stdin is not None and sys.stdin.isatty():
        _chat(llm, template, opening, params)
        return
    if prompt is None:
        prompt = sys.stdin.read().removesuffix("\n") if sys.stdin is not None else ""
    if not prompt:
        raise Error("the prompt is empty: give one as an argument or on standard input")
    if template is None:
        _answer(llm, prompt, params)
    else:
        _reply(llm, template, [*opening, {"role": "user", "content": prompt}], params)


def _would_loop(llm: "LLM") -> bool:
    """Plain greedy decoding, which a model gets if it recommends nothing, often never ends."""
    defaults = llm.info["defaults"]
    return bool(defaults["temperature"] == 0 and defaults["repetition_penalty"] == 1)


def _random_ids(llm: "LLM") -> list[int]:
    length = max(1, min(_RANDOM_PROMPT_TOKENS, llm.info["max_context"] // 2))
    return random.Random(0).choices(range(llm.info["vocabulary"]), k=length)


def _chat(
    llm: "LLM", template: "ChatTemplate", opening: list[dict[str, str]], params: "SamplingParams"
) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)

    note(_CHAT_HELP)
    messages = opening
    while True:
        try:
            line = input(">>> ").strip()
        except EOFError:
            print()
            return
        if line == "/exit":
            return
        if line == "/clear":
            messages = opening
        elif line.startswith("/") and line[1:].isalpha():
            note(_CHAT_HELP)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                answer = _reply(llm, template, asked, params)
                messages = [*asked, {"role": "assistant", "content": answer}]
            except KeyboardInterrupt:
                note("stopped; this turn is forgotten")
            except Error as error:
                note(f"error: {error}{'' if messages == opening else ' (/clear starts afresh)'}")


def _reply(
    llm: "LLM", template: "ChatTemplate", messages: list[dict[str, str]], params: "SamplingParams"
) -> str:
    """Prints the next message of a conversation, and returns it without its reasoning."""
    from nybble.cli.transcript import Transcript
    from nybble.replies.dialects import Dialect, ReplyParser

    prompt = template.prompt(messages)
    dialect = Dialect.of(template.source).without_calls()
    llm.tokenizer = llm.tokenizer.showing(dialect.markers)
    transcript = Transcript(ReplyParser(dialect, prompt["prompt"], {}))
    _answer(llm, prompt, params, transcript.add)
    return transcript.content


def _text(news: "CompletionOutput") -> str:
    return news.text


def _ids(news: "CompletionOutput") -> str:
    return "".join(f"{token} " for token in news.token_ids)


def _answer(
    llm: "LLM",
    prompt: "Prompt",
    params: "SamplingParams",
    spell: Callable[["CompletionOutput"], str] = _text,
) -> None:
    """Prints an answer as it comes, then its speed."""
    arrivals: list[float] = []
    start = time.perf_counter()
    try:
        with contextlib.closing(llm.stream(prompt, params)) as stream:
            for news in stream:
                arrivals += [time.perf_counter()] * len(news.token_ids)
                print(spell(news), end="", flush=True)
    finally:
        if arrivals:
            print(flush=True)

    summary = f"{counted(len(arrivals), 'token')}, the first after {arrivals[0] - start:.2f} s"
    if arrivals[-1] > arrivals[0]:
        summary += f", then {(len(arrivals) - 1) / (arrivals[-1] - arrivals[0]):,.1f} tok/s"
    summary += f" ({device_name(llm.info['device'])})"
    if news.finish_reason == "length":
        limit = "--max-tokens" if len(arrivals) == params.max_tokens else "the end of the context"
        summary += f"; cut off by {limit}"
    note(summary)
