"""What a rank needs in order to find the others."""

import contextlib
import itertools
import os
import random
import shlex
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bagflow_agent.core.effects import Rank
from bagflow_common.files.directories import Unfit
from bagflow_common.units import format_address

# Below the ports that systems give to outgoing connections, one of which could take it before rank 0 listens.
_PORTS = range(20_000, 32_768)
_TRIES = 256
_MPIEXEC_ARGV = [str(Path(sys.executable).resolve()), "-I", "-S", str(Path(__file__).with_name("mpiexec.py"))]
_MPIEXEC = f'#!/bin/sh\nexec {shlex.join(_MPIEXEC_ARGV)} "$@"\n'
# Ports are given in turn, since the last may not be bound yet. Agents on one host start at random places.
_turns = itertools.count(random.SystemRandom().randrange(len(_PORTS)))


def free_port() -> int:
    """If none can be bound, rank 0 is left to say why."""
    for turn in itertools.islice(_turns, _TRIES):
        port = _PORTS[turn % len(_PORTS)]
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            break
    return port


@contextlib.contextmanager
def rank_environment(rank: Rank, work_dir: Path) -> Iterator[dict[bytes, bytes]]:
    """The host file has a line for each rank and no counts, which both MPICH and Open MPI read."""
    with contextlib.ExitStack() as stack:
        try:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rank-", dir=work_dir)))
            hostfile, mpiexec = directory / "hosts", directory / "bagflow-mpiexec"
            hostfile.write_text("".join(f"{host}\n" for host in rank.hosts), encoding="utf-8")
            mpiexec.write_bytes(os.fsencode(_MPIEXEC))
            mpiexec.chmod(0o700)
        except OSError as error:
            raise Unfit(f"cannot write a host file in {work_dir}: {error.strerror}") from error
        yield {
            b"BAGFLOW_RANK": b"%d" % rank.number,
            b"BAGFLOW_RANKS": b"%d" % len(rank.hosts),
            b"BAGFLOW_LEADER": format_address(rank.hosts[0], rank.port).encode(),
            b"BAGFLOW_HOSTFILE": os.fsencode(hostfile),
            b"BAGFLOW_MPIEXEC": os.fsencode(mpiexec),
            b"BAGFLOW_MPI_SECRET": b"%016x" % rank.secret,
        }
