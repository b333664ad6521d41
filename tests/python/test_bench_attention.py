import pytest

from fixtures.command import error_of, report_of


def test_bench_attention_counts_its_work_and_agrees_with_pytorch(device):
    lengths = ["--prefill", 70, "--decode", 130, "--encode", 33, "--batch", 2]
    report = report_of("bench", "attention", "4x2x64", *lengths, "--device", device)
    prefill, decode, encode = report["results"]
    assert prefill["flops"] == 4 * 2 * sum(range(1, 71)) * 4 * 64
    assert encode["flops"] == 4 * 2 * 33 * 33 * 4 * 64
    assert decode["bytes"] == 2 * 130 * 2 * 2 * 64 * 2
    assert decode["share_of_floor"] > 0
    for cell in (prefill, encode):
        assert max(peer["relative_difference"] for peer in cell["peers"]) < 1e-2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["32x8"], "heads x KV heads x head size"),
        (["0x1x64"], "expected 1 to 1024 heads"),
        (["--decode", "9999999"], "tokens: expected 1 to"),
    ],
)
def test_bench_attention_refuses_bad_sizes(arguments, message):
    assert message in error_of("bench", "attention", *arguments, "--json", "--device", "cpu")
