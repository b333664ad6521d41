import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

_Report: TypeAlias = dict[str, Any]
_Progress: TypeAlias = Callable[[int, int], None]

version: str
built_with_cuda: bool
max_logprobs: int

class Error(Exception): ...

def has_gpu() -> bool: ...

class Tensor:
    @staticmethod
    def from_dlpack(array: object, bfloat16_bits: bool = False) -> Tensor: ...
    def to_dlpack(self, bfloat16_bits: bool = False) -> Any: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> list[int]: ...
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

class MoeOverlap(enum.Enum):
    auto = 0
    on = 1
    off = 2

class KernelOptions:
    def __init__(
        self, forced: str, excluded: list[str], log: bool, moe_overlap: MoeOverlap, target: str, /
    ) -> None: ...

class ProgramOptions:
    def __init__(self, activations: str, threads: int, kernels: KernelOptions, /) -> None: ...

class Rounding:
    def __init__(self, format: str = ..., amax: float = ..., /) -> None: ...

class Linear:
    def __init__(
        self, weight: Parameter, bias: Parameter, round_input: Rounding, options: ProgramOptions, /
    ) -> None: ...
    def run(self, x: Tensor, stream: int, /) -> Tensor: ...
    def explain(self, tokens: int, target: str, /) -> _Report: ...

class Program:
    @staticmethod
    def load(path: str, options: ProgramOptions, /) -> Program: ...
    def save(self, path: str, notes: str, /) -> None: ...
    @property
    def notes(self) -> str: ...
    @property
    def input_names(self) -> list[str]: ...
    @property
    def output_names(self) -> list[str]: ...
    def run(self, inputs: Sequence[Tensor], stream: int, /) -> list[Tensor]: ...
    def explain(self, shapes: Sequence[Sequence[int]], target: str, /) -> _Report: ...

class Function(enum.Enum):
    abs = 0
    sqrt = 1
    rsqrt = 2
    exp = 3
    log = 4
    sin = 5
    cos = 6
    tanh = 7
    erf = 8
    sigmoid = 9
    floor = 10
    round = 11
    add = 12
    subtract = 13
    multiply = 14
    divide = 15
    power = 16
    maximum = 17
    minimum = 18
    equal = 19
    less = 20
    less_equal = 21
    where = 22

class Reduction(enum.Enum):
    sum = 0
    mean = 1
    max = 2
    argmax = 3
    softmax = 4
    cumulative_sum = 5

class Size:
    def __init__(self, number: int, /) -> None: ...
    def __mul__(self, other: Size, /) -> Size: ...

class Expr: ...

class ProgramBuilder:
    def symbol(self, name: str, most: int, /) -> Size: ...
    def sum(self, terms: Sequence[Size], /) -> Size: ...
    def input(self, name: str, dtype: str, shape: Sequence[Size], /) -> Expr: ...
    def output(self, x: Expr, name: str, /) -> None: ...
    def constant(self, values: Tensor, /) -> Expr: ...
    def set_scope(self, scope: str, /) -> None: ...
    def shape(self, x: Expr, /) -> list[Size]: ...
    def linear(self, x: Expr, weight: Parameter, bias: Parameter, /) -> Expr: ...
    def convolve(
        self,
        x: Expr,
        weight: Parameter,
        bias: Parameter,
        size: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        /,
    ) -> Expr: ...
    def matmul(self, a: Expr, b: Expr, /) -> Expr: ...
    def attention(
        self,
        queries: Expr,
        keys: Expr,
        values: Expr,
        scale: float | None,
        causal: bool,
        mask: Expr | None,
        bounds: Expr | None,
    ) -> Expr: ...
    def embedding(self, ids: Expr, table: Parameter, /) -> Expr: ...
    def rms_norm(self, x: Expr, gain: Parameter, epsilon: float, /) -> Expr: ...
    def layer_norm(self, x: Expr, gain: Parameter, bias: Parameter, epsilon: float, /) -> Expr: ...
    def activate(self, x: Expr, activation: str, /) -> Expr: ...
    def elementwise(self, function: Function, operands: Sequence[Expr | float], /) -> Expr: ...
    def reduce(self, x: Expr, reduction: Reduction, axis: int, /) -> Expr: ...
    def quantize(self, x: Expr, format: str, amax: float, /) -> Expr: ...
    def cast(self, x: Expr, dtype: str, /) -> Expr: ...
    def reshape(self, x: Expr, shape: Sequence[Size], /) -> Expr: ...
    def permute(self, x: Expr, axes: Sequence[int], /) -> Expr: ...
    def expand(self, x: Expr, shape: Sequence[Size], /) -> Expr: ...
    def slice(self, x: Expr, axis: int, first: Size, count: Size, step: int, /) -> Expr: ...
    def concat(self, parts: Sequence[Expr], axis: int, /) -> Expr: ...
    def take(self, x: Expr, indices: Expr, axis: int, /) -> Expr: ...
    def compile(self, options: ProgramOptions, quantize: str | None) -> Program: ...

