"""Runs `nybble serve` on a free loopback port, for the benchmarks beside this file."""

import contextlib
import re
import subprocess
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def serving(*arguments: str) -> Iterator[tuple[str, int]]:
    """Gives the server's address and process id."""
    command = [sys.executable, "-m", "nybble", "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if found := re.search(r"at (http://\S+)$", line):
                    yield found[1], process.pid
                    return
            sys.exit("the server did not start")
        finally:
            process.terminate()
            print(process.stderr.read(), end="", file=sys.stderr)
