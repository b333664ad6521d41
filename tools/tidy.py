"""Runs clang-tidy on every C++ file of a finished build: `tidy.py BUILD JOBS`.

A file that passed is skipped until it is compiled again, which happens whenever it or one of its
headers changes. CUDA files are left to nvcc's warnings.
"""

import functools
import json
import os
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("src", "python", "tests", "examples")


def compiled_files(build: Path) -> dict[Path, list[Path]]:
    """Each of our sources, with the objects that are made from it."""
    objects = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        if source.suffix == ".cpp" and any(source.is_relative_to(ROOT / f) for f in FOLDERS):
            objects[source].append(build / entry["output"])
    return objects


@functools.cache
def gcc_headers_option() -> str:
    """clang-tidy comes without omp.h, so it gets the compiler's."""
    query = [os.environ.get("CXX", "g++"), "-print-file-name=include"]
    return f"--extra-arg=-idirafter{subprocess.check_output(query, text=True).strip()}"


def passes(build: Path, source: Path, objects: list[Path]) -> bool:
    times = [path.stat().st_mtime_ns for path in (source, *objects, ROOT / ".clang-tidy")]
    stamp = build / "tidy" / source.relative_to(ROOT).with_suffix(".stamp")
    if stamp.exists() and stamp.read_text() == str(times):
        return True
    command = ["clang-tidy", "--quiet", f"-p={build}", gcc_headers_option(), str(source)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    stamp.parent.mkdir(parents=True, exist_ok=True)
    stamp.write_text(str(times))
    return True


def main() -> None:
    build, jobs = Path(sys.argv[1]), int(sys.argv[2])
    with ThreadPoolExecutor(jobs) as pool:
        results = list(pool.map(lambda item: passes(build, *item), compiled_files(build).items()))
    print(f"{sum(results)} of {len(results)} files are clean")
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
