"""Finds what `nybble[distributed]` has installed."""

from importlib import metadata

from nybble._native import Error


def _installed(distribution: str, name: str) -> str | None:
    for found in metadata.distributions(name=distribution):
        for file in found.files or []:
            if file.name == name:
                return str(file.locate())
    return None


def mpich_file(name: str) -> str:
    if path := _installed("mpich", name):
        return path
    raise Error(
        "tensor_parallel_size: a split model needs MPICH: pip install 'nybble[distributed]'"
    )


def nccl_library() -> str:
    """Without the wheel, a name for the system to look for. CPUs never load it."""
    return _installed("nvidia-nccl-cu13", "libnccl.so.2") or "libnccl.so.2"
