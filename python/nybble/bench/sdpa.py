"""Times each back end of PyTorch's attention on the rows that nybble has just run."""

import warnings
from typing import Any

import torch
from torch.nn import attention, functional

from nybble import _native
from nybble.bench.peers import median_seconds

# The remaining one, "math", holds all scores in memory.
_BACK_ENDS = {
    "sdpa-cudnn": attention.SDPBackend.CUDNN_ATTENTION,
    "sdpa-flash": attention.SDPBackend.FLASH_ATTENTION,
    "sdpa-efficient": attention.SDPBackend.EFFICIENT_ATTENTION,
}


def time_sdpa(
    cell: dict[str, Any], qkv: _native.Tensor, output: _native.Tensor
) -> list[dict[str, Any]]:
    """Leaves out the back ends that refuse the case."""
    heads, kv_heads = cell["heads"], cell["kv_heads"]
    parts = torch.from_dlpack(qkv.to_dlpack()).split([heads, kv_heads, kv_heads], dim=2)
    q, k, v = (part.contiguous().transpose(1, 2) for part in parts)
    ours = torch.from_dlpack(output.to_dlpack()).transpose(1, 2).float()

    def call() -> torch.Tensor:
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=cell["phase"] == "prefill", enable_gqa=heads != kv_heads
        )

    peers = []
    for name, back_end in _BACK_ENDS.items():
        with attention.sdpa_kernel(back_end), warnings.catch_warnings(action="ignore"):
            try:
                theirs = call().float()
            except RuntimeError:
                continue
            seconds = median_seconds([call] * cell["layers"], cell["replays"], q.device)
        microseconds = 1e6 * seconds / cell["layers"]
        peers.append(
            {
                "name": name,
                "microseconds": microseconds,
                "speed_up": microseconds / cell["microseconds"],
                "relative_difference": ((ours - theirs).norm() / theirs.norm()).item(),
            }
        )
    return peers
