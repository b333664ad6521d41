"""Time and peak memory of `nybble quantize` by depth, on random weights.

MODEL is a folder with the config and tokenizer of a Llama, Qwen3 or Qwen3-MoE model. Other flags go
to the command.
"""

import argparse
import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from quantizers import NYBBLE, cost_of

Shapes = dict[str, tuple[int, ...]]


def layer_shapes(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head = config.get("head_dim", hidden // heads)
    yield from ((f"{name}_layernorm", (hidden,)) for name in ("input", "post_attention"))
    yield "self_attn.q_proj", (heads * head, hidden)
    yield from (
        (f"self_attn.{x}_proj", (config["num_key_value_heads"] * head, hidden)) for x in "kv"
    )
    yield "self_attn.o_proj", (hidden, heads * head)
    if config["model_type"].startswith("qwen3"):
        yield from ((f"self_attn.{x}_norm", (head,)) for x in "qk")
    blocks, width = ["mlp"], config["intermediate_size"]
    if experts := config.get("num_experts"):
        blocks = [f"mlp.experts.{expert}" for expert in range(experts)]
        width = config["moe_intermediate_size"]
        yield "mlp.gate", (experts, hidden)
    for block in blocks:
        yield from ((f"{block}.{x}_proj", (width, hidden)) for x in ("gate", "up"))
        yield f"{block}.down_proj", (hidden, width)


def write_weights(path: Path, shapes: Shapes) -> None:
    """Matrices are windows on one pool of numbers, which keeps this as quick as the disk."""
    random = np.random.default_rng(0)
    numbers = 0.02 * random.standard_normal(1 << 23, np.float32)
    pool = (numbers.view(np.uint32) >> 16).astype(np.uint16)
    header, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for shape in shapes.values():
            if len(shape) == 1:
                file.write(np.full(shape, 0x3F80, np.uint16))  # Gains of 1.
                continue
            for left in range(math.prod(shape), 0, -(1 << 22)):
                file.write(pool[random.integers(1 << 22) :][: min(left, 1 << 22)])


def write_model(source: Path, folder: Path, layers: int) -> None:
    config = json.loads((source / "config.json").read_text()) | {"num_hidden_layers": layers}
    table = (config["vocab_size"], config["hidden_size"])
    shapes: Shapes = {"model.embed_tokens": table, "model.norm": table[1:]}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = table
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{name}": x for name, x in layer_shapes(config)}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copyfile(source / "tokenizer.json", folder / "tokenizer.json")
    write_weights(folder / "model.safetensors", shapes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("--layers", type=int, nargs="+", required=True)
    arguments, flags = parser.parse_known_args()
    print("| Layers | Source, MB | Wall s | CPU s | Peak MB |")
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory() as folder:
            source, out = Path(folder) / "source", Path(folder) / "out"
            # A command's peak memory counts its parent's, so this process stays small.
            with ProcessPoolExecutor(1) as writer:
                writer.submit(write_model, arguments.model, source, layers).result()
            size = (source / "model.safetensors").stat().st_size / 1e6
            cost = cost_of([*NYBBLE, "quantize", str(source), str(out), *flags])
            print(f"| {layers} | {size:,.0f} | {cost} |", flush=True)


if __name__ == "__main__":
    main()
