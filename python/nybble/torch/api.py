"""`compile`, with the arguments that Torch-TensorRT takes."""

import os
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from nybble import checks
from nybble._native import Error
from nybble.options import Patterns, kernel_options, program_options
from nybble.torch.export import export
from nybble.torch.module import CompiledModule
from nybble.torch.partition import Options, partition
from nybble.torch.steps import Plan

# Torch-TensorRT's settings for things that nybble decides itself or does not have.
WITHOUT_MEANING = frozenset(
    """
    assume_dynamic_shape_support cache_built_engines cpu_memory_budget custom_engine_cache debug
    decompose_attention device disable_tf32 dla_global_dram_size dla_local_dram_size dla_sram_size
    dynamically_allocate_resources enable_experimental_decompositions enable_resource_partitioning
    enable_weight_streaming enabled_precisions engine_cache_dir engine_cache_size engine_capability
    hardware_compatible immutable_weights ir l2_limit_for_tiling lazy_engine_init make_refittable
    max_aux_streams min_block_size num_avg_timing_iters offload_module_to_cpu optimization_level
    pass_through_build_failures refit_identical_engine_weights reuse_cached_engines sparse_weights
    strip_engine_weights tiling_optimization_level timing_cache_path truncate_double
    truncate_long_and_double use_explicit_typing use_fast_partitioner use_fp32_acc
    use_python_runtime version_compatible workspace_size
    """.split()  # noqa: SIM905
)
# Products in 8 bits need weights in 8 bits too.
_WEIGHTS_FOR = {"fp8": "fp8-channel", "int8": "int8"}


def compile(
    module: torch.nn.Module | ExportedProgram,
    inputs: Any = None,
    *,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    activations: str = "auto",
    quantize: str | None = None,
    require_full_compilation: bool = False,
    torch_executed_ops: Collection[Any] | None = None,
    threads: int | None = None,
    kernel: str | None = None,
    exclude_kernel: Patterns = None,
    log_kernels: bool = False,
    **settings: Any,
) -> CompiledModule:
    """Compiles a module for inference, from its example inputs, or else an exported program.

    `dynamic_shapes` is that of `torch.export.export`. An exported program already holds its inputs'
    types and shapes, so it needs no examples. `settings` are Torch-TensorRT's other keywords.
    """
    if unknown := sorted(set(settings) - WITHOUT_MEANING):
        warnings.warn(f"nybble does not know, and ignores: {', '.join(unknown)}", stacklevel=2)
    if quantize is None and activations in _WEIGHTS_FOR:
        quantize = _WEIGHTS_FOR[activations]
    options = Options(
        program_options(activations, threads, kernel_options(kernel, exclude_kernel, log_kernels)),
        activations,
        None if quantize is None else checks.text("quantize", quantize),
        {str(op).removeprefix("torch.ops.") for op in torch_executed_ops or ()},
    )
    if isinstance(module, ExportedProgram):
        if dynamic_shapes is not None:
            raise Error("dynamic_shapes: expected none, as export has already fixed the shapes")
        exported = module
    elif isinstance(module, torch.nn.Module):
        args = _examples(inputs, arg_inputs, kwarg_inputs)
        exported = export(module, args, kwarg_inputs or {}, dynamic_shapes)
    else:
        raise Error(f"expected a module or an ExportedProgram, found {type(module).__name__}")

    plan = partition(exported, options)
    _report_fallback(plan, require_full_compilation)
    call = exported.module_call_graph[0].signature
    return CompiledModule(plan, call.in_spec, call.out_spec, call.forward_arg_names or [])


def save(module: CompiledModule, file_path: str | os.PathLike[str], **_: Any) -> None:
    """`module.save(file_path)`, as Torch-TensorRT spells it."""
    module.save(file_path)


def _examples(inputs: Any, arg_inputs: Any, kwarg_inputs: Mapping[str, Any] | None) -> Any:
    if inputs is not None and arg_inputs is not None:
        raise Error("expected inputs or arg_inputs, found both")
    args = arg_inputs if inputs is None else inputs
    if args is None and not kwarg_inputs:
        raise Error("inputs: expected examples to trace the module with, found none")
    if args is None:
        return ()
    return args if isinstance(args, list | tuple) else (args,)


def _report_fallback(plan: Plan, is_error: bool) -> None:
    reasons = {
        str(step.op): f"{step.op} in {step.scope} ({step.reason or 'in torch_executed_ops'})"
        for step in reversed(plan.torch_steps)
        if step.is_op and (is_error or step.reason)
    }
    if not reasons:
        return
    listed = "; ".join(reasons[op] for op in sorted(reasons))
    if is_error:
        raise Error(f"require_full_compilation is set, but these need PyTorch: {listed}")
    warnings.warn(f"nybble leaves these ops to PyTorch: {listed}", stacklevel=3)
