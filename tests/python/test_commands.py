"""The commands, on good input."""

import os
import pty
import signal
import subprocess
import sys

import pytest
from safetensors.numpy import save_file

from fixtures.command import TIMEOUT_SECONDS, command_line, output_of, report_of, run_command
from fixtures.scripted import ANSWER, EOS, edit_json, weights
from nybble.bench.shapes import find_moe_shape
from nybble.cli.transcript import Transcript
from nybble.explanation import fold_layers
from nybble.generation import CompletionOutput
from nybble.replies.dialects import Dialect, ReplyParser

MOE_FIELDS = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}


@pytest.fixture
def moe_config(scripted_model, tmp_path):
    """A folder with nothing but the config of a mixture of experts."""
    folder = tmp_path / "moe"
    folder.mkdir()
    edit_json((scripted_model / "config.json").rename(folder / "config.json"), **MOE_FIELDS)
    return folder


@pytest.fixture
def endless_run(scripted_model):
    """A running command that has begun an answer too long to finish."""
    edit_json(scripted_model / "config.json", max_position_embeddings=2**17)
    line = command_line("run", scripted_model, "~", "--raw", "--max-tokens", 2**17)
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1) == b"~"
        yield process
        process.kill()


def test_help_imports_no_heavy_library():
    line = [sys.executable, "-X", "importtime", "-m", "nybble", "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "tokenizers", "jinja2", "huggingface_hub", "torch"}


def test_run_prints_the_answer_alone_and_its_speed_apart(scripted_model, device):
    result = run_command("run", scripted_model, "Hi", "--device", device, "--quantize", "nvfp4")
    assert (result.returncode, result.stdout) == (0, f"{ANSWER}\n")
    assert "12 tokens" in result.stderr
    assert "tok/s" in result.stderr


def test_run_reads_a_piped_prompt(scripted_model):
    assert output_of("run", scripted_model, "--raw", stdin="first\nH\n") == "i 😀!\n"


def test_run_says_when_it_cut_the_answer(scripted_model):
    result = run_command("run", scripted_model, "Hi", "--max-tokens", 1)
    assert result.stdout == "[\n"
    assert "cut off by --max-tokens" in result.stderr


@pytest.mark.parametrize(
    ("recommended", "flags", "loops"),
    [
        ({}, [], False),
        ({}, ["--temperature", 0], True),
        ({}, ["--repetition-penalty", 1], True),
        ({"do_sample": True, "top_k": 1}, [], True),
    ],
)
def test_run_avoids_loops_unless_told_how_to_sample(scripted_model, recommended, flags, loops):
    tensors = weights()
    tensors["lm_head.weight"][EOS, ord("~")] = 3.9  # A close second.
    save_file(tensors, scripted_model / "model.safetensors")
    edit_json(scripted_model / "generation_config.json", **recommended)
    shown = output_of("run", scripted_model, "~", "--raw", "--max-tokens", 4, *flags)
    assert shown == ("~~~~\n" if loops else "\n")


@pytest.mark.parametrize(
    ("template", "prompt", "reply"),
    [
        ("</think>", "", "<think>Hm.</think>Yes."),
        ("</think>", "<think>", "Hm.</think>Yes."),
        (
            "<|channel|><|message|>",
            "",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|><|channel|>final<|message|>Yes.",
        ),
    ],
)
def test_reasoning_is_shown_apart_and_not_remembered(template, prompt, reply):
    transcript = Transcript(ReplyParser(Dialect.of(template).without_calls(), prompt, {}))
    news = [*(CompletionOutput(0, text, []) for text in reply), CompletionOutput(0, "", [], "stop")]
    assert "".join(map(transcript.add, news)) == "<think>\nHm.\n</think>\n\nYes."
    assert transcript.content == "Yes."


def test_a_base_model_continues_the_prompt_and_says_so(scripted_model):
    edit_json(scripted_model / "tokenizer_config.json", chat_template=None)
    result = run_command("run", scripted_model, "]")
    assert result.stdout == "Hi 😀!\n"
    assert "no chat template" in result.stderr


def test_random_weights_run_from_a_config_alone(moe_config):
    result = run_command("run", moe_config, "Hi", "--random-weights", "--max-tokens", 3)
    assert [word.isdigit() for word in result.stdout.split()] == [True] * 3
    assert "random token ids" in result.stderr


def test_chat_remembers_until_it_is_cleared(scripted_model):
    # The prompt ends in "]" only when it holds two questions and the first answer.
    template = "{{ ']' if messages | length == 3 and 'Hi' in messages[1].content else ':' }}"
    edit_json(scripted_model / "tokenizer_config.json", chat_template=template)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"one\ntwo\n/clear\n/help\nthree\n\nfour\n/exit\n")
    with os.fdopen(keyboard, "wb"), os.fdopen(terminal, "rb") as stdin:
        shown = subprocess.check_output(
            command_line("run", scripted_model), stdin=stdin, text=True, timeout=TIMEOUT_SECONDS
        )
    assert shown.replace(">>> ", "").splitlines() == [ANSWER, "Hi 😀!"] * 2


def test_ctrl_c_is_quiet(endless_run):
    endless_run.send_signal(signal.SIGINT)
    _, errors = endless_run.communicate(timeout=TIMEOUT_SECONDS)
    assert (endless_run.returncode, errors) == (130, b"")


def test_a_closed_pipe_is_quiet(endless_run):
    endless_run.stdout.close()
    assert endless_run.stderr.read() == b""
    assert endless_run.wait(TIMEOUT_SECONDS) == 1


def test_explain_folds_layers_and_reports_formats(scripted_model):
    text = output_of("explain", scripted_model, "--quantize", "mxfp4", "--device", "cpu")
    assert text.count("model.layers.{0-1}.mlp.down_proj") == 1
    assert "mxfp4" in text
    assert "cpu.linear" in text


