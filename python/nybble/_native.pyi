from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

_Report: TypeAlias = dict[str, Any]
_Progress: TypeAlias = Callable[[int, int], None]

version: str
built_with_cuda: bool

class Error(Exception): ...

def has_gpu() -> bool: ...

class Tensor:
    @staticmethod
    def from_dlpack(array: object, bfloat16_bits: bool = False) -> Tensor: ...
    def to_dlpack(self, bfloat16_bits: bool = False) -> Any: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    def to_host(self, stream: int, /) -> Tensor: ...
    def upload(self, device: str, /) -> Tensor: ...

class QuantizedTensor:
    def __init__(
        self,
        format: str,
        shape: Sequence[int],
        codes: Tensor,
        scales: Tensor,
        global_scale: Tensor | None,
    ) -> None: ...
    @property
    def format(self) -> str: ...
    @property
    def shape(self) -> list[int]: ...
    @property
    def codes(self) -> Tensor: ...
    @property
    def scales(self) -> Tensor: ...
    @property
    def global_scale(self) -> Tensor | None: ...
    def dequantize(self) -> Tensor: ...

def quantize(x: Tensor, format: str, /) -> QuantizedTensor: ...

class Parameter:
    def __init__(self, values: Tensor | QuantizedTensor = ..., /) -> None: ...

class Linear:
    def __init__(
        self, weight: Parameter, bias: Parameter, activations: str, threads: int
    ) -> None: ...
    def run(self, x: Tensor, stream: int, /) -> Tensor: ...
    def explain(self, tokens: int, target: str, /) -> _Report: ...

class MoE:
    def __init__(
        self,
        up: Parameter,
        down: Parameter,
        gate: Parameter,
        up_bias: Parameter,
        down_bias: Parameter,
        gate_bias: Parameter,
        activation: str,
        routing: str,
        top_k: int,
        activations: str,
        threads: int,
    ) -> None: ...
    def run(self, x: Tensor, router_logits: Tensor, stream: int, /) -> Tensor: ...
    def explain(self, tokens: int, target: str, /) -> _Report: ...

class ModelOptions:
    def __init__(
        self,
        device: str,
        threads: int,
        quantize: str | None,
        activations: str,
        kv_cache_dtype: str,
        tensor_parallel_size: int,
        random_weights: bool,
        max_context: int,
        max_sequences: int,
        max_step_tokens: int,
    ) -> None: ...

class LLM:
    def __init__(self, folder: str, options: ModelOptions, progress: _Progress, /) -> None: ...
    def info(self) -> _Report: ...
    def explain(self, tokens: int, /) -> _Report: ...
    def submit(
        self,
        prompt: Sequence[int],
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        min_p: float | None,
        seed: int | None,
        max_tokens: int | None,
        stop_token_ids: Sequence[int],
        ignore_eos: bool,
    ) -> int: ...
    def step(self) -> list[tuple[int, int, str | None]]: ...
    def cancel(self, request: int, /) -> None: ...
    def logits(self, ids: Sequence[int], chunk_tokens: int, /) -> Tensor: ...

def explain_model(folder: str, options: ModelOptions, tokens: int, target: str, /) -> _Report: ...
def measure_device(device: str, threads: int, /) -> tuple[_Report, float]: ...

class MoeBench:
    def __init__(
        self,
        hidden: int,
        intermediate: int,
        experts: int,
        top_k: int,
        activation: str,
        gated: bool,
        biases: bool,
        format: str,
        activations: str,
        device: str,
        threads: int,
    ) -> None: ...
    def run(self, tokens: int, read_bytes_per_second: float, /) -> _Report: ...

def bench_model(
    folder: str,
    options: ModelOptions,
    progress: _Progress,
    context: int,
    batch: int,
    steps: int,
    temperature: float | None,
    profile: bool,
) -> _Report: ...
