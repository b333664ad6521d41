"""`torch.compile(module, backend="nybble", options={...})`, with `compile`'s keywords as options.

Dynamo hands over a graph whose inputs include the weights. They are fixed at the first call, and
the graph is compiled again if one of them is replaced or changed in place.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import Dim

from nybble.torch import api
from nybble.torch.module import CompiledModule


def backend(
    graph: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Any:
    return _Lazy(graph, example_inputs, options or {}).run


def _is_weight(node: fx.Node, example: torch.Tensor) -> bool:
    is_marked = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(example, torch.nn.Parameter) or bool(is_marked)


def _is_boxed_float(node: fx.Node, example: torch.Tensor) -> bool:
    """With dynamic=True, Dynamo passes each float attribute as a tensor."""
    return example.dtype == torch.float64 and all(user.target == "item" for user in node.users)


def _version(weight: torch.Tensor) -> tuple[int, int]:
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


class _Lazy:
    def __init__(
        self, graph: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        self._graph = graph
        self._options = options
        self._compiled: dict[Any, tuple[CompiledModule, Any]] = {}
        # Each list holds positions among the graph's inputs.
        self._tensors: list[int] = []
        self._weights: list[int] = []
        self._numbers: list[int] = []
        self._dynamic: list[dict[int, Any]] = []
        # For each size that is an input of its own: a tensor and an axis that have it.
        self._sizes: dict[int, tuple[int, int]] = {}

        nodes = graph.graph.find_nodes(op="placeholder")
        axes: dict[str, tuple[int, int]] = {}
        for i, (node, example) in enumerate(zip(nodes, examples, strict=True)):
            if not isinstance(example, torch.Tensor) or _is_boxed_float(node, example):
                self._numbers.append(i)
            elif _is_weight(node, example):
                self._weights.append(i)
            else:
                shape = node.meta["example_value"].shape
                symbolic = {a: str(size) for a, size in enumerate(shape) if type(size) is not int}
                axes |= {size: (i, axis) for axis, size in symbolic.items()}
                self._tensors.append(i)
                self._dynamic.append(dict.fromkeys(symbolic, Dim.AUTO))
        for i in list(self._numbers):
            if (size := str(nodes[i].meta.get("example_value"))) in axes:
                self._sizes[i] = axes[size]
                self._numbers.remove(i)

    def run(self, *inputs: Any) -> Any:
        if not self._tensors:
            return self._graph(*inputs)
        numbers = tuple(float(inputs[i]) for i in self._numbers)
        weights = [inputs[i] for i in self._weights]
        # Dynamo gives modules of one class the same graph, so each set of weights has its entry.
        key = (numbers, *map(id, weights))
        versions = list(map(_version, weights))
        tensors = tuple(inputs[i] for i in self._tensors)
        if key not in self._compiled or self._compiled[key][1][0] != versions:
            module = _Fixed(self._graph, inputs, self._tensors, self._numbers, self._sizes)
            dynamic = (tuple(self._dynamic),)
            compiled = api.compile(module, (tensors,), dynamic_shapes=dynamic, **self._options)
            self._compiled[key] = compiled, (versions, self._forget_with(weights, key))
        return self._compiled[key][0](tensors)

    def _forget_with(self, weights: Sequence[torch.Tensor], key: Any) -> list[Any]:
        """An entry goes when one of its weights does, whose identity another could then take."""
        return [weakref.ref(x, lambda _: self._compiled.pop(key, None)) for x in weights]


class _Fixed(torch.nn.Module):  # type: ignore[misc]
    """A graph as a module of its varying tensors alone."""

    def __init__(
        self,
        graph: fx.GraphModule,
        inputs: Sequence[Any],
        tensors: list[int],
        numbers: list[int],
        sizes: dict[int, tuple[int, int]],
    ) -> None:
        super().__init__()
        self.graph = graph
        self.count, self.tensors, self.sizes = len(inputs), tensors, sizes
        for i, x in enumerate(inputs):
            if i in numbers:
                # NumPy's scalars have the `item` method that the graph calls.
                setattr(self, f"input{i}", np.float64(x) if isinstance(x, torch.Tensor) else x)
            elif i not in tensors and i not in sizes:
                self.register_buffer(f"input{i}", x.detach())

    def forward(self, tensors: tuple[torch.Tensor, ...]) -> Any:
        given = dict(zip(self.tensors, tensors, strict=True))
        given |= {i: given[source].shape[axis] for i, (source, axis) in self.sizes.items()}
        return self.graph(
            *(given[i] if i in given else getattr(self, f"input{i}") for i in range(self.count))
        )
