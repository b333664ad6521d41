"""The walk over an exported program, which cuts it into programs and ops left to PyTorch."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from nybble import _native
from nybble._native import Error
from nybble.program import Program, Signature
from nybble.torch.convert import Converter, attribute, is_quantizer, live_nodes
from nybble.torch.segment import Segment, UnsupportedError, Value, as_tensor, is_constant
from nybble.torch.sizes import example_shape
from nybble.torch.steps import Plan, ProgramStep, Slot, TorchStep


@dataclass(frozen=True)
class Options:
    program: _native.ProgramOptions
    activations: str
    quantize: str | None
    # Names of ops, such as "aten.gelu" or "aten.gelu.default".
    torch_executed_ops: Collection[str]


def partition(exported: ExportedProgram, options: Options) -> Plan:
    with torch.no_grad():
        return _Walk(_without_mutation(exported), options).run()


def _without_mutation(exported: ExportedProgram) -> ExportedProgram:
    modules = (m for m in exported.graph_module.modules() if isinstance(m, fx.GraphModule))
    schemas = (getattr(node.target, "_schema", None) for m in modules for node in m.graph.nodes)
    if any(schema is not None and schema.is_mutable for schema in schemas):
        exported = exported.run_decompositions({})
    for spec in exported.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            raise Error(
                f"the module changes {spec.target or 'its state'} as it runs, which a program"
                " cannot; if it is in training mode, call eval() first"
            )
    return exported


def _scope(node: fx.Node) -> str:
    """The path of the module that the node came from."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return str(paths[-1] if paths and paths[-1] else node.name)


