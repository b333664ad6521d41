"""Real encoders compile whole, and match PyTorch."""

import pytest
import timm
import torch
from torch.export import Dim

import nybble.torch
from fixtures.towers import (
    TOLERANCE,
    OpenClipTower,
    compile_whole,
    distance,
    from_transformers,
    on,
    op_names,
    pe_core,
    qwen_visual,
    randn,
    trained_like,
)


def images(side, count=2):
    return (randn(count, 3, side, side),)


def text(count=2, length=9):
    ids = torch.randint(2, 99, (count, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    mask[0, length // 2 + 1 :] = 0
    ids[:, length // 2] = 99
    return ids, mask


def from_timm(name, **sizes):
    return trained_like(timm.create_model(name, **sizes))


MODELS = {
    "pe-core-l": lambda: (pe_core(), (randn(1, 3, 3, 56, 56),)),
    "pe-core-g": lambda: (
        pe_core("gigantic_patch14_448", embed_dim=192, depth=1),
        (randn(1, 2, 3, 56, 56),),
    ),
    "open-clip": lambda: (trained_like(OpenClipTower()), images(32)),
    "vit": lambda: (from_transformers("ViTModel", image_size=32), images(32)),
    "vit-eager-attention": lambda: (
        from_transformers("ViTModel", image_size=32, attn_implementation="eager"),
        images(32),
    ),
    "dinov2": lambda: (from_transformers("Dinov2Model", image_size=56, patch_size=14), images(42)),
    "siglip": lambda: (from_transformers("SiglipVisionModel", image_size=32), images(32)),
    "swin": lambda: (
        from_timm(
            "swin_tiny_patch4_window7_224",
            img_size=32,
            embed_dim=32,
            depths=(2,),
            num_heads=(2,),
            window_size=4,
        ),
        images(32),
    ),
    "clip-text": lambda: (
        from_transformers("CLIPTextModel", vocab_size=100, bos_token_id=1, eos_token_id=99),
        text(),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_compiles_whole_and_matches(name, device):
    model, inputs = MODELS[name]()
    expected = model(*inputs)
    inputs = on(device, inputs)
    found = compile_whole(model.to(device), inputs)(*inputs)
    assert type(found) is type(expected)
    assert distance(found, expected) < TOLERANCE[device]


def test_a_text_encoder_takes_any_batch_and_length(device):
    model = from_transformers("BertModel", vocab_size=100)
    axes = {0: Dim("batch"), 1: Dim("length", max=512)}
    program = compile_whole(model, text(), dynamic_shapes=(axes, axes))
    for inputs in (text(1, 1), text(3, 70)):
        assert distance(program(*on(device, inputs)), model(*inputs)) < TOLERANCE[device]
    with pytest.raises(nybble.Error, match="512"):
        program(*on(device, text(1, 513)))


def test_a_tower_takes_any_number_of_frames(device):
    model = pe_core(depth=1).tower
    program = compile_whole(model, images(56), dynamic_shapes=({0: Dim("frames")},))
    for (x,) in (images(56, 1), images(56, 5)):
        assert distance(program(x.to(device)), model(x)) < TOLERANCE[device]


def qwen_case(visual, grid):
    grid = torch.tensor(grid)
    patches = randn(int(grid.prod(1).sum()), 1536)
    result = visual(patches, grid)
    return patches, grid, (result.pooler_output, result.deepstack_features)


@pytest.mark.parametrize("grid", [[[3, 4, 6]], [[2, 4, 4], [1, 2, 6]]], ids=["equal", "mixed"])
def test_qwen_tower_on_a_fixed_grid(grid, device):
    visual = qwen_visual(depth=1)
    patches, grid, expected = qwen_case(visual, grid)
    tower = nybble.torch.Qwen3VLTower(visual, grid)
    assert distance(tower(patches), expected) < 1e-5
    program = compile_whole(tower, (patches,))
    assert distance(program(patches.to(device)), expected) < TOLERANCE[device]
    assert op_names(program).count("dense_attention") == 1


def test_qwen_tower_takes_images_of_any_size(device):
    visual = qwen_visual(depth=1)
    tower = nybble.torch.Qwen3VLTower(visual)
    patches, grid, _ = qwen_case(visual, [[2, 4, 4]])
    program = compile_whole(
        tower, (patches, tower.positions(grid)), dynamic_shapes=tower.dynamic_shapes()
    )
    for images in ([[1, 2, 2]], [[2, 6, 4], [1, 10, 8], [1, 2, 4]]):
        patches, grid, expected = qwen_case(visual, images)
        found = program(*on(device, (patches, tower.positions(grid))))
        assert distance(found, expected) < TOLERANCE[device]


def test_a_layer_is_seven_kernels_and_needs_no_more_memory():
    x = randn(1, 2, 3, 56, 56)
    two, three = (compile_whole(pe_core(depth=depth), (x,)) for depth in (2, 3))
    # On Hopper each attention node has a counter of its own, from which its blocks draw tiles.
    for target, counter_bytes in (("cpu", 0), ("h100", 256)):
        reports = [program.explain(target=target) for program in (two, three)]
        assert len(reports[1]["ops"]) - len(reports[0]["ops"]) <= 7
        assert reports[1]["scratch_bytes"] == reports[0]["scratch_bytes"] + counter_bytes
    assert "tower.blocks.{0-2}.attn.qkv" in str(three.explain())
