"""The arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from typing import Annotated

import typer

FORMATS = "nvfp4, mxfp4, mxfp8, fp8, fp8-channel, fp8-block, int8 or int4"
TEXT_FILE = 'Plain text, or a .jsonl file with "text" or "messages" on each line.'
LARGEST_COUNT = 2**31 - 1

_PANEL = "Model"
_KERNEL_PANEL = "Kernels"
_RANK_PANEL = "Several devices"

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hugging Face Hub name.")]
Revision = Annotated[
    str | None, typer.Option(help="A branch, tag or commit on the Hub.", rich_help_panel=_PANEL)
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.", rich_help_panel=_PANEL)]
Quantize = Annotated[
    str | None,
    typer.Option(
        metavar="FORMAT",
        help=f"Quantize 16-bit weights while loading: {FORMATS}.",
        rich_help_panel=_PANEL,
    ),
]
Only = Annotated[
    str | None,
    typer.Option(
        metavar="experts", help="Quantize the routed experts alone.", rich_help_panel=_PANEL
    ),
]
Context = Annotated[int, typer.Option(min=2, help="The most tokens in one sequence.")]
Activations = Annotated[
    str, typer.Option(help="auto, full, checkpoint, fp8 or int8.", rich_help_panel=_PANEL)
]
KvCacheDtype = Annotated[str, typer.Option(help="auto, bf16 or fp8.", rich_help_panel=_PANEL)]
TensorParallelSize = Annotated[
    int,
    typer.Option(
        "--tensor-parallel-size",
        "-tp",
        help="Devices to split the model over.",
        rich_help_panel=_RANK_PANEL,
    ),
]
ExpertParallel = Annotated[
    bool,
    typer.Option(
        "--enable-expert-parallel",
        help="Give each device whole experts, rather than a slice of each.",
        rich_help_panel=_RANK_PANEL,
    ),
]
RankTimeout = Annotated[
    float,
    typer.Option(
        metavar="SECONDS",
        help="End the job if a rank makes no progress for this long.",
        rich_help_panel=_RANK_PANEL,
    ),
]
Threads = Annotated[
    int | None,
    typer.Option(help="CPU threads; by default all that may be used.", rich_help_panel=_PANEL),
]
LlamaCppTypes = Annotated[
    str,
    typer.Option(
        help="llama.cpp's types for the quantized weights, with commas: same, q4_0, q4_k, q8_0."
    ),
]
RandomWeights = Annotated[
    bool,
    typer.Option(
        "--random-weights",
        help="Make up the weights: needs only the config.",
        rich_help_panel=_PANEL,
    ),
]
Kernel = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Run every op of its kind on this kernel, or say why not.",
        rich_help_panel=_KERNEL_PANEL,
    ),
]
ExcludeKernel = Annotated[
    list[str] | None,
    typer.Option(
        metavar="GLOB", help="Rule out kernels; may be repeated.", rich_help_panel=_KERNEL_PANEL
    ),
]
LogKernels = Annotated[
    bool,
    typer.Option(
        "--log-kernels", help="Report the kernels that are launched.", rich_help_panel=_KERNEL_PANEL
    ),
]
MoeOverlap = Annotated[
    str,
    typer.Option(
        help="auto, on or off: start the experts' second product during their first.",
        rich_help_panel=_KERNEL_PANEL,
    ),
]
Target = Annotated[
    str | None,
    typer.Option(
        metavar="CARD",
        help="Take the kernels of another card or architecture: a100, rtx5090, sm_100.",
        rich_help_panel=_KERNEL_PANEL,
    ),
]
Temperature = Annotated[
    float | None, typer.Option(help="0 is greedy. By default the model's own setting.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def _model_options(
    *,
    revision: Revision = None,
    device: Device = "auto",
    quantize: Quantize = None,
    only: Only = None,
    activations: Activations = "auto",
    kv_cache_dtype: KvCacheDtype = "auto",
    tensor_parallel_size: TensorParallelSize = 1,
    enable_expert_parallel: ExpertParallel = False,
    rank_timeout: RankTimeout = 60,
    threads: Threads = None,
    random_weights: RandomWeights = False,
    kernel: Kernel = None,
    exclude_kernel: ExcludeKernel = None,
    moe_overlap: MoeOverlap = "auto",
    log_kernels: LogKernels = False,
    target: Target = None,
) -> None:
    """Only its signature is used. The names are those of `LLM`'s keywords."""


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options for loading a model, which arrive in its final `**options`."""
    *own, _ = inspect.signature(command).parameters.values()
    shared = inspect.signature(_model_options).parameters.values()
    vars(command)["__signature__"] = inspect.Signature([*own, *shared])
    return command
