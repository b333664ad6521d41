"""The toolchain in .dev and the build in build/, each brought up to date on demand.

This runs on whatever Python the machine has, so it uses only the standard library.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
BOOTSTRAP = ROOT / ".dev" / "bootstrap"  # Holds the two installers.
ENV = ROOT / ".dev" / "env"  # Holds Python, the compilers and every package.
PYTHON = ENV / "bin" / "python"
NVCC = ENV / "bin" / "nvcc"
UV = (BOOTSTRAP / "bin" / "uv", "--system-certs")

_INSTALLERS = ["py-rattler==0.26.0", "uv==0.14.0"]
# The old sysroot lets the binaries load on older systems.
_TOOLCHAIN = [
    *("python=3.12", "pip", "gxx_linux-64=13", "sysroot_linux-64=2.28"),
    *("cmake", "ninja", "ccache", "gtest=1.18"),
]
_CUDA_TOOLCHAIN = [
    *("cuda-version=13.0", "cuda-nvcc-tools", "cuda-nvcc-impl", "cuda-cudart-dev"),
    *("cuda-cudart-static", "cuda-cuobjdump", "cuda-nvdisasm"),
]


def _job_count() -> int:
    """The cores that we may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores
    return max(1, min(cores, round(quota / period)))


JOBS = _job_count()


def say(message: str) -> None:
    print(f"dev: {message}", file=sys.stderr, flush=True)


def environment() -> dict[str, str]:
    compiler = str(ENV / "bin" / "x86_64-conda-linux-gnu-g++")
    # Without cached bytecode, every import of torch takes many seconds.
    dropped = ("PYTHONHOME", "PYTHONDONTWRITEBYTECODE")
    variables = {name: value for name, value in os.environ.items() if name not in dropped}
    variables.update(
        PATH=f"{ENV / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        PYTHONPATH=str(BUILD / "out"),
        PYTHONNOUSERSITE="1",
        CXX=compiler,
        CUDACXX=str(NVCC),
        CUDAHOSTCXX=compiler,
        CMAKE_BUILD_PARALLEL_LEVEL=str(JOBS),
        CMAKE_CXX_COMPILER_LAUNCHER="ccache",
        CMAKE_CUDA_COMPILER_LAUNCHER="ccache",
        CMAKE_GENERATOR="Ninja",
        CMAKE_PREFIX_PATH=str(ENV),
        CCACHE_BASEDIR=str(ROOT),
        CCACHE_NOHASHDIR="1",
    )
    if "PIP_INDEX_URL" in variables:
        variables.setdefault("UV_DEFAULT_INDEX", variables["PIP_INDEX_URL"])
    if (data := ROOT.parent / "shared" / "data").is_dir():
        variables.setdefault("NYBBLE_TEST_DATA", str(data))
    return variables


def call(*command: object, to_stderr: bool = False) -> None:
    """Runs a command in the checkout. Set-up leaves standard input and output to the product."""
    subprocess.run(
        [str(part) for part in command],
        check=True,
        cwd=ROOT,
        env=environment(),
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr if to_stderr else None,
    )


def has_gpu() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/libcuda.so.1").exists()


@contextlib.contextmanager
def _exclusive() -> Iterator[None]:
    ENV.parent.mkdir(exist_ok=True)
    with (ENV.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _update(folder: Path, step: str, inputs: object, work: Callable[[], None]) -> None:
    """Does `work` unless it has already finished in `folder` with the same inputs."""
    stamp = folder / f".{step}.stamp"
    wanted = f"{folder}\n{inputs}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    folder.mkdir(parents=True, exist_ok=True)
    stamp.write_text("")
    work()
    stamp.write_text(wanted)


def _discard_if_unsound(folder: Path, step: str) -> None:
    """An environment survives neither an interrupted installation nor being moved."""
    stamp = folder / f".{step}.stamp"
    if stamp.exists() and not stamp.read_text().startswith(f"{folder}\n"):
        # The stamp goes last, so that an interrupted removal is taken up again.
        for entry in folder.iterdir():
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            elif entry != stamp:
                entry.unlink()


def _install_installers() -> None:
    say("setting up .dev")
    call(sys.executable, "-m", "venv", BOOTSTRAP, to_stderr=True)
    pip = (BOOTSTRAP / "bin" / "python", "-m", "pip", "--disable-pip-version-check")
    call(*pip, "install", "--quiet", *_INSTALLERS, to_stderr=True)


def _install_toolchain(packages: list[str]) -> None:
    say("installing the toolchain from conda-forge")
    call(BOOTSTRAP / "bin" / "python", "tools/conda_install.py", ENV, *packages, to_stderr=True)


def _install_group(group: str) -> None:
    say(f"installing the {group} packages from PyPI")
    wanted = ("--requirement", "pyproject.toml", "--group", group)
    call(*UV, "pip", "install", "--quiet", "--python", PYTHON, *wanted, to_stderr=True)


def prepare(*, cuda: bool = False, groups: Sequence[str] = ()) -> None:
    """Installs the toolchain, nybble's dependencies and the named groups of pyproject.toml."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit(f"dev: needs Linux on x86-64, found {sys.platform} on {platform.machine()}")
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"dev: needs Python 3.10 or later, found {platform.python_version()}")
    with _exclusive():
        _discard_if_unsound(BOOTSTRAP, "installers")
        _update(BOOTSTRAP, "installers", _INSTALLERS, _install_installers)

        _discard_if_unsound(ENV, "toolchain")
        headers = (ROOT / "cmake" / "headers.txt").read_text().splitlines()
        packages = _TOOLCHAIN + [line for line in headers if line and not line.startswith("#")]
        if cuda or NVCC.exists():
            packages += _CUDA_TOOLCHAIN
        _update(ENV, "toolchain", packages, partial(_install_toolchain, packages))

        project = (ROOT / "pyproject.toml").read_text()
        for group in ("build", *groups):
            _update(ENV, group, (project, packages), partial(_install_group, group))


def build(targets: Sequence[str]) -> None:
    """Builds the targets, or everything."""
    options = [
        "-DNYBBLE_TESTS=ON",
        f"-DPython_EXECUTABLE={PYTHON}",
        f"-DNYBBLE_CUDA={'ON' if NVCC.exists() else 'OFF'}",
    ]

    def configure() -> None:
        where = "" if NVCC.exists() else " for the CPU only, as there is no NVIDIA GPU"
        say(f"building{where}; the first time takes a few minutes")
        call("cmake", "--fresh", "--log-level=WARNING", "-B", BUILD, *options, to_stderr=True)

    with _exclusive():
        _update(BUILD, "configure", options, configure)
        # A terminal shows the progress on one line; a log would get a line for every file.
        quiet = [] if sys.stderr.isatty() else ["--quiet"]
        call("cmake", "--build", BUILD, "--", *quiet, *targets, to_stderr=True)
