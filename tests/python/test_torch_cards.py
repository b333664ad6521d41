"""One layer of PE-Core-L at its real sizes, planned for every card."""

import re

import pytest
import torch

import nybble
import nybble.torch as torchtrt
from fixtures.towers import pe_core, randn

FRAMES = [(1, 16, 3, 336, 336)]
FORMATS = [None, "nvfp4", "mxfp4", "mxfp8", "fp8", "fp8-channel", "fp8-block", "int8", "int4"]


@pytest.fixture(scope="module")
def cards():
    with pytest.raises(nybble.Error) as refusal:
        nybble.Linear(torch.ones(8, 8)).explain(target="abacus")
    return {
        name: int(number) for name, number in re.findall(r"(\w+) \(sm_(\d+)\)", str(refusal.value))
    }


@pytest.fixture(scope="module")
def exported():
    tower = pe_core(depth=1, embed_dim=1024, num_heads=16, img_size=336).bfloat16()
    return torch.export.export(tower, (randn(*FRAMES[0]).bfloat16(),), strict=False)


@pytest.mark.parametrize("format", FORMATS)
def test_every_op_has_a_kernel_on_every_card(exported, cards, format):
    program = torchtrt.compile(exported, quantize=format, require_full_compilation=True, threads=1)
    assert len(cards) >= 11
    for card, architecture in cards.items():
        kernels = {op["kernel"] for op in program.explain(target=card)["ops"]}
        assert ("cuda.linear.wgmma" if architecture == 90 else "cuda.linear.mma") in kernels, card
