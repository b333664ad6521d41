"""Fails if a kernel spills registers in a main loop: spills.py CUOBJDUMP BINARY.

A main loop is the innermost loop around a tensor-core instruction. ptxas only says that a kernel
spills somewhere, and a value that is parked once for each tile costs nothing.
"""

import re
import subprocess
import sys
from collections.abc import Iterator

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?([A-Z0-9]+)(.*?);", re.MULTILINE)


def spills_in_a_main_loop(code: str) -> bool:
    instructions = [(int(at, 16), name, rest) for at, name, rest in _INSTRUCTION.findall(code)]
    jumps = [
        (int(target[1], 16), at)
        for at, name, rest in instructions
        if name == "BRA" and (target := re.search(r"0x([0-9a-f]+)\s*$", rest))
    ]
    spills = [at for at, name, _ in instructions if name in ("LDL", "STL")]
    for product in (at for at, name, _ in instructions if name.endswith("MMA")):
        if loops := [
            (last - first, first, last) for first, last in jumps if first <= product <= last
        ]:
            _, first, last = min(loops)
            if any(first <= at <= last for at in spills):
                return True
    return False


def offenders(listing: str) -> Iterator[str]:
    for architecture in listing.split("code for ")[1:]:
        for function in architecture.split("Function : ")[1:]:
            if spills_in_a_main_loop(function):
                yield f"{architecture.split()[0]}: {function.split()[0]}"


def main(cuobjdump: str, binary: str) -> None:
    def dump(*options: str) -> str:
        command = [cuobjdump, *options, binary]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    with_stack = set(re.findall(r"Function (\S+):\s+REG:\d+ STACK:[1-9]", dump("-res-usage")))
    if with_stack and (found := list(offenders(dump("-sass", "-fun", ",".join(with_stack))))):
        sys.exit("\n".join(["These kernels spill registers in a main loop:", *found]))


if __name__ == "__main__":
    main(*sys.argv[1:])
