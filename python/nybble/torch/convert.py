"""One node of an FX graph: folded to a constant if it can be, and otherwise added to a segment."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from nybble._native import Expr
from nybble.torch.converters import CONVERTERS, arithmetic, layout, quantizers
from nybble.torch.decompose import decompose
from nybble.torch.segment import DTYPES, Segment, Type, UnsupportedError, Value, as_tensor
from nybble.torch.sizes import SYMBOLIC, Bindings
from nybble.torch.weights import RoundedWeight

# Ops that run a subgraph under a setting that means nothing to a program, and where that stands
# among their arguments.
_WRAPPERS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
_SIZE_QUERIES = ("aten.sym_size.int", "aten.sym_numel.default")


def live_nodes(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that the outputs depend on, in order. That leaves out the graph's assertions."""
    live = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or node in live:
            live.add(node)
            live.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in live]


def is_quantizer(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == quantizers.NAMESPACE


def is_size(node: fx.Node) -> bool:
    """Whether it is a scalar that follows from shapes alone."""
    if not isinstance(node.meta.get("val"), (*SYMBOLIC, int, float)):
        return False
    return str(node.target) in _SIZE_QUERIES or all(map(is_size, node.all_input_nodes))


def attribute(node: fx.Node) -> Any:
    return operator.attrgetter(node.target)(node.graph.owning_module)


class Converter:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Sizes that depend on data, where that data is constant.
        self.bindings = Bindings()

    def type_of(self, traced: Any) -> Any:
        """A Type for a tensor, a list for several, and None for anything else."""
        if isinstance(traced, list | tuple):
            return [self.type_of(item) for item in traced]
        if not isinstance(traced, torch.Tensor):
            return None
        return Type(self.bindings.shape(traced), traced.dtype, traced.device)

    def require_usable(self, type: Type) -> None:
        if type.dtype not in DTYPES:
            raise UnsupportedError(f"a value of {type.dtype}")
        if type.device != self.device:
            raise UnsupportedError(f"a value on {type.device}, in a graph on {self.device}")

    def convert(self, segment: Segment, node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
        """Raises an Error if the node has to run in PyTorch."""
        if is_size(node):
            return self.bindings.resolve(node.meta["val"])
        args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
        if node.target is operator.getitem:
            return args[0][args[1]]
        if (kept := _still_rounded(node, args)) is not None:
            return kept
        if _folds(node, tree_leaves((args, kwargs))):
            args, kwargs = map_aggregate((args, kwargs), as_tensor)
            result = node.target(*args, **kwargs)
            self.bindings.learn(node.meta.get("val"), result)
            return result

        types = self.type_of(node.meta.get("val"))
        name = str(node.target)
        if name in CONVERTERS:
            result = CONVERTERS[name](segment, types, *args, **kwargs)
        elif name in _WRAPPERS:
            body, *inputs = args[_WRAPPERS[name] :]
            result = self._inline(segment, body.graph, inputs)
        elif types is None:
            raise UnsupportedError("it reads a tensor's value into Python")
        else:
            inputs = [value_of(source) for source in node.all_input_nodes]
            result = self._inline(segment, decompose(node), inputs)
        if not isinstance(types, list):
            return self._typed(segment, result, types)
        if any(user.users and result[user.args[1]] is None for user in node.users):
            raise UnsupportedError("a result that only training needs")
        return [self._typed(segment, *pair) for pair in zip(result, types, strict=True)]

    def _inline(self, segment: Segment, graph: fx.Graph, inputs: Sequence[Any]) -> Any:
        values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        *nodes, output = live_nodes(graph)
        for node in nodes:
            if node.op == "get_attr":
                values[node] = attribute(node)
            elif node.op == "call_function":
                values[node] = self.convert(segment, node, values.__getitem__)
        return fx.map_arg(output.args[0], values.__getitem__)

    def _typed(self, segment: Segment, result: Any, type: Type | None) -> Any:
        if type is None or not isinstance(result, Expr | Value):
            return result
        self.require_usable(type)
        if isinstance(result, Value) and (result.shape, result.dtype) == (type.shape, type.dtype):
            return result
        expr = segment.expr(result)
        if segment.rank(expr) != type.ndim:
            expr = segment.reshape(expr, type.shape)
        return Value(type.shape, type.dtype, type.device, expr)


def _folds(node: fx.Node, operands: list[Any]) -> bool:
    if is_quantizer(node) or any(isinstance(x, Value | sympy.Basic) for x in operands):
        return False
    # Attention counts as random for its dropout, which its converter refuses.
    return torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ())


def _still_rounded(node: fx.Node, args: Sequence[Any]) -> RoundedWeight | None:
    """A rounded weight keeps its codes through the ops that lead from it to a product."""
    if not args or not isinstance(weight := args[0], RoundedWeight):
        return None
    converter = CONVERTERS.get(str(node.target))
    if converter in (layout.same, arithmetic.convert) and node.meta["val"].dtype == weight.dtype:
        return weight
    if weight.ndim != 2 or converter not in (layout.transpose, layout.permute):
        return None
    axes = args[1] if converter is layout.permute else args[1:] or (0, 1)
    swaps = axes[0] % 2 == 1 if converter is layout.permute else (axes[0] - axes[1]) % 2 == 1
    return weight.transpose() if swaps else weight
