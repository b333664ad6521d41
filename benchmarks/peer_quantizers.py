"""Quantizes a model's weights with another library, on the CPU. `quantizers.py` runs this."""

import argparse
from pathlib import Path
from typing import Any

import transformers


def modelopt(model: Any, arguments: argparse.Namespace) -> None:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    recipes = {"nvfp4": mtq.W4A16_NVFP4_CFG, "int8": mtq.INT8_WEIGHT_ONLY_CFG}
    mtq.quantize(model, recipes[arguments.format])
    export_hf_checkpoint(model, export_dir=arguments.out)


def llm_compressor(model: Any, arguments: argparse.Namespace) -> None:
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    presets = {"nvfp4": "NVFP4A16", "mxfp4": "MXFP4A16", "int4": "W4A16"}
    scheme = preset_name_to_scheme(presets[arguments.format], ["Linear"])
    while model.config.hidden_size % scheme.weights.group_size:  # As nybble's int4 does.
        scheme.weights.group_size //= 2
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(arguments.calibration.read_text().strip())["input_ids"][: arguments.tokens]
    rows = [ids[first : first + 512] for first in range(0, len(ids), 512)]
    masks = [[1] * len(row) for row in rows]
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict({"input_ids": rows, "attention_mask": masks}),
        num_calibration_samples=len(rows),
        recipe=GPTQModifier(config_groups={"all": scheme}, ignore=["lm_head"]),
    )
    model.save_pretrained(arguments.out, save_compressed=True)


def main() -> None:
    peers = {"modelopt": modelopt, "llm-compressor": llm_compressor}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("model")
    parser.add_argument("out")
    parser.add_argument("--format", required=True)
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--calibration-tokens", dest="tokens", type=int)
    arguments = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype="auto")
    peers[arguments.peer](model, arguments)


if __name__ == "__main__":
    main()
