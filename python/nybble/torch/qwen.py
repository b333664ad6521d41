"""Qwen3-VL's vision tower, in a form that export can trace."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nybble.torch.attention import packed_attention

# transformers passes the frames' bounds to the implementations that have "flash" in their names.
_IMPLEMENTATION = "nybble_flash"


class Qwen3VLTower(torch.nn.Module):  # type: ignore[misc]
    """Wraps transformers' `Qwen3VLVisionModel`, which reads `grid_thw` into Python as it runs.

    With a `grid_thw`, the tower is fixed to those images and takes only their patches. Without
    one, it takes the patches and `tower.positions(grid_thw)`, for images of any number and size.
    It returns the merged tokens, and a list of the deep-stack features.
    """

    def __init__(self, visual: torch.nn.Module, grid_thw: Tensor | None = None) -> None:
        from transformers import AttentionInterface

        super().__init__()
        AttentionInterface.register(_IMPLEMENTATION, _attend)
        self.visual = visual
        self.fixed = torch.nn.Module()
        self.frame_tokens = None
        if grid_thw is not None:
            for name, values in self.positions(grid_thw).items():
                self.fixed.register_buffer(name, values, persistent=False)
            lengths = set(self.fixed.cu_seqlens.diff().tolist())
            self.frame_tokens = lengths.pop() if len(lengths) == 1 else None

    def positions(self, grid_thw: Tensor) -> dict[str, Tensor]:
        """What the tower derives from `grid_thw`, on its own device."""
        from transformers import vision_utils

        visual, merge = self.visual, self.visual.spatial_merge_size
        grid_thw = grid_thw.to(visual.pos_embed.weight.device)
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grid_thw,
            num_grid_per_side=visual.num_grid_per_side,
            mode=visual.interpolation_mode,
            align_corners=visual.interpolation_align_corners,
            spatial_merge_size=merge,
        )
        return {
            "interp_indices": indices,
            "interp_weights": weights,
            "position_ids": vision_utils.get_vision_position_ids(grid_thw, merge),
            "cu_seqlens": vision_utils.get_vision_cu_seqlens(grid_thw),
        }

    def dynamic_shapes(self) -> tuple[Any, ...]:
        """For `compile` or `torch.export.export`: any number of patches and of frames."""
        patches = {0: self.visual.spatial_merge_unit * torch.export.Dim("tokens")}
        each_patch = dict.fromkeys(("interp_indices", "interp_weights", "position_ids"), patches)
        return patches, each_patch | {"cu_seqlens": {0: torch.export.Dim("bounds")}}

    def forward(
        self, patches: Tensor, positions: dict[str, Tensor] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        positions = dict(self.fixed.named_buffers()) if positions is None else positions
        config = self.visual.config
        own, config._attn_implementation = config._attn_implementation, _IMPLEMENTATION
        try:
            result = self.visual(
                patches, None, **positions, max_seqlen=0, frame_tokens=self.frame_tokens
            )
        finally:
            config._attn_implementation = own
        return result.pooler_output, result.deepstack_features


def _attend(
    module: torch.nn.Module,
    *heads: Tensor,
    scaling: float,
    cu_seq_lens_q: Tensor,
    frame_tokens: int | None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, size] three times. Frames of one length become a batch."""
    if frame_tokens is None:
        return packed_attention(*heads, cu_seq_lens_q, scaling).transpose(1, 2), None
    q, k, v = (x[0].transpose(0, 1).unflatten(0, (-1, frame_tokens)).transpose(1, 2) for x in heads)
    return functional.scaled_dot_product_attention(q, k, v, scale=scaling).transpose(1, 2), None