def test_layers_that_differ_stay_apart():
    ops = [{"name": f"layers.{i}.mlp", "kernel": "b" if i == 3 else "a"} for i in range(5)]
    assert [name for name, _ in fold_layers(ops)] == ["layers.{0-2,4}.mlp", "layers.3.mlp"]


def test_explain_plans_for_a_card_that_is_absent(moe_config):
    report = report_of("explain", moe_config, "--target", "sm_90", "--tokens", 7)
    assert (report["device"]["architecture"], report["tokens"]) == (90, 7)
    assert {op["kernel"].partition(".")[0] for op in report["ops"]} == {"cuda"}


def test_bench_moe_checks_every_cell_and_counts_its_bytes(device):
    shapes = ["128x64x8x2", "128x64x8x2:relu2", "128x64x8x2:clamped_swiglu+bias"]
    options = ["--format", "nvfp4,int8", "--tokens", "1,200", "--device", device, "--no-peers"]
    report = report_of("bench", "moe", *shapes, *options)
    cells = {(cell["shape"], cell["format"], cell["tokens"]): cell for cell in report["results"]}
    assert len(cells) == 12
    for cell in cells.values():
        assert cell["relative_error"] < 8e-3
        assert cell["kernel"].startswith(f"{device}.")
        assert (cell["experts_touched"], cell["layers"]) == {1: (2, 32), 200: (8, 16)}[
            cell["tokens"]
        ]
    cell = cells["128x64x8x2", "nvfp4", 1]
    assert cell["bytes"] == pytest.approx(2 * 3 * 128 * 64 * (1 / 2 + 1 / 16), rel=0.01)
    floor = 1e6 * cell["bytes"] / report["read_bytes_per_second"]
    assert cell["floor_microseconds"] == pytest.approx(floor)


def test_bench_says_which_formats_took_8_bit_activations(device):
    options = ["--format", "int8,bf16", "--tokens", 40, "--activations", "int8", "--no-peers"]
    report = report_of("bench", "linear", "128x256", *options, "--device", device)
    rounded, exact = report["results"]
    assert (rounded["activations"], exact["activations"]) == ("int8", "full")
    assert exact["relative_error"] < rounded["relative_error"] < 1e-2


def test_skewed_routing_gives_an_eighth_of_the_experts_half_of_the_work():
    options = ["--tokens", 100, "--routing", "uniform,skewed", "--no-peers"]
    uniform, skewed = report_of("bench", "moe", "32x32x64x4", *options)["results"]
    assert uniform["hot_share"] == pytest.approx(1 / 8, abs=0.02)
    assert skewed["hot_share"] == pytest.approx(1 / 2, abs=0.02)
    assert skewed["relative_error"] < 8e-3


def test_bench_linear_takes_a_models_shapes_and_checks_them(scripted_model, device):
    options = ["--tokens", "1,200", "--format", "int8", "--device", device, "--no-peers"]
    cells = report_of("bench", "linear", scripted_model, "64x128:swiglu+bias", *options)["results"]
    assert len(cells) == 8
    assert (cells[0]["shape"], cells[0]["bytes"]) == ("288x288", pytest.approx(288**2, rel=0.02))
    assert all(cell["relative_error"] < 5e-3 for cell in cells)
    assert all(cell["kernel"].startswith(f"{device}.linear") for cell in cells)


def test_bench_checks_its_peers_and_draws_them(device, tmp_path):
    options = ["--tokens", 3, "--device", device, "--plot", tmp_path / "plot.svg"]
    (cell,) = report_of("bench", "moe", "128x64x8x2:clamped_swiglu+bias", *options)["results"]
    assert cell["peers"][0]["name"] == "torch-bf16"
    for peer in cell["peers"]:
        assert peer["relative_error"] < 2e-2
        assert peer["name"] in (tmp_path / "plot.svg").read_text()


def test_bench_moe_takes_its_shape_from_a_model(moe_config):
    text = output_of("bench", "moe", moe_config, "--tokens", 1, "--no-peers")
    assert "hidden 288, intermediate 32, top-2 of 8, swiglu" in text


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("nemotron-3-nano", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
        ("gpt-oss-20b", "gpt-oss-20b"),
        ("gpt-oss-120b", "gpt-oss-120b"),
        ("deepseek-v3", "DeepSeek-V3"),
        ("llama4-scout", "Llama-4-Scout-17B-16E-Instruct"),
        ("qwen3-30b-a3b", "Qwen3-30B-A3B"),
    ],
)
def test_named_shapes_are_those_of_the_published_configs(name, model, data):
    assert find_moe_shape(name) == find_moe_shape(str(data / "model-configs" / model))


def test_bench_model_counts_the_bytes_of_a_step(moe_config, device):
    options = [moe_config, "--random-weights", "--device", device]
    plan = report_of("explain", *options)
    report = report_of("bench", "model", *options, "--context", 20, "--steps", 4, "--profile")
    cache_bytes = 22 * plan["kv_bytes_per_token"]
    assert report["step_bytes"] == plan["weight_bytes_per_token"] + cache_bytes
    assert report["peak_resident_bytes"] > report["weight_bytes"] == plan["weight_bytes"]
    assert [op["kernel"] for op in report["profile"]] == [op["kernel"] for op in plan["ops"]]


def test_bench_model_reports_the_experts_of_a_batch(moe_config):
    options = ["--random-weights", "--context", 8, "--steps", 2, "--batch", 2, "--profile"]
    text = output_of("bench", "model", moe_config, *options)
    assert "uniform routing gives 3.5" in text
    assert "model.layers.*.self_attn.o_proj" in text
