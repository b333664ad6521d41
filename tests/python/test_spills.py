"""The build's check for spilled registers, on listings as cuobjdump prints them."""

import runpy
from pathlib import Path

offenders = runpy.run_path(str(Path(__file__).parents[2] / "tools/spills.py"))["offenders"]


def listing(architecture, name, *instructions):
    lines = [
        f"        /*{16 * i:04x}*/  {line} ;  /* 0x0 */" for i, line in enumerate(instructions)
    ]
    return "\n".join([f"\tcode for {architecture}", f"\t\tFunction : {name}", *lines, ""])


def test_only_a_spill_in_the_innermost_loop_around_a_product_counts():
    load, product = "LDL.LU R4, [R1]", "HMMA.16816.F32 R8, R4, R6, R8"
    found = offenders(
        listing("sm_80", "per_tile", load, product, "@P0 BRA 0x10", "@P1 BRA 0x0")
        + listing("sm_89", "per_chunk", "NOP", load, product, "@!P0 BRA.U !UP0, 0x10", "BRA 0x0")
        + listing("sm_90a", "no_products", load, "@P0 BRA 0x0")
        + listing("sm_120", "fp4", "OMMA.SF.16864 R8, R4", "@P2 STL [R1], R4", "@P0 BRA 0x0")
    )
    assert list(found) == ["sm_89: per_chunk", "sm_120: fp4"]
