"""Single ops against PyTorch. Each group is one graph, as tracing takes most of the time."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from fixtures.towers import Function, compile_whole, on, randn, trained_like


def arithmetic(x, n):
    positive = x.abs() + 0.5
    return {
        "unary": [f(x) for f in (torch.sin, torch.cos, torch.tanh, torch.erf, torch.exp)],
        "roots": [positive.sqrt(), positive.rsqrt(), positive.log(), 1 / positive, positive**1.5],
        "rounding": [x.floor(), x.ceil(), x.round(), x.trunc(), x.long(), x.sign()],
        "activations": [
            functional.gelu(x, approximate="tanh"),
            functional.silu(x),
            functional.leaky_relu(x),
            functional.hardswish(x),
            x.relu().square(),
        ],
        "binary": [torch.add(x, x[0], alpha=2), 1 - x, x / positive[:, :1], x.clamp(-0.5, 1)],
        "integers": [n // 2, n % 3, n.fmod(3), n.div(2, rounding_mode="trunc"), n * n - 1, n / 2],
        "truths": [n > 0, (n != 1) & (n <= 2), ~(n >= 0) | (n == 3), n.bool(), (n < 1).sum(-1)],
        "choices": [torch.where(n > 0, x, 2.0), x.masked_fill(n == 0, -9), x.maximum(-x)],
    }


def layout(x, n):
    written = x.clone()
    written[:, 1] = 0
    written[..., 2:5] += 1
    return {
        "views": [x.permute(2, 0, 1), x.mT, x.flatten(1), x[:, None].squeeze(1), x.movedim(0, 2)],
        "slices": [x[:, -1], x[-1], x[..., 1::3], x[:, -2:], x[..., -20:4], x.narrow(2, 1, 3)],
        "parts": [x.chunk(3, -1), x.split([1, 3], 1), x.unbind(1)],
        "joined": [torch.cat([x, -x], 1), torch.stack([x, -x], -1), torch.cat([x, x[:1]])],
        "copies": [x.repeat(2, 1, 2), x[:, :1].expand(-1, 3, -1), x.roll(3, -1), x],
        "padded": [functional.pad(x, (1, 0, 0, 2), value=3), x.tril()],
        "made": [torch.zeros_like(x), n.new_full((2,), 7), torch.arange(1, 2 * x.shape[0], 2)],
        "written": [written],
    }


def indexing(x, n):
    rows, columns = n[:, 0, 0], n[:, 1, 0]
    return {
        "index": [x[:, rows], x[:, rows, columns], x[torch.arange(x.shape[0]), :, columns]],
        "select": [x.index_select(2, rows.abs()), x.gather(1, n[:, :2, :5].abs())],
        "table": [functional.embedding(n.abs(), x[0])],
    }


def reductions(x, n):
    return {
        "sums": [x.sum(), x.sum(0), x.mean((1, 2), keepdim=True), x.mean(0), n.cumsum(1)],
        "extremes": [x.amax(1), x.min(), *x.max(2), *x.min(1), x.argmax(), x.argmin(-1)],
        "truths": [(n > 2).any(-1), n.all(1)],
        "spreads": [x.var(-1), x.std(0, correction=0), x.norm(dim=-1), functional.normalize(x)],
        "softmax": [x.softmax(1), x.log_softmax(-1)],
        "norms": [
            functional.layer_norm(x, (4, 8)),
            functional.layer_norm(x, (8,), x[0, 0], x[0, 1]),
            functional.rms_norm(x, (8,)),
            functional.group_norm(x, 2),
        ],
    }


def products(x, n):
    attend = functional.scaled_dot_product_attention
    heads = x.unflatten(1, (2, 2))
    return {
        "matmul": [x @ x.mT, x @ x[0].T, x @ x[0, 0], functional.linear(x, x[0], x[0, 0, :4])],
        "einsum": [torch.einsum("bik,bjk->bji", x, -x), torch.baddbmm(x @ x.mT, x, x.mT, beta=2)],
        "attention": [
            attend(x, x, x, is_causal=True),
            attend(x, x, x, (n[..., :4] > 0) | torch.eye(4, dtype=torch.bool), scale=0.5),
            attend(heads[None], heads[None], heads[None], heads[:, :1, :, :2]),
            attend(heads, heads[:, :1], heads[:, 1:], enable_gqa=True),
        ],
    }


def operands(batch):
    """Eighths, so that bf16 holds them and their small sums exactly."""
    n = torch.randint(-3, 4, (batch, 4, 8), generator=torch.Generator().manual_seed(batch))
    return (8 * randn(batch, 4, 8, seed=batch)).round() / 8, n


def assert_close(found, expected, device):
    tolerance = {"cpu": 1e-4, "cuda": 3e-2}[device]
    torch.testing.assert_close(on("cpu", found), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("group", [arithmetic, layout, indexing, reductions, products])
def test_ops_match_at_a_batch_that_was_not_traced(group, device):
    batch = {0: Dim.DYNAMIC}
    program = compile_whole(Function(group), operands(3), dynamic_shapes=((batch, batch),))
    assert_close(program(*on(device, operands(5))), group(*operands(5)), device)


def test_convolutions_and_batch_norm(device):
    def convolve(x, strided, dilated, flat, deep, norm):
        return norm(strided(x)), dilated(x), flat(x[0]), deep(x[:, :, None])

    model = Function(
        convolve,
        strided=nn.Conv2d(3, 5, (3, 2), stride=2, padding=(1, 0)),
        dilated=nn.Conv2d(3, 5, 3, dilation=2, padding="same", bias=False),
        flat=nn.Conv1d(9, 4, 3),
        deep=nn.Conv3d(3, 4, (1, 3, 2), stride=(1, 3, 2)),
        norm=nn.BatchNorm2d(5),
    )
    x = randn(2, 3, 9, 8)
    program = compile_whole(trained_like(model), (x,))
    assert_close(program(x.to(device)), model(x), device)
