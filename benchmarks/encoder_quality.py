"""How far each mode moves the last hidden state of trained encoders from PyTorch's, in float32.

The first third of the images, or of the paragraphs, calibrates; the rest is measured.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import modelopt.torch.quantization as mtq
import torch
import transformers
from PIL import Image

import nybble.torch

IMAGE_MODELS = ("google/vit-base-patch16-224", "facebook/dinov2-small")
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PARAGRAPHS, TOKENS = 24, 64

# A recipe of ModelOpt's, and the options for `compile`.
MODES: dict[str, tuple[str | None, dict[str, str]]] = {
    "unquantized": (None, {}),
    'activations="int8"': (None, {"activations": "int8"}),
    'quantize="fp8-channel"': (None, {"quantize": "fp8-channel"}),
    'quantize="nvfp4"': (None, {"quantize": "nvfp4"}),
    "ModelOpt FP8": ("FP8_DEFAULT_CFG", {}),
    "ModelOpt MXFP8": ("MXFP8_DEFAULT_CFG", {}),
    "ModelOpt NVFP4": ("NVFP4_DEFAULT_CFG", {}),
    'ModelOpt NVFP4, activations="full"': ("NVFP4_DEFAULT_CFG", {"activations": "full"}),
    "ModelOpt MXFP4": ("MXFP4_DEFAULT_CFG", {}),
}


def measure(name: str, inputs: Any) -> None:
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    calibration = {key: x[: len(x) // 3] for key, x in inputs.items()}
    measured = {key: x[len(x) // 3 :] for key, x in inputs.items()}
    expected = model(**measured).last_hidden_state
    for mode, (recipe, options) in MODES.items():
        source = model
        if recipe is not None:
            loop = None if recipe.startswith("MX") else lambda model: model(**calibration)
            source = mtq.quantize(copy.deepcopy(model), getattr(mtq, recipe), loop)
        program = nybble.torch.compile(
            source, kwarg_inputs=measured, require_full_compilation=True, **options
        )
        runs = {mode: program}
        if mode == "ModelOpt FP8":  # The one format that ModelOpt itself runs on a CPU.
            runs[f"{mode}, in its own forward pass"] = source
        for label, run in runs.items():
            error = (run(**measured).last_hidden_state - expected).norm() / expected.norm()
            print(f"{name}  {label}  {error:.2g}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("images", type=Path, nargs="+")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)

    lines = arguments.text.read_text().splitlines()
    paragraphs = [line for line in lines if len(line.split()) >= TOKENS][:PARAGRAPHS]
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)
    measure(
        TEXT_MODEL, tokenizer(paragraphs, max_length=TOKENS, truncation=True, return_tensors="pt")
    )
    images = [Image.open(path).convert("RGB") for path in arguments.images]
    for name in IMAGE_MODELS:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        measure(name, processor(images, return_tensors="pt"))


if __name__ == "__main__":
    main()
