"""Compiled graphs, as `nybble.torch.compile` makes and saves them. Nothing here needs PyTorch."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from nybble import _native, checks
from nybble._native import Error
from nybble.arrays import Array, import_array
from nybble.explanation import Explanation
from nybble.options import Patterns, kernel_options, program_options


@dataclass
class Signature:
    """What Python knows of a program beyond its graph. A saved file holds it as its notes."""

    # How the results nest: an output's number, None, or a list or dictionary of those.
    results: Any = 0
    # The outputs that are truth values, which the graph holds as uint8.
    truths: list[int] = field(default_factory=list)
    example_shapes: list[list[int]] | None = None
    # Each is an input's number, an axis and its least size.
    minima: list[list[int]] = field(default_factory=list)


class Program:
    """Runs on the device that holds its inputs, and packs its weights there at the first call."""

    def __init__(self, native: _native.Program, signature: Signature) -> None:
        self._native = native
        self.signature = signature
        self.input_names = native.input_names

    def __call__(self, *inputs: Array, **named_inputs: Array) -> Any:
        """Takes arrays of any DLPack library, and returns new ones of the first input's kind."""
        names = self.input_names[len(inputs) :]
        if len(inputs) > len(self.input_names) or set(names) != set(named_inputs):
            found = ", ".join([f"{len(inputs)} by position", *named_inputs])
            raise Error(f"inputs: expected {', '.join(self.input_names)}; found {found}")
        outputs = self.run([*inputs, *(named_inputs[name] for name in names)])
        return _nest(self.signature.results, outputs)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The graph's own outputs, in order, for its inputs in order."""
        imported = [
            import_array(name, _as_bytes(x))
            for name, x in zip(self.input_names, inputs, strict=True)
        ]
        for number, axis, least in self.signature.minima:
            shape = imported[number][0].shape
            if axis < len(shape) and shape[axis] < least:
                raise Error(
                    f"{self.input_names[number]}: expected at least {least} along axis {axis},"
                    f" found {shape[axis]}"
                )
        kind = imported[0][1]
        tensors = self._native.run([tensor for tensor, _ in imported], kind.stream())
        outputs = [kind.export(tensor) for tensor in tensors]
        for number in self.signature.truths:
            outputs[number] = outputs[number] != 0
        return outputs

    def explain(
        self, shapes: Sequence[Sequence[int]] | None = None, target: str = "auto"
    ) -> Explanation:
        """Each op's kernel, on a device or a card ("h100"). By default at the examples' shapes."""
        shapes = self.signature.example_shapes if shapes is None else shapes
        if shapes is None:
            raise Error("shapes: expected one for each input, as this program holds no example")
        sizes = [checks.integers("shapes", shape) for shape in shapes]
        return Explanation(self._native.explain(sizes, checks.text("target", target)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file that suits every device, whole or not at all."""
        self._native.save(_path(path), json.dumps({"python": asdict(self.signature)}))


def load(
    path: str | os.PathLike[str],
    *,
    activations: str = "auto",
    threads: int | None = None,
    kernel: str | None = None,
    exclude_kernel: Patterns = None,
    log_kernels: bool = False,
) -> Program:
    """Reads what `save` wrote."""
    kernels = kernel_options(kernel, exclude_kernel, log_kernels)
    native = _native.Program.load(_path(path), program_options(activations, threads, kernels))
    count = len(native.output_names)
    # A program saved from C++ may hold any notes, or none.
    if not native.notes.startswith('{"python":'):
        return Program(native, Signature(0 if count == 1 else list(range(count))))
    try:
        signature = Signature(**json.loads(native.notes)["python"])
        _nest([signature.results, signature.truths], range(count))
        inputs = range(len(native.input_names))
        signature.minima = [[inputs[i], abs(int(a)), int(n)] for i, a, n in signature.minima]
        signature.truths = [int(number) for number in signature.truths]
    except (LookupError, RecursionError, TypeError, ValueError):
        raise Error(f"{path}: damaged: its description of the results cannot be read") from None
    return Program(native, signature)


def _path(path: str | os.PathLike[str]) -> str:
    return checks.text("path", os.fspath(path) if isinstance(path, os.PathLike) else path)


def _as_bytes(x: Array) -> Array:
    """Truth values become uint8, which every library can send through DLPack."""
    if not str(getattr(x, "dtype", "")).endswith("bool"):
        return x
    return x.byte() if hasattr(x, "byte") else x.astype("uint8")


def _nest(results: Any, outputs: Sequence[Any]) -> Any:
    if isinstance(results, dict):
        return {key: _nest(item, outputs) for key, item in results.items()}
    if isinstance(results, list):
        return tuple(_nest(item, outputs) for item in results)
    return None if results is None else outputs[results]
