"""Starts ranks with MPICH's launcher, or joins the job that `mpirun` or `srun` has started."""

import contextlib
import os
import socket
import subprocess
import sys
import weakref
from pathlib import Path

import nybble
from nybble._native import Error

_GRACE_SECONDS = 3

# Ranks on one machine meet in shared memory, and NCCL's sockets stay on loopback.
_ONE_MACHINE = {
    "MPIR_CVAR_CH4_NETMOD": "ucx",
    "UCX_TLS": "self,sm",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}


def _job_size() -> int:
    return int(os.environ.get("PMI_SIZE", 1))


def is_follower() -> bool:
    """Whether a launcher has started this process as another rank than 0."""
    return _job_size() > 1 and int(os.environ.get("PMI_RANK", 0)) > 0


class Ranks:
    """The ranks of one job. They start on first use, and end when this object is dropped."""

    def __init__(self, size: int, timeout: float) -> None:
        self.size = size
        self.timeout = timeout
        self._socket: socket.socket | None = None

    def connect(self) -> tuple[int, float]:
        """The socket to rank 0, and the timeout. A follower becomes its rank, and never returns."""
        if self._socket is None:
            ours, theirs = socket.socketpair()
            with theirs:
                process = self._start(theirs.fileno())
            weakref.finalize(self, _end, process, ours, os.getpid())
            self._socket = ours
        return self._socket.fileno(), self.timeout

    def _start(self, descriptor: int) -> subprocess.Popen[bytes]:
        from nybble.ranks import wheels

        libraries = [wheels.mpich_file("libmpi_abi.so.1"), wheels.nccl_library()]
        command = [sys.executable, "-P", "-m", "nybble.ranks"]
        command += [str(descriptor), str(self.timeout), *libraries]
        # The caller may have found nybble by a path of its own.
        paths = [str(Path(nybble.__file__).parent.parent), os.environ.get("PYTHONPATH")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        inherited = [descriptor]
        if _job_size() > 1:
            self._check_job()
            if is_follower():
                sys.stdout.flush()
                os.execve(sys.executable, command, environment)
            # Rank 0's place in the job goes to a child, so that this process outlives a failure.
            command.append("--parent-is-caller")
            inherited += map(int, os.environ.get("PMI_FD", "").split())
        else:
            environment = {k: v for k, v in environment.items() if not k.startswith("PMI")}
            environment |= _ONE_MACHINE
            # Unlike the usual launcher, this one opens no port.
            command = [wheels.mpich_file("mpiexec.gforker"), "-n", str(self.size), *command]
        return subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=2,
            pass_fds=inherited,
            start_new_session=_job_size() == 1,  # Out of the reach of Ctrl-C and Ctrl-Z.
        )

    def _check_job(self) -> None:
        if _job_size() != self.size:
            raise Error(
                f"tensor_parallel_size: expected the {_job_size()} ranks that the launcher has"
                f" started, found {self.size}"
            )


def _end(process: subprocess.Popen[bytes], connection: socket.socket, owner: int) -> None:
    if os.getpid() != owner:  # A forked child has only a copy of this.
        return
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
    try:
        process.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()  # The ranks die with their launcher.
        process.wait()


# A job cannot be joined twice, so its ranks serve one model after another.
_launched: dict[int, Ranks] = {}


def ranks_for(size: int, timeout: float) -> Ranks:
    if _job_size() > 1:
        return _launched.setdefault(size, Ranks(size, timeout))
    if int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        raise Error("tensor_parallel_size: start the ranks with MPICH's mpirun, not Open MPI's")
    return Ranks(size, timeout)