class MoeParameters:
    up: Parameter
    down: Parameter
    gate: Parameter
    up_bias: Parameter
    down_bias: Parameter
    gate_bias: Parameter
    choice_bias: Parameter
    shared_up: Parameter
    shared_down: Parameter
    shared_gate: Parameter
    top_k: int
    groups: int
    top_groups: int
    scores_per_group: int
    scale: float
    weigh_inputs: bool
    round_input: Rounding
    round_inner: Rounding

class MoE:
    def __init__(
        self, parameters: MoeParameters, activation: str, routing: str, options: ProgramOptions, /
    ) -> None: ...
    def run(self, x: Tensor, router_logits: Tensor, stream: int, /) -> Tensor: ...
    def explain(self, tokens: int, target: str, /) -> _Report: ...

class QuantizeOptions:
    method: str
    dialect: str
    exclude: list[str]
    only_experts: bool
    calibration: list[list[int]]
    weight_only: bool
    fp8_kv_cache: bool
    shard_bytes: int
    device: str
    threads: int

def quantize_model(
    folder: str, output: str, format: str, options: QuantizeOptions, progress: _Progress, /
) -> _Report: ...
def evaluate_model(
    model: LLM, base: LLM | None, sequences: list[list[int]], progress: _Progress
) -> _Report: ...

class ModelOptions:
    expert_parallel: bool
    one_rank_alone: bool
    only_experts: bool
    def use_ranks(self, connect: Callable[[], tuple[int, float]], /) -> None: ...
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
        kv_cache_tokens: int,
        memory_share: float,
        prefix_caching: bool,
        kernels: KernelOptions,
    ) -> None: ...

class SamplingParams:
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    max_tokens: int | None
    min_tokens: int
    stop_token_ids: list[int]
    ignore_eos: bool
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: list[tuple[int, float]]
    allowed_token_ids: list[int]
    masked: bool
    logprobs: int | None
    prompt_logprobs: int | None
    cache_salt: str

class Logprobs:
    logprob: float
    rank: int
    top: list[tuple[int, float]]

class NewToken:
    request: int
    token: int
    finish_reason: str | None
    logprobs: Logprobs | None
    cached_tokens: int
    queued_seconds: float
    prompt_logprobs: list[Logprobs]

class EngineStats:
    running: int
    waiting: int
    cache_usage: float
    computed_tokens: int
    preemptions: int
    prefix_queried_tokens: int
    prefix_hit_tokens: int

class LLM:
    def __init__(self, folder: str, options: ModelOptions, progress: _Progress, /) -> None: ...
    def info(self) -> _Report: ...
    def explain(self, tokens: int, /) -> _Report: ...
    def submit(self, prompt: Sequence[int], params: SamplingParams, /) -> int: ...
    def step(self) -> list[NewToken]: ...
    def cancel(self, request: int, /) -> None: ...
    def allow_tokens(self, request: int, bits: bytes, /) -> None: ...
    def stats(self) -> EngineStats: ...
    def logits(self, ids: Sequence[int], chunk_tokens: int, /) -> Tensor: ...
    def inject_failure(self, message: str, /) -> None: ...

class StepLoop:
    def __init__(self, llm: LLM, /) -> None: ...
    def fileno(self) -> int: ...
    def take(self) -> tuple[list[NewToken], list[int]]: ...

def serve_as_rank(descriptor: int, timeout: float, mpi: str, nccl: str, /) -> None: ...
def explain_model(folder: str, options: ModelOptions, tokens: int, target: str, /) -> _Report: ...
def measure_device(device: str, threads: int, /) -> tuple[_Report, float]: ...

class LayerBench:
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
        device: str,
        options: ProgramOptions,
    ) -> None: ...
    def run(self, tokens: int, skewed: bool, read_bytes_per_second: float, /) -> _Report: ...

def router_logits(tokens: int, experts: int, top_k: int, skewed: bool, seed: int, /) -> Tensor: ...

class AttentionPhase(enum.Enum):
    prefill = 0
    decode = 1
    encode = 2

def bench_attention(
    phase: AttentionPhase,
    heads: int,
    kv_heads: int,
    head_size: int,
    sequences: int,
    tokens: int,
    fp8_cache: bool,
    device: str,
    options: ProgramOptions,
    /,
) -> tuple[_Report, Tensor, Tensor]: ...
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
