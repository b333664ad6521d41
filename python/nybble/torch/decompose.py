"""PyTorch's own decompositions, applied to one op at a time.

Decomposing a whole exported program traces it again, which takes far longer than compiling it.
"""

import functools
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx

from nybble.torch.converters import CONVERTERS
from nybble.torch.segment import UnsupportedError

_LACKING = "nybble has no such op"


@functools.cache
def _table() -> dict[Any, Any]:
    table = {**decomposition_table, **core_aten_decompositions()}
    return {op: rule for op, rule in table.items() if str(op) not in CONVERTERS}


def decompose(node: fx.Node) -> fx.Graph:
    """The op of `node` in simpler ones. The graph's inputs are `node.all_input_nodes`."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
        raise UnsupportedError(_LACKING)
    if op not in _table() and not op._can_decompose():
        raise UnsupportedError(_LACKING)
    inputs = node.all_input_nodes
    traced = [source.meta["val"] for source in inputs]

    def call(*values: Any) -> Any:
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs), dict(zip(inputs, values, strict=True)).get
        )
        return op(*args, **kwargs)

    try:
        mode = detect_fake_mode([*traced, node.meta["val"]])
        with mode, enable_python_dispatcher(), torch.no_grad():
            graph = make_fx(torch.func.functionalize(call), _table())(*traced).graph
    except Exception as error:  # A decomposition may refuse its arguments in any way.
        raise UnsupportedError(f"{_LACKING}, and PyTorch did not decompose it") from error
    if any(inner.target is op for inner in graph.nodes):
        raise UnsupportedError(_LACKING)
    return graph
