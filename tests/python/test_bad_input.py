"""Bad input gets one line that names the cause, and a failing exit status."""

import re

import numpy as np
import pytest
from safetensors.numpy import save_file

import nybble
from fixtures.command import error_of
from fixtures.scripted import CONTEXT, edit_json, weights, write_model

WEIGHTS = "model.safetensors"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


def removed(name):
    return lambda folder: (folder / name).unlink()


def renamed(name, new_name):
    return lambda folder: (folder / name).rename(folder / new_name)


def replaced(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def edited(name, **fields):
    return lambda folder: edit_json(folder / name, **fields)


def cut_off(folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-100])


def missing_shard(folder):
    (folder / WEIGHTS).unlink()
    (write_model(folder, shards=3) / "model-00002-of-00003.safetensors").unlink()


def wrong_shape(folder):
    save_file(weights() | {"model.norm.weight": np.ones(7, np.float32)}, folder / WEIGHTS)


def quantized_as(algorithm):
    return edited("hf_quant_config.json", quantization={"quant_algo": algorithm})


DAMAGE = {
    "missing config": (removed("config.json"), r"config\.json"),
    "broken config": (replaced("config.json", b'{"a": \xff'), r"config\.json"),
    "trailing comma": (replaced("config.json", b'{\n"a": 1,\n}\n'), r"config\.json.*line 3"),
    "missing weights": (removed(WEIGHTS), "no weights"),
    "missing shard": (missing_shard, r"model-00002-of-00003\.safetensors.*missing"),
    "cut-off file": (cut_off, r"model\.safetensors.*cut off"),
    "LFS pointer": (replaced(WEIGHTS, LFS_POINTER), r"model\.safetensors.*LFS"),
    "wrong shape": (wrong_shape, r"model\.norm\.weight.*288.*7"),
    "unknown architecture": (
        edited("config.json", architectures=["[red]Novel"], model_type="[red]novel"),
        r"(?i)\[red\]novel",
    ),
    "unknown quant_algo": (quantized_as("W3A3"), "quant_algo.*W3A3"),
    "config that contradicts the tensors": (quantized_as("NVFP4"), "quantized.*unquantized"),
    "GGUF": (renamed(WEIGHTS, "model.gguf"), "GGUF"),
    "pickle": (renamed(WEIGHTS, "pytorch_model.bin"), r"pytorch_model\.bin"),
    "missing tokenizer": (removed("tokenizer.json"), r"no tokenizer\.json"),
    "broken tokenizer": (replaced("tokenizer.json", b"{}"), r"tokenizer\.json: not a valid"),
    "LFS pointer as tokenizer": (replaced("tokenizer.json", LFS_POINTER), r"tokenizer\.json.*LFS"),
    "broken tokenizer config": (replaced("tokenizer_config.json", b"[" * 10**5), "not valid JSON"),
    "broken template": (replaced("chat_template.jinja", b"{% for %}"), "chat template, line 1"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_damaged_model(scripted_model, case):
    damage, message = DAMAGE[case]
    damage(scripted_model)
    assert re.search(message, error_of("run", scripted_model, "Hi"))


def test_a_mistyped_folder(scripted_model):
    line = error_of("run", scripted_model.with_name("modle"), "Hi")
    assert "modle: no such folder" in line
    assert f"did you mean {scripted_model}?" in line


def test_a_file_in_place_of_a_folder(scripted_model):
    assert "is a file" in error_of("explain", scripted_model / WEIGHTS)
    gguf = (scripted_model / WEIGHTS).rename(scripted_model / "model.gguf")
    assert "GGUF" in error_of("run", gguf, "Hi")


def test_chat_without_a_template(scripted_model):
    edit_json(scripted_model / "tokenizer_config.json", chat_template=None)
    assert "no chat template" in error_of("run", scripted_model, stdin="Hi")


def test_a_prompt_longer_than_the_context(scripted_model):
    line = error_of("run", scripted_model, "x" * 999, "--raw")
    assert "1000" in line
    assert str(CONTEXT) in line


def test_a_model_larger_than_the_memory(scripted_model, device):
    edit_json(scripted_model / "config.json", intermediate_size=2**20, hidden_size=2**18)
    line = error_of("run", scripted_model, "Hi", "--random-weights", "--device", device)
    assert len(re.findall(r"[\d.,]+ [GT]i?B", line)) >= 2


def test_a_gpu_that_is_absent(scripted_model):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if nybble.has_gpu() else {}
    assert "GPU" in error_of("run", scripted_model, "Hi", "--device", "cuda", env=hidden)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run", "MODEL"),
        ("run {} Hi --colour", "--colour"),
        ("run {}", "the prompt is empty"),
        ("run {} \udcff", "not valid Unicode"),
        ("run {} Hi --quantize q4_k", "q4_k"),
        ("run {} Hi --device tpu", "tpu"),
        ("run {} Hi --activations fp2", "fp2"),
        ("run {} Hi --kv-cache-dtype int3", "int3"),
        ("run {} Hi --tensor-parallel-size 0", "tensor.parallel.size"),
        ("run {} Hi --threads -1", "threads"),
        ("run {} Hi --max-tokens many", "--max-tokens"),
        ("run {} Hi --temperature nan", "temperature"),
        ("explain {} --target sm_5", "sm_5"),
        ("explain {} --tokens 99999999999999999999", "--tokens"),
        ("bench moe {}", "no mixture of experts"),
        ("bench moe 64x64x4x2 --tokens 1,x", "--tokens"),
        ("bench moe 64x64x4x9 --json", "top_k"),
        ("bench moe 64x0x4x1 --json", "positive"),
        ("bench moe 9999999x9999999x64x1 --json", "free"),
        ("bench model {} --context 9999", str(CONTEXT)),
    ],
)
def test_a_bad_argument(scripted_model, arguments, message):
    words = [word.format(scripted_model) for word in arguments.split()]
    assert re.search(message, error_of(*words))
