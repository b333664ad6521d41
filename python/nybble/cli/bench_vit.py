"""`nybble bench vit`: a vision tower beside eager PyTorch and `torch.compile`."""

from typing import Annotated

import typer

from nybble import _native
from nybble.cli import arguments
from nybble.cli.output import counted, print_json, print_table


def bench_vit(
    model: Annotated[
        str, typer.Argument(help="pe-core-l, pe-core-g, qwen3-vl, or any of timm's names.")
    ] = "pe-core-l",
    frames: Annotated[int, typer.Option(min=1, max=4096, help="The images in one call.")] = 16,
    format: Annotated[
        list[str] | None,
        typer.Option(help="bf16, fp8, nvfp4, mxfp4 or mxfp8; may be repeated. By default bf16."),
    ] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Cut the model to this depth.")] = None,
    with_compile: Annotated[
        bool, typer.Option("--compile/--no-compile", help="Also time torch.compile.")
    ] = True,
    device: arguments.Device = "auto",
    activations: arguments.Activations = "auto",
    threads: arguments.Threads = None,
    as_json: arguments.Json = False,
) -> None:
    """Time a vision tower with random weights, beside eager PyTorch and torch.compile."""
    try:
        import torch

        from nybble.bench import vit

        formats = format or ["bf16"]
        if unknown := set(formats) - set(vit.FORMATS):
            raise _native.Error(f"format: expected {', '.join(vit.FORMATS)}; found {min(unknown)}")
        device = {"auto": "cuda" if _native.has_gpu() else "cpu"}.get(device, device)
        if device not in ("cpu", *(f"cuda{i}" for i in _gpu_suffixes(torch.cuda.device_count()))):
            raise _native.Error(f"device: expected cpu or a GPU that PyTorch sees, found {device}")
        if threads:
            torch.set_num_threads(threads)
        tower, x = vit.make_tower(model, frames, layers, device)
    except ModuleNotFoundError as error:
        raise _native.Error(f"bench vit needs {error.name}: pip install {error.name}") from None

    with torch.no_grad():
        options = {"activations": activations, "threads": threads}
        rows = list(vit.measure(tower, x, formats, with_compile, **options))
    for row in rows:
        row["frames_per_second"] = 1e3 * frames / row["milliseconds"]
    machine = torch.cuda.get_device_name(x.device) if x.is_cuda else "the CPU"
    if as_json:
        print_json({"model": model, "frames": frames, "device": machine, "results": rows})
        return
    print(f"{model} with random weights, {counted(frames, 'frame')}, on {machine}\n")
    print_table(
        ["", "format", ">ms", ">frames/s", ">first result, s", ">distance from eager"],
        (
            [
                row["name"],
                row["format"],
                f"{row['milliseconds']:,.2f}",
                f"{row['frames_per_second']:,.1f}",
                f"{row['seconds_to_first_result']:.1f}",
                f"{row['distance_from_eager']:.4f}",
            ]
            for row in rows
        ),
    )


def _gpu_suffixes(count: int) -> list[str]:
    return [""] * min(count, 1) + [f":{i}" for i in range(count)]
