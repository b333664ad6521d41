"""The options that the commands, `LLM` and the layers share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from nybble import _native, checks

# One shell pattern, or several.
Patterns: TypeAlias = str | Sequence[str] | None

_LONGEST_TIMEOUT = 86400


def kernel_options(
    kernel: str | None,
    exclude_kernel: Patterns,
    log_kernels: bool,
    moe_overlap: str = "auto",
    target: str | None = None,
) -> _native.KernelOptions:
    overlap = _native.MoeOverlap.__members__.get(checks.text("moe_overlap", moe_overlap))
    if overlap is None:
        raise _native.Error(f"moe_overlap: expected auto, on or off, found '{moe_overlap}'")
    patterns = [] if exclude_kernel is None else exclude_kernel
    if isinstance(patterns, str) or not isinstance(patterns, Sequence):
        patterns = [patterns]
    return _native.KernelOptions(
        "" if kernel is None else checks.text("kernel", kernel),
        [checks.text("exclude_kernel", pattern) for pattern in patterns],
        bool(log_kernels),
        overlap,
        checks.text("target", target or ""),
    )


def program_options(
    activations: str, threads: int | None, kernels: _native.KernelOptions
) -> _native.ProgramOptions:
    return _native.ProgramOptions(
        checks.text("activations", activations), checks.integer("threads", threads or 0), kernels
    )


def only_experts(only: str | None) -> bool:
    if only not in (None, "experts"):
        raise _native.Error(f"only: expected 'experts', found {only!r:.60}")
    return only is not None


@dataclass(frozen=True)
class ModelOptions:
    device: str = "auto"
    quantize: str | None = None
    activations: str = "auto"
    kv_cache_dtype: str = "auto"
    tensor_parallel_size: int = 1
    enable_expert_parallel: bool = False
    rank_timeout: float = 60
    threads: int | None = None
    random_weights: bool = False
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_tokens: int | None = None
    gpu_memory_utilization: float | None = None
    enable_prefix_caching: bool = True
    kernel: str | None = None
    exclude_kernel: Patterns = None
    log_kernels: bool = False
    moe_overlap: str = "auto"
    target: str | None = None
    only: str | None = None

    def to_native(self) -> _native.ModelOptions:
        def count(name: str) -> int:
            return checks.integer(name, getattr(self, name) or 0)

        native = _native.ModelOptions(
            device=checks.text("device", str(self.device)),
            threads=count("threads"),
            quantize=None if self.quantize is None else checks.text("quantize", self.quantize),
            activations=checks.text("activations", self.activations),
            kv_cache_dtype=checks.text("kv_cache_dtype", self.kv_cache_dtype),
            tensor_parallel_size=count("tensor_parallel_size"),
            random_weights=bool(self.random_weights),
            max_context=count("max_model_len"),
            max_sequences=count("max_num_seqs"),
            max_step_tokens=count("max_num_batched_tokens"),
            kv_cache_tokens=count("kv_cache_tokens"),
            memory_share=checks.real("gpu_memory_utilization", self.gpu_memory_utilization or 0),
            prefix_caching=bool(self.enable_prefix_caching),
            kernels=kernel_options(
                self.kernel, self.exclude_kernel, self.log_kernels, self.moe_overlap, self.target
            ),
        )
        native.only_experts = only_experts(self.only)
        native.expert_parallel = bool(self.enable_expert_parallel)
        timeout = checks.real("rank_timeout", self.rank_timeout)
        if not 0 < timeout <= _LONGEST_TIMEOUT:
            raise _native.Error(
                f"rank_timeout: expected above 0 and at most {_LONGEST_TIMEOUT} s, found {timeout}"
            )
        if (size := count("tensor_parallel_size")) > 1:
            from nybble.ranks import launcher

            native.use_ranks(launcher.ranks_for(size, timeout).connect)
        return native