class _Walk:
    """Fills one segment until an op that stays in PyTorch needs a value from it."""

    def __init__(self, exported: ExportedProgram, options: Options) -> None:
        self._options = options
        self._ranges = exported.range_constraints
        self._nodes = live_nodes(exported.graph)
        self._pending = set(self._nodes)
        self._steps: list[ProgramStep | TorchStep] = []
        # For each node: a constant, a size, a Value of the open segment, or a Slot.
        self._values: dict[fx.Node, Any] = {}
        self._inputs: list[Any] = []

        state = {**exported.state_dict, **exported.constants}
        placeholders = exported.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
            traced = node.meta.get("val")
            if spec.kind != InputKind.USER_INPUT:
                self._values[node] = state[spec.target]
            elif isinstance(traced, torch.Tensor | torch.SymInt):
                self._inputs.append(self._values.setdefault(node, Slot(node.name, traced)))
            else:
                self._inputs.append(self._values.setdefault(node, spec.arg.value))
        self._tensors = [
            slot
            for slot in self._inputs
            if isinstance(slot, Slot) and isinstance(slot.traced, torch.Tensor)
        ]
        if not self._tensors:
            raise Error("inputs: expected at least one tensor, found none")
        devices = [slot.traced.device for slot in self._tensors]
        self._converter = Converter(next((d for d in devices if d.type != "cpu"), devices[0]))
        self._open_segment()

    def run(self) -> Plan:
        *nodes, output = self._nodes
        for node in nodes:
            if node.op == "get_attr":
                self._values[node] = attribute(node)
            elif node.op == "call_function" and node in self._pending:
                self._visit(node)
            self._pending.discard(node)
            for source in node.all_input_nodes:
                if source in self._values and self._pending.isdisjoint(source.users):
                    del self._values[source]
        # Results that need no work pass through the program too, so that they are new arrays.
        for source in output.all_input_nodes:
            value = self._values[source]
            if is_constant(value) or any(value is slot for slot in self._tensors):
                self._segment.builder.set_scope(source.name)
                try:
                    self._values[source] = self._as_output(source)
                except UnsupportedError:
                    self._values[source] = as_tensor(value)
        self._close_segment()
        results = list(fx.map_arg(output.args[0], self._values.__getitem__))
        return Plan(self._inputs, self._steps, results, self._converter.device)

    def _visit(self, node: fx.Node) -> None:
        name, scope = str(node.target), _scope(node)
        self._segment.builder.set_scope(scope)
        if {name, name.rpartition(".")[0]} & set(self._options.torch_executed_ops):
            self._leave_to_torch(node, None)
            return
        try:
            result = self._converter.convert(self._segment, node, self._value_of)
        except Error as error:
            if is_quantizer(node):
                raise Error(f"{scope}: {error}") from None
            self._leave_to_torch(node, str(error))
            return
        if not isinstance(result, list | tuple):
            self._values[node] = result
            return
        # Several results are taken apart at once, so that only tensors cross between steps.
        for user in self._pending.intersection(node.users):
            self._values[user] = result[user.args[1]]
            self._pending.remove(user)

    def _value_of(self, node: fx.Node) -> Any:
        value = self._values[node]
        return self._read(value) if isinstance(value, Slot) else value

    def _read(self, slot: Slot) -> Value:
        if not isinstance(slot.traced, torch.Tensor):
            raise UnsupportedError("it needs a number that only a run gives")
        if slot not in self._read_slots:
            type = self._converter.type_of(slot.traced)
            self._converter.require_usable(type)
            self._read_slots[slot] = self._segment.input(slot.name, type)
        return self._read_slots[slot]

    def _as_output(self, node: fx.Node) -> Value:
        type = self._converter.type_of(node.meta["val"])
        self._converter.require_usable(type)
        if not self._read_slots:
            raise UnsupportedError("no input of a program")
        return Value(type.shape, type.dtype, type.device, self._segment.expr(self._value_of(node)))

    def _leave_to_torch(self, node: fx.Node, reason: str | None) -> None:
        sources = node.all_input_nodes
        if "as_strided" in str(node.target) and not _owns_storage(sources[0].meta["val"]):
            raise Error(f"{_scope(node)}: {node.target} of a view cannot be compiled")
        if any(isinstance(self._values[source], Value) for source in sources):
            self._close_segment()
            self._open_segment()
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: as_tensor(self._values[x]))
        self._values[node] = slot = Slot(node.name, node.meta.get("val"))
        self._steps.append(TorchStep(_scope(node), node.target, args, kwargs, slot, reason))

    def _open_segment(self) -> None:
        """Every segment takes the graph's inputs, whose shapes give it the symbols."""
        self._segment = Segment(self._ranges, self._options.activations)
        self._read_slots: dict[Slot, Value] = {}
        usable = [slot for slot in self._tensors if self._is_usable(slot)]
        for slot in usable:
            shape = self._converter.bindings.shape(slot.traced)
            self._segment.declare_symbols(slot.name, shape, only_plain=True)
        for slot in usable:
            self._read(slot)

    def _is_usable(self, slot: Slot) -> bool:
        try:
            self._converter.require_usable(self._converter.type_of(slot.traced))
        except UnsupportedError:
            return False
        return True

    def _close_segment(self) -> None:
        outputs: list[Slot] = []
        for node, value in self._values.items():
            if isinstance(value, Value) and not self._pending.isdisjoint(node.users):
                self._segment.output(node.name, value)
                outputs.append(Slot(node.name, node.meta["val"]))
                self._values[node] = outputs[-1]
        if not outputs:
            return
        inputs = list(self._read_slots)
        signature = Signature(
            truths=[i for i, slot in enumerate(outputs) if slot.traced.dtype == torch.bool],
            example_shapes=[example_shape(slot.traced) for slot in inputs],
            minima=[
                [i, axis, least]
                for i, slot in enumerate(inputs)
                for axis, size in enumerate(self._read_slots[slot].shape)
                # Export asks for 2 only because it treats sizes of 0 and 1 apart.
                if size in self._ranges and (least := int(max(self._ranges[size].lower, 0))) > 2
            ],
        )
        native = self._segment.builder.compile(self._options.program, self._options.quantize)
        self._steps.append(ProgramStep(Program(native, signature), inputs, outputs))


def _owns_storage(traced: torch.Tensor) -> bool:
    return bool(traced.is_contiguous() and traced._base is None)
