"""A GGUF file with a model's shapes and random weights."""

import math
from pathlib import Path
from typing import Any, TypeAlias

import gguf
import numpy as np

from nybble._native import Error
from nybble.bench import ggml

_Tensors: TypeAlias = dict[str, tuple[str, tuple[int, ...]]]

_ARCHITECTURES = {"llama": "llama", "qwen3": "qwen3", "qwen3_moe": "qwen3moe", "gpt_oss": "gpt-oss"}


class RandomModel:
    """`types` names a ggml type for the "embedding", "attention", "mlp" and "head"."""

    def __init__(self, config: dict[str, Any], types: dict[str, str]) -> None:
        if config.get("model_type") not in _ARCHITECTURES:
            raise Error(f"it is compared only on {', '.join(_ARCHITECTURES)} models")
        self._config = config
        self._family = config["model_type"]
        self._width = config["hidden_size"]
        self._heads = config["num_attention_heads"]
        self._kv_heads = config.get("num_key_value_heads") or self._heads
        self._head_size = config.get("head_dim") or self._width // self._heads
        self._inner = config.get("moe_intermediate_size") or config["intermediate_size"]
        self._experts = config.get("num_experts") or config.get("num_local_experts") or 0

        table = (config["vocab_size"], self._width)
        self._tensors: _Tensors = {
            "token_embd.weight": (types["embedding"], table),
            "output_norm.weight": ("f32", (self._width,)),
        }
        if not config.get("tie_word_embeddings"):
            self._tensors["output.weight"] = (types["head"], table)
        layer = self._attention(types["attention"]) | self._mlp(types["mlp"])
        for number in range(config["num_hidden_layers"]):
            self._tensors |= {f"blk.{number}.{name}": tensor for name, tensor in layer.items()}
        self.bytes = sum(math.prod(ggml.byte_shape(*tensor)) for tensor in self._tensors.values())

    def _attention(self, type: str) -> _Tensors:
        queries, keys = self._heads * self._head_size, self._kv_heads * self._head_size
        tensors: _Tensors = {"attn_norm.weight": ("f32", (self._width,))}
        shapes = {"q": (queries, self._width), "k": (keys, self._width), "v": (keys, self._width)}
        for name, shape in (shapes | {"output": (self._width, queries)}).items():
            tensors[f"attn_{name}.weight"] = (type, shape)
            if self._family == "gpt_oss":
                tensors[f"attn_{name}.bias"] = ("f32", shape[:1])
        if self._family == "gpt_oss":
            tensors["attn_sinks.weight"] = ("f32", (self._heads,))
        elif self._family != "llama":
            tensors |= {f"attn_{name}_norm.weight": ("f32", (self._head_size,)) for name in "qk"}
        return tensors

    def _mlp(self, type: str) -> _Tensors:
        norm = "post_attention_norm" if self._family == "gpt_oss" else "ffn_norm"
        up = (self._inner, self._width)
        matrices: _Tensors = {"gate": (type, up), "up": (type, up), "down": (type, up[::-1])}
        if self._experts:
            matrices = {
                f"{name}_exps": (type, (self._experts, *shape))
                for name, (_, shape) in matrices.items()
            }
            matrices["gate_inp"] = ("f32", (self._experts, self._width))
        tensors: _Tensors = {f"{norm}.weight": ("f32", (self._width,))}
        for name, tensor in matrices.items():
            tensors[f"ffn_{name}.weight"] = tensor
            if self._family == "gpt_oss":
                tensors[f"ffn_{name}.bias"] = ("f32", tensor[1][:-1])
        return tensors

    def write(self, path: Path) -> None:
        writer = gguf.GGUFWriter(path, _ARCHITECTURES[self._family])
        self._describe(writer)
        for name, (type, shape) in self._tensors.items():
            sizes = ggml.byte_shape(type, shape)
            writer.add_tensor_info(
                name, sizes, np.dtype(np.uint8), math.prod(sizes), ggml.find_type(type)
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for seed, (name, (type, shape)) in enumerate(self._tensors.items()):
            is_gain = name.endswith("norm.weight")
            writer.write_tensor_data(
                np.ones(shape, np.float32) if is_gain else ggml.random_weights(type, shape, seed)
            )
        writer.close()

    def _describe(self, writer: Any) -> None:
        config = self._config
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(config["vocab_size"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_embedding_length(self._width)
        writer.add_feed_forward_length(self._inner)
        writer.add_head_count(self._heads)
        writer.add_head_count_kv(self._kv_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
        if self._experts:
            writer.add_expert_count(self._experts)
            writer.add_expert_used_count(config["num_experts_per_tok"])
            writer.add_expert_feed_forward_length(self._inner)
        if self._family == "gpt_oss":
            writer.add_sliding_window(config["sliding_window"])
