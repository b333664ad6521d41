"""Builds the conformance suite for 64-bit Arm, and runs the CPU's part of it under emulation."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from tools.workspace import BUILD, ENV, call

_PACKAGES = "g++-aarch64-linux-gnu qemu-user googletest"
_COMPILER = "aarch64-linux-gnu-g++"
_EMULATOR = "qemu-aarch64"


def run_conformance(names: str = "*MatchTheReference/cpu_*") -> None:
    """`names` is a GoogleTest filter."""
    if not all(
        [shutil.which(_COMPILER), shutil.which(_EMULATOR), Path("/usr/src/googletest").exists()]
    ):
        sys.exit(f"dev: test-arm needs these packages from Debian or Ubuntu: {_PACKAGES}")
    folder = BUILD / "arm"
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_C_COMPILER": "aarch64-linux-gnu-gcc",
        "CMAKE_CXX_COMPILER": _COMPILER,
        "NYBBLE_THIRD_PARTY_INCLUDE": ENV / "include",
        "NYBBLE_TESTS": "ON",
        "NYBBLE_CUDA": "OFF",
    }
    options = (f"-D{name}={value}" for name, value in settings.items())
    call("cmake", "--log-level=WARNING", "-B", folder, *options)
    call("cmake", "--build", folder, "--target", "test_conformance")
    # The emulated processor has dot products, so both of Arm's instruction sets are tested.
    emulator = (_EMULATOR, "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu")
    call(*emulator, folder / "out" / "test_conformance", f"--gtest_filter={names}")
