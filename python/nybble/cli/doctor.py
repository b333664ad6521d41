"""`nybble doctor`: a report on this machine, to paste into a bug."""

import logging.handlers
from typing import Any

import typer

from nybble import _native
from nybble._native import Error
from nybble.cli import arguments
from nybble.cli.output import device_name, print_json, print_table, size


def doctor(
    device: arguments.Device = "auto",
    threads: arguments.Threads = None,
    target: arguments.Target = None,
    as_json: arguments.Json = False,
) -> None:
    """Describe this machine, check its kernels and time one. Fails if anything is wrong."""
    from nybble import checks
    from nybble.doctor import Examination, describe_machine

    warnings = logging.handlers.BufferingHandler(capacity=1000)
    logging.getLogger("nybble").addHandler(warnings)
    threads = checks.integer("threads", threads or 0)
    report: dict[str, Any] = describe_machine() | {"checks": [], "timings": [], "faults": []}
    try:
        report["cpu"], rate = _native.measure_device("cpu", threads)
        report["device"] = report["cpu"]
        if device != "cpu" and (device != "auto" or _native.has_gpu()):
            report["device"], rate = _native.measure_device(checks.text("device", device), threads)
        report["read_bytes_per_second"] = rate
        on_gpu = report["device"]["kind"] == "cuda"
        examination = Examination(device, threads, target, on_gpu, rate)
        report["checks"] = examination.check_kernels()
        report["faults"] = [_fault(check) for check in report["checks"] if not check["passed"]]
        if not report["faults"]:
            report["timings"] = examination.time_kernels()
    except Error as error:
        report["faults"].append(str(error))
    report["warnings"] = [record.getMessage() for record in warnings.buffer]

    if as_json:
        print_json(report)
    else:
        _print_report(report)
    raise typer.Exit(1 if report["faults"] else 0)


def _fault(check: dict[str, Any]) -> str:
    if "fault" in check:
        return f"{check['name']}: {check['fault']}"
    kernels = "".join(f", {kernel}" for kernel in check.get("kernels", []))
    return f"{check['name']}{kernels}: off by {check['error']:.1e}, at most {check['limit']:.0e}"


def _print_report(report: dict[str, Any]) -> None:
    back_ends = "CPU and CUDA" if report["built_with_cuda"] else "CPU only"
    rows = [
        ["nybble", f"{report['nybble']} ({back_ends}), Python {report['python']}"],
        ["system", report["system"]],
        *([["CPU", device_name(report["cpu"])]] if "cpu" in report else []),
        ["features", " ".join(report["cpu_features"])],
        ["NVIDIA driver", report["driver"] or "none found"],
    ]
    if "read_bytes_per_second" in report:
        device = report["device"]
        if device["kind"] == "cuda":
            sizes = f"{device['processors']} multiprocessors, {size(device['memory_bytes'])}"
            rows.append(["GPU", f"{device_name(device)}, {sizes}"])
        rows.append(["reads", f"{size(report['read_bytes_per_second'])}/s"])
    if checks := report["checks"]:
        kernels = sorted({kernel for check in checks for kernel in check.get("kernels", [])})
        passed = sum(check["passed"] for check in checks)
        rows.append(["checks", f"{passed} of {len(checks)} passed: {', '.join(kernels)}"])
    print_table(["", ""], rows)

    if report["timings"]:
        print("\nAn NVFP4 linear layer of 4096 x 4096:")
        forms = [
            "{tokens}",
            "{activations}",
            "{microseconds:,.1f}",
            "{share_of_floor:.0%}",
            "{kernel}",
        ]
        print_table(
            [">tokens", "activations", ">us", ">of floor", "kernel"],
            ([form.format(**cell) for form in forms] for cell in report["timings"]),
        )
    lines = [f"warning: {line}" for line in report["warnings"]]
    lines += [f"fault: {line}" for line in report["faults"]] or ["No faults were found."]
    print("", *lines, sep="\n")
