"""What an exported program becomes: programs, and between them any ops left to PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx.node import map_aggregate

from nybble.program import Program
from nybble.torch.sizes import Bindings


@dataclass(frozen=True, eq=False)
class Slot:
    """A value that exists only during a call: an input, or the result of a step."""

    name: str
    traced: Any


@dataclass
class ProgramStep:
    program: Program
    inputs: list[Slot]
    outputs: list[Slot]


@dataclass
class TorchStep:
    scope: str
    op: Any
    args: Any
    kwargs: Any
    output: Slot
    reason: str | None  # None if the caller asked for it.

    @property
    def is_op(self) -> bool:
        """Other steps only pick a result or do arithmetic on Python's numbers."""
        return isinstance(self.op, torch._ops.OperatorBase)

    @property
    def inputs(self) -> list[Slot]:
        leaves: list[Any] = []
        map_aggregate((self.args, self.kwargs), leaves.append)
        return [leaf for leaf in leaves if isinstance(leaf, Slot)]


class Plan:
    def __init__(
        self,
        inputs: list[Any],
        steps: list[ProgramStep | TorchStep],
        results: list[Any],
        device: torch.device,
    ) -> None:
        # Slots, and the constants that export took in place of other arguments.
        self.inputs = inputs
        self.steps = steps
        # Slots, constants and sizes.
        self.results = results
        self.device = device
        self.torch_steps = [step for step in steps if isinstance(step, TorchStep)]
        self._needs_sizes = bool(self.torch_steps) or any(
            isinstance(result, sympy.Basic) for result in results
        )
        last_use = {slot: i for i, step in enumerate(steps) for slot in step.inputs}
        for result in results:
            if isinstance(result, Slot):
                last_use.pop(result, None)
        self._expiring: list[list[Slot]] = [[] for _ in steps]
        for slot, i in last_use.items():
            self._expiring[i].append(slot)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        values = {
            slot: x for slot, x in zip(self.inputs, inputs, strict=True) if isinstance(slot, Slot)
        }
        bindings = Bindings()
        if self._needs_sizes:
            for slot, x in values.items():
                bindings.learn(slot.traced, x)

        def fill(x: Any) -> Any:
            return values[x] if isinstance(x, Slot) else bindings.resolve(x)

        for step, expiring in zip(self.steps, self._expiring, strict=True):
            if isinstance(step, ProgramStep):
                outputs = step.program.run([values[slot] for slot in step.inputs])
                values.update(zip(step.outputs, outputs, strict=True))
            else:
                args, kwargs = map_aggregate((step.args, step.kwargs), fill)
                with torch.no_grad():
                    values[step.output] = step.op(*args, **kwargs)
                bindings.learn(step.output.traced, values[step.output])
            for slot in expiring:
                del values[slot]
        return [x.clone() if isinstance(x, torch.Tensor) else fill(x) for x in self.results]
