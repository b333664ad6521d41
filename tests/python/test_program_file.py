"""A file of the first version, which every release must open.

It uses every stored op and format. Its notes hold inputs, and what the ops' references gave for
them when it was written.
"""

import json
from pathlib import Path

import numpy as np
from safetensors import safe_open

import nybble

FIRST_VERSION = Path(__file__).parent / "fixtures" / "program_v1.safetensors"


def test_the_first_version_still_gives_its_results():
    with safe_open(FIRST_VERSION, "numpy") as file:
        notes = json.loads(file.metadata()["notes"])
    program = nybble.load(FIRST_VERSION, threads=1)
    results = program(np.array(notes["x"], np.float32), np.array(notes["ids"], np.int64))
    for found, expected in zip(results, notes["results"], strict=True):
        np.testing.assert_allclose(found.ravel(), expected, rtol=1e-4, atol=1e-4)


def test_the_checksum_is_as_documented():
    data = FIRST_VERSION.read_bytes()
    body = data[:-16]
    sums = np.cumsum(np.frombuffer(body + bytes(-len(body) % 4), "<u4"), dtype=np.uint64)
    assert np.frombuffer(data[-16:], "<u8").tolist() == [sums[-1], sums.sum()]
