"""The module that `compile` returns."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from nybble._native import Error
from nybble.explanation import Explanation
from nybble.torch.steps import Plan, ProgramStep, Slot, TorchStep


class CompiledModule(torch.nn.Module):  # type: ignore[misc]
    """Takes and returns what the original module did. It holds its own copy of the weights."""

    def __init__(
        self,
        plan: Plan,
        in_spec: pytree.TreeSpec,
        out_spec: pytree.TreeSpec,
        argument_names: Sequence[str],
    ) -> None:
        super().__init__()
        self._plan = plan
        self._in_spec = in_spec
        self._out_spec = out_spec
        args, kwargs = pytree.tree_unflatten(plan.inputs, in_spec)
        self._positional = len(args)
        numbered = [f"argument {i}" for i in range(len(argument_names), len(args))]
        self._names = [*argument_names[: len(args)], *numbered, *kwargs]

    @property
    def torch_ops(self) -> list[str]:
        """The ops that run in PyTorch; none if the module compiled whole."""
        return sorted({str(step.op) for step in self._plan.torch_steps if step.is_op})

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs, spec = pytree.tree_flatten(self._as_exported(args, kwargs))
        if spec != self._in_spec:
            raise Error("inputs: expected them nested as the examples were, found another nesting")
        for expected, x in zip(self._plan.inputs, inputs, strict=True):
            self._check(expected, x)
        return pytree.tree_unflatten(self._plan.run(inputs), self._out_spec)

    def explain(
        self, shapes: Sequence[Sequence[int]] | None = None, target: str | None = None
    ) -> Explanation:
        """Each op's kernel, by default at the examples' shapes and on their device."""
        if shapes is not None and self._plan.torch_steps:
            raise Error("shapes: expected none, as parts of this module run in PyTorch")
        report = Explanation(device={"name": "PyTorch"}, activations="full", formats=[], ops=[])
        report.update(weight_bytes=0, scratch_bytes=0)
        for step in self._plan.steps:
            if isinstance(step, ProgramStep):
                part = step.program.explain(shapes, target or str(self._plan.device))
                for key in ("formats", "ops", "weight_bytes", "scratch_bytes"):
                    part[key] = report[key] + part[key]
                report = part
            elif step.is_op:
                report["ops"].append(_describe(step))
        return report

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file for `nybble.load` or C++. It suits every device and needs no PyTorch."""
        if self._plan.torch_steps:
            raise Error(f"cannot save a program that needs PyTorch for {', '.join(self.torch_ops)}")
        if not all(isinstance(x, Slot | None) for x in self._plan.results) or not self._plan.steps:
            raise Error("cannot save a program whose results are not all tensors")
        (step,) = self._plan.steps
        assert isinstance(step, ProgramStep)
        numbers = {slot: i for i, slot in enumerate(step.outputs)}
        results = _as_json(pytree.tree_unflatten(self._plan.results, self._out_spec), numbers)
        program = copy.copy(step.program)
        program.signature = replace(program.signature, results=results)
        program.save(path)

    def _as_exported(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Arguments may come by position or by name, whichever way the examples did."""
        names = self._names[len(args) :]
        if len(args) > len(self._names) or set(names) != set(kwargs):
            found = ", ".join([f"{len(args)} by position", *kwargs])
            raise Error(f"inputs: expected {', '.join(self._names)}; found {found}")
        values = [*args, *(kwargs[name] for name in names)]
        named = zip(self._names[self._positional :], values[self._positional :], strict=True)
        return tuple(values[: self._positional]), dict(named)

    def _check(self, expected: Any, x: Any) -> None:
        """Programs check their own inputs' types and shapes."""
        if not isinstance(expected, Slot):
            if isinstance(x, torch.Tensor) or x != expected:
                raise Error(f"inputs: expected {expected!r}, which export fixed; found {x!r:.60}")
        elif isinstance(expected.traced, torch.Tensor):
            if not isinstance(x, torch.Tensor):
                raise Error(f"{expected.name}: expected a tensor, found {type(x).__name__}")
            if x.dtype != expected.traced.dtype:
                wanted, found = (str(t.dtype).removeprefix("torch.") for t in (expected.traced, x))
                raise Error(f"{expected.name}: expected {wanted}, found {found}")
            if self._plan.torch_steps:
                _check_for_torch(expected, x)


def _check_for_torch(slot: Slot, x: torch.Tensor) -> None:
    """Ops left to PyTorch hold constants on the examples' device, and may run before a program."""
    traced = slot.traced
    if x.device != traced.device:
        raise Error(
            f"{slot.name}: expected it on {traced.device}, where parts of this module run in"
            f" PyTorch; found it on {x.device}"
        )
    pairs = zip(traced.shape, x.shape, strict=False)
    if x.ndim != traced.ndim or any(isinstance(a, int) and a != b for a, b in pairs):
        raise Error(f"{slot.name}: expected shape {list(traced.shape)}, found {list(x.shape)}")


def _describe(step: TorchStep) -> dict[str, Any]:
    return {
        "name": step.scope,
        "op": str(step.op),
        "problem": "",
        "kernel": "pytorch",
        "plan": step.reason or "named in torch_executed_ops",
        "estimated_microseconds": None,
        "rejected": {},
    }


def _as_json(results: Any, numbers: Mapping[Slot, int]) -> Any:
    if isinstance(results, Mapping):
        return {str(key): _as_json(item, numbers) for key, item in results.items()}
    if isinstance(results, list | tuple):
        return [_as_json(item, numbers) for item in results]
    if results is None or isinstance(results, Slot):
        return numbers.get(results)  # type: ignore[arg-type]
    return _as_json(pytree.tree_leaves(results), numbers)
