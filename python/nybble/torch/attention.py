"""Attention over sequences that are packed end to end, as one op that export can trace."""

import torch
from torch import Tensor
from torch.nn import functional


@torch.library.custom_op("nybble::packed_attention", mutates_args=())  # type: ignore[untyped-decorator]
def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float | None
) -> Tensor:
    """On [batch, heads, tokens, size]. Tokens between two neighbours in `bounds` see each other.

    `bounds` rises from 0 to the number of tokens, as FlashAttention's `cu_seqlens` does.
    """
    lengths = bounds.diff().tolist()
    parts = zip(*(x.split(lengths, dim=2) for x in (query, key, value)), strict=True)
    attended = [functional.scaled_dot_product_attention(q, k, v, scale=scale) for q, k, v in parts]
    return torch.cat(attended, dim=2).contiguous()


packed_attention.register_fake(lambda query, *_: query.new_empty(query.shape))
