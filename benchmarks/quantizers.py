"""Compares nybble's quantizer with ModelOpt and llm-compressor: what each loses, and its cost.

Each row is one whole command on one CPU thread. Only the weights are quantized.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nybble.hub import find_model

ROWS = [
    *(f"nvfp4/{method}" for method in ("modelopt", "max", "search", "llm-compressor", "gptq")),
    *(f"{format}/{method}" for format in ("mxfp4", "int4") for method in ("max", "search", "gptq")),
    *(f"int8/{method}" for method in ("modelopt", "max/modelopt", "max", "gptq")),
]
NYBBLE = [sys.executable, "-m", "nybble"]
ONE_THREAD = ["--device", "cpu", "--threads", "1"]


def cost_of(command: list[str]) -> str:
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
        if status:
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{log.read()[-2000:]}")
    return f"{wall:.1f} | {cpu:.2f} | {usage.ru_maxrss * 1024 / 1e6:,.0f}"


def measure(row: str, model: Path, out: Path, arguments: argparse.Namespace) -> str:
    format, method, *dialect = row.split("/")
    common = [str(model), str(out), "--format", format]
    if method in ("gptq", "llm-compressor"):
        common += ["--calibration", arguments.calibration]
        common += ["--calibration-tokens", arguments.calibration_tokens]
    if method in ("modelopt", "llm-compressor"):
        python = sys.executable if method == "modelopt" else arguments.llm_compressor_python
        script = Path(__file__).with_name("peer_quantizers.py")
        cost = cost_of([python, str(script), method, *common])
        for file in model.glob("tokenizer*.json"):
            shutil.copyfile(file, out / file.name)
    else:
        own = [
            "--method",
            method,
            "--weight-only",
            *(f"--dialect={d}" for d in dialect),
            *ONE_THREAD,
        ]
        cost = cost_of([*NYBBLE, "quantize", *common, *own])
    scoring = ["--text", arguments.text, "--tokens", arguments.tokens, "--activations", "full"]
    command = [*NYBBLE, "eval", str(out), "--against", str(model), *scoring, *ONE_THREAD, "--json"]
    quality = json.loads(subprocess.check_output(command))
    return f"| {row} | {quality['kl']:.5f} | {quality['top1_agreement']:.1%} | {cost} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("rows", nargs="*", default=ROWS, metavar="FORMAT/METHOD[/DIALECT]")
    parser.add_argument("--calibration", required=True)
    parser.add_argument("--calibration-tokens", default="4096")
    parser.add_argument("--text", required=True, help="Text that calibration has not seen.")
    parser.add_argument("--tokens", default="1536")
    parser.add_argument("--llm-compressor-python", default=sys.executable, metavar="PYTHON")
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    model = find_model(arguments.model)
    print("| Row | KL | Top-1 | Wall s | CPU s | Peak MB |", flush=True)
    for row in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            print(measure(row, model, Path(folder) / "out", arguments), flush=True)


if __name__ == "__main__":
    main()
