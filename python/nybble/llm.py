"""A language model, with the interface of vLLM's LLM class."""

import os
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from numbers import Number
from typing import Any, NamedTuple, TypeAlias

from nybble import _native, checks
from nybble._native import Error
from nybble.chat import ChatTemplate, Message
from nybble.generation import Answer, CompletionOutput, RequestOutput
from nybble.hub import find_model
from nybble.options import ModelOptions, Patterns
from nybble.progress import progress_bar
from nybble.sampling import SamplingParams
from nybble.tokenizer import Tokenizer

# Text, token ids, or vLLM's {"prompt": text} and {"prompt_token_ids": ids}, perhaps with a
# "cache_salt".
Prompt: TypeAlias = str | Sequence[int] | Mapping[str, Any]


class _Encoded(NamedTuple):
    text: str | None
    ids: list[int]
    cache_salt: str


class LLM:
    """A model from a folder or the Hugging Face Hub, on one device or split over several.

    Calls from several threads are batched together.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: str = "auto",
        quantize: str | None = None,
        activations: str = "auto",
        *,
        only: str | None = None,
        kv_cache_dtype: str = "auto",
        tensor_parallel_size: int = 1,
        enable_expert_parallel: bool = False,
        rank_timeout: float = 60,
        threads: int | None = None,
        random_weights: bool = False,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        kv_cache_tokens: int | None = None,
        gpu_memory_utilization: float | None = None,
        enable_prefix_caching: bool = True,
        kernel: str | None = None,
        exclude_kernel: Patterns = None,
        log_kernels: bool = False,
        moe_overlap: str = "auto",
        target: str | None = None,
        revision: str | None = None,
    ) -> None:
        options = ModelOptions(
            device=device,
            quantize=quantize,
            only=only,
            activations=activations,
            kv_cache_dtype=kv_cache_dtype,
            tensor_parallel_size=tensor_parallel_size,
            enable_expert_parallel=enable_expert_parallel,
            rank_timeout=rank_timeout,
            threads=threads,
            random_weights=random_weights,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            kv_cache_tokens=kv_cache_tokens,
            gpu_memory_utilization=gpu_memory_utilization,
            enable_prefix_caching=enable_prefix_caching,
            kernel=kernel,
            exclude_kernel=exclude_kernel,
            log_kernels=log_kernels,
            moe_overlap=moe_overlap,
            target=target,
        ).to_native()
        self.folder = find_model(model, revision=revision, configs_only=random_weights)
        with progress_bar("Loading", in_bytes=True) as progress:
            self.engine = _native.LLM(str(self.folder), options, progress)
        self.info = self.engine.info()
        self._lock = threading.RLock()  # Guards the engine and the answers that it is writing.
        self._open: dict[int, Answer] = {}

    @cached_property
    def has_tokenizer(self) -> bool:
        return (self.folder / "tokenizer.json").exists()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder)

    def get_tokenizer(self) -> Tokenizer:
        return self.tokenizer

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continues one prompt or a list of them, as one batch."""
        encoded = [self._encode(prompt) for prompt in _as_list(prompts)]
        if not isinstance(sampling_params, Sequence):
            sampling_params = [_checked(sampling_params)] * len(encoded)
        sampling_params = [_checked(params) for params in sampling_params]
        if len(sampling_params) != len(encoded):
            raise Error(
                f"sampling_params: expected one for each of the {len(encoded)} prompts,"
                f" found {len(sampling_params)}"
            )
        results: list[RequestOutput] = []
        with (
            self._requests(encoded, sampling_params) as requests,
            progress_bar("Generating", show=use_tqdm and len(encoded) > 1) as progress,
        ):
            for prompt, params, answers in zip(encoded, sampling_params, requests, strict=True):
                progress(len(results), len(encoded))
                outputs = [self._wait(answer, whole=True) for answer in answers.values()]
                result = RequestOutput(str(min(answers)), prompt.text, prompt.ids, outputs)
                _describe_prompt(result, params, answers[min(answers)])
                results.append(result)
        return results

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or a list of them."""
        template = ChatTemplate(self.tokenizer, chat_template, for_tools=bool(tools))
        variables = {"add_generation_prompt": add_generation_prompt, "tools": tools}
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise Error(
                f"chat_template_kwargs: expected a dict, found {chat_template_kwargs!r:.60}"
            )
        variables.update(chat_template_kwargs or {})
        several = isinstance(messages, list | tuple) and any(
            isinstance(item, list | tuple) for item in messages
        )
        conversations: Any = messages if several else [messages]
        prompts = [template.prompt(conversation, **variables) for conversation in conversations]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> Generator[CompletionOutput, None, None]:
        """Yields the new text and token ids as they come. Closing the generator ends the work."""
        params = _checked(sampling_params)
        if params.n != 1:
            raise Error(f"n: a stream holds one answer, found n={params.n}")
        with self._requests([self._encode(prompt)], [params]) as requests:
            (answer,) = requests[0].values()
            while not (news := self._wait(answer, whole=False)).finished():
                yield news
        yield news

    def logits(self, token_ids: Any, *, chunk_tokens: int = 0) -> Any:
        """float32 [tokens, vocabulary], as the kind of array that `token_ids` is, else NumPy.

        With `chunk_tokens=1` the ids are read one at a time, as decoding reads them.
        """
        from nybble.arrays import ArrayKind, import_array

        ids = checks.integers("token_ids", token_ids)
        is_foreign = hasattr(token_ids, "__dlpack__") and type(token_ids).__module__ != "numpy"
        kind = import_array("token_ids", token_ids)[1] if is_foreign else ArrayKind()
        return kind.export(self.engine.logits(ids, checks.integer("chunk_tokens", chunk_tokens)))

    def explain(self, tokens: int = 1) -> dict[str, Any]:
        """What `nybble explain --json` prints, for a step of `tokens` tokens."""
        return self.engine.explain(checks.integer("tokens", tokens, least=1))

    def submit(
        self,
        ids: Sequence[int],
        params: SamplingParams,
        index: int = 0,
        *,
        cache_salt: str = "",
        masked: bool = False,
    ) -> int:
        """Queues answer `index` of the `n` in `engine`, for a caller that runs the steps itself."""
        native = params.to_native(index)
        native.cache_salt = checks.text("cache_salt", cache_salt)
        native.masked = masked
        # Fine-tuned models often name their end of turn only in the tokenizer's config.
        if self.has_tokenizer and not params.ignore_eos:
            eos = self.tokenizer.special_id("eos_token")
            if eos is not None and eos < self.info["vocabulary"]:
                native.stop_token_ids = [*params.stop_token_ids, eos]
        return self.engine.submit(ids, native)

    def _encode(self, prompt: Prompt) -> _Encoded:
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        if unknown := prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
            raise Error(f"prompt: '{min(unknown)}' is not implemented")
        text, ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
        if ids is None:
            ids = self.tokenizer.encode(checks.text("prompt", text))
        else:
            ids = checks.integers("prompt_token_ids", ids)
        return _Encoded(text, ids, prompt.get("cache_salt") or "")

    @contextmanager
    def _requests(
        self, prompts: Sequence[_Encoded], params: Sequence[SamplingParams]
    ) -> Iterator[list[dict[int, Answer]]]:
        """Submits each prompt `n` times. Whatever is unfinished on leaving is cancelled."""
        requests: list[dict[int, Answer]] = [{} for _ in prompts]
        try:
            with self._lock:
                for answers, prompt, its_params in zip(requests, prompts, params, strict=True):
                    for index in range(its_params.n):
                        request = self._submit(prompt, its_params, index)
                        answers[request] = self._open[request]
            yield requests
        finally:
            with self._lock:
                for answers in requests:
                    for request in answers:
                        self._close(request)

    def _submit(self, prompt: _Encoded, params: SamplingParams, index: int) -> int:
        if params.stop and not params.detokenize:
            raise Error("stop: stop strings need detokenize=True")
        has_text = params.detokenize and (self.has_tokenizer or params.stop)
        answer = Answer(index, params, self.tokenizer if has_text else None)
        request = self.submit(prompt.ids, params, index, cache_salt=prompt.cache_salt)
        self._open[request] = answer
        return request

    def _close(self, request: int) -> None:
        if self._open.pop(request, None) is not None:
            self.engine.cancel(request)

    def _wait(self, answer: Answer, *, whole: bool) -> CompletionOutput:
        """Steps the engine until `answer` has finished, or just has news."""
        while True:
            with self._lock:
                if answer.finish_reason == "error":
                    raise Error("the model's logits are not finite: its weights may be damaged")
                if answer.finish_reason or (not whole and answer.has_news()):
                    return answer.take()
                for new in self.engine.step():
                    if (growing := self._open.get(new.request)) is not None:
                        growing.receive(new)
                        if growing.finish_reason:
                            self._close(new.request)


def _checked(params: Any) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        raise Error(f"sampling_params: expected SamplingParams, found {type(params).__name__}")
    return params or SamplingParams()


def _describe_prompt(result: RequestOutput, params: SamplingParams, answer: Answer) -> None:
    assert answer.first is not None
    result.num_cached_tokens = answer.first.cached_tokens
    if params.prompt_logprobs is not None:
        scored = map(answer.spell_out, result.prompt_token_ids[1:], answer.first.prompt_logprobs)
        result.prompt_logprobs = [None, *scored]


def _as_list(prompts: Any) -> list[Prompt]:
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str | Mapping):
        return [prompts]
    if isinstance(prompts, bytes) or not isinstance(prompts, Iterable):
        raise Error(f"prompts: expected text or token ids, found {type(prompts).__name__}")
    items: list[Any] = list(prompts)
    return [items] if items and isinstance(items[0], Number) else items
