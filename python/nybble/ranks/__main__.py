"""One rank: `python -m nybble.ranks DESCRIPTOR TIMEOUT MPI_LIBRARY NCCL_LIBRARY`."""

import ctypes
import signal
import sys

from nybble import _native

_SET_PARENT_DEATH_SIGNAL = 1


def main(descriptor: str, timeout: str, mpi_library: str, nccl_library: str, *flags: str) -> None:
    libc = ctypes.CDLL(None)
    # The launcher ends a failed job with SIGQUIT, which would dump a core the size of the model.
    libc.signal(signal.SIGQUIT, libc._exit)
    # The signal comes when the parent's thread ends, and a caller's may end early.
    if "--parent-is-caller" not in flags:
        libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    # Launchers pass these on to every rank, but a server needs its ranks to finish open requests.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    try:
        _native.serve_as_rank(int(descriptor), float(timeout), mpi_library, nccl_library)
    except _native.Error as error:
        sys.exit(f"nybble: a rank cannot start: {error}")


main(*sys.argv[1:])
