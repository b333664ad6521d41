"""`nybble serve`: an OpenAI-compatible server, with vLLM's flags."""

import contextlib
import ipaddress
import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from nybble._native import Error
from nybble.cli import arguments
from nybble.cli.output import counted, device_name, note


def _option(panel: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **more)


def _idle(name: str) -> Any:
    """A flag of vLLM's for what nybble always does, or never needs."""
    return typer.Option(name, hidden=True)


def _tokens(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768. Its auto and -1 are 0, the default."""
    if text in ("auto", "-1"):
        return 0
    if not (match := re.fullmatch(r"(\d{1,12}(?:\.\d+(?=[km]))?)([kKmM]?)", text)):
        raise typer.BadParameter(f"expected a count such as 4096, 32k or 32K, found {text!r}")
    factors = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
    return round(float(match[1]) * factors[match[2]])


def _token_count(help: str) -> Any:
    return _option("Engine", help, parser=_tokens, metavar="TOKENS")


def with_dashes(flag: str) -> str:
    """vLLM takes underscores too, and trtllm-serve has only those."""
    return flag.replace("_", "-")


def _origins(values: list[str]) -> list[str]:
    """vLLM takes one JSON list."""
    with contextlib.suppress(ValueError, TypeError):
        (only,) = values
        return [str(origin) for origin in json.loads(only)]
    return values


@arguments.with_model_options
def serve(
    model: arguments.Model,
    host: Annotated[str, _option("HTTP", "0.0.0.0 opens it to the network.")] = "127.0.0.1",
    port: Annotated[int, _option("HTTP", "0 takes a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        list[str] | None,
        _option("HTTP", "A key that clients must send.", envvar=["NYBBLE_API_KEY", "VLLM_API_KEY"]),
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, _option("HTTP", "The origin of web pages that may call, or *.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None, _option("HTTP", "The name that clients use; by default MODEL.")
    ] = None,
    max_queue: Annotated[int, _option("HTTP", "Requests that may wait.", min=0)] = 2048,
    shutdown_timeout: Annotated[
        float, _option("HTTP", "Seconds for open requests after SIGTERM.", min=0)
    ] = 30,
    chat_template: Annotated[
        Path | None, _option("Chat", "A Jinja file to use in place of the model's own.")
    ] = None,
    default_chat_template_kwargs: Annotated[
        str, _option("Chat", "Variables for the template.", metavar="JSON")
    ] = "{}",
    reasoning_parser: Annotated[str, _option("Chat", "auto, none, or vLLM's name.")] = "auto",
    tool_call_parser: Annotated[str, _option("Chat", "auto, none, or vLLM's name.")] = "auto",
    max_model_len: Annotated[int | None, _token_count("The context: prompt plus answer.")] = None,
    max_num_seqs: Annotated[int | None, _option("Engine", "Requests that run at once.")] = None,
    max_num_batched_tokens: Annotated[int | None, _token_count("Tokens in a step.")] = None,
    gpu_memory_utilization: Annotated[
        float | None, _option("Engine", "The share of the free memory to use.")
    ] = None,
    kv_cache_tokens: Annotated[
        int | None, _token_count("The cache's size, in place of that share.")
    ] = None,
    enable_prefix_caching: Annotated[
        bool, _option("Engine", "Reuse the cache of prompts that start alike.")
    ] = True,
    dtype: Annotated[str, _idle("--dtype")] = "auto",
    _auto_tool_choice: Annotated[bool, _idle("--enable-auto-tool-choice")] = False,
    _async_scheduling: Annotated[bool, _idle("--async-scheduling")] = False,
    _text_only: Annotated[bool, _idle("--language-model-only")] = False,
    _no_stats_log: Annotated[bool, _idle("--disable-log-stats")] = False,
    _chunked_prefill: Annotated[bool, _idle("--enable-chunked-prefill")] = False,
    _token_details: Annotated[bool, _idle("--enable-prompt-tokens-details")] = False,
    _no_request_log: Annotated[bool, _idle("--disable-log-requests")] = False,
    _remote_code: Annotated[bool, _idle("--trust-remote-code")] = False,
    **options: Any,
) -> None:
    """Serve a model over OpenAI's HTTP interface."""
    from nybble.files import read_text
    from nybble.llm import LLM
    from nybble.ranks.launcher import is_follower
    from nybble.server import lifecycle
    from nybble.server.fields import parse_object
    from nybble.server.model import ChatSettings, ServedModel

    if dtype not in ("auto", "bfloat16"):
        raise Error(f"--dtype: only auto and bfloat16 are implemented, found {dtype!r}")
    if "" in (api_key or []) or not host:
        raise Error(f"{'--api-key' if host else '--host'}: expected a value, found an empty one")
    if options["kv_cache_dtype"] == "fp8_e4m3":
        options["kv_cache_dtype"] = "fp8"
    chat = ChatSettings(
        template=read_text(chat_template) if chat_template else None,
        variables=parse_object("--default-chat-template-kwargs", default_chat_template_kwargs),
        reasoning_parser=reasoning_parser,
        tool_call_parser=tool_call_parser,
    )
    settings = lifecycle.ServerSettings(
        api_key or [], _origins(allowed_origins or []), max_queue, shutdown_timeout
    )
    if is_follower():  # It becomes a rank while it loads, and the address may be another machine's.
        host, port = "127.0.0.1", 0
    with lifecycle.bind(host, port) as listener:
        llm = LLM(
            model,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            kv_cache_tokens=kv_cache_tokens,
            gpu_memory_utilization=gpu_memory_utilization,
            enable_prefix_caching=enable_prefix_caching,
            **options,
        )
        served = ServedModel(llm, model, served_model_name or [], chat)
        note(
            f"loaded on {device_name(llm.info['device'])}: a context of"
            f" {counted(llm.info['max_context'], 'token')}, a cache of"
            f" {llm.info['kv_cache_tokens']:,}, {counted(llm.info['max_sequences'], 'request')}"
            " at once"
        )
        if not api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            note("warning: without --api-key, anyone who can reach this address may use the model")
        lifecycle.serve(served, listener, settings)
