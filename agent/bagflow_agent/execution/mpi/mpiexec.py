"""`$BAGFLOW_MPIEXEC`: every rank of a task runs this, and together they start one MPI program.

Rank 0 runs `mpiexec`. Where that would log in to a host, it calls this program instead, and the command goes to the
first rank there. So MPI's processes start inside the task, with no SSH or `srun`, and each takes its rank's GPUs.

It runs as a script, among a task's variables, so it uses only the standard library.
"""

import contextlib
import hmac
import json
import os
import shlex
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

_MEETING_PATIENCE_S = 600.0  # a rank may have to fetch or prepare something first
_REDIAL_S = 0.05
_EXIT_NO_LOGIN = 255  # as with ssh
_HEADER = struct.Struct("<32sI")  # a message's signature and size
_MAX_MESSAGE_BYTES = 4 * 1024 * 1024
_OWN_VARIABLES = ("BAGFLOW_RANK", "BAGFLOW_AGENT", *(f"{it}_VISIBLE_DEVICES" for it in ("CUDA", "HIP", "ROCR")))
# Runs before each MPI process. BAGFLOW_MPI_SETUP_n holds shell commands for rank n.
_TAKE_RANK = (
    'eval "setup=\\${BAGFLOW_MPI_SETUP_${OMPI_COMM_WORLD_RANK:-$PMI_RANK}:?that rank is not reserved on this host}"; '
    'eval "$setup" && exec "$@"'
)


class MpiexecError(Exception):
    """The ranks cannot start their MPI program. The message says why."""


class RankLink:
    """A connection to rank 0. Anybody can reach that port, so messages are signed with the task's secret."""

    def __init__(self, connection: socket.socket, is_leader: bool) -> None:
        self._connection = connection
        self._is_leader = is_leader

    def send(self, **message: object) -> None:
        body = json.dumps(message).encode()
        self._connection.sendall(_HEADER.pack(_signature(body, self._is_leader), len(body)) + body)

    def receive(self) -> dict[str, Any]:
        """Raises ConnectionError if the other end has gone, or is a stranger."""
        signature, size = _HEADER.unpack(self._read(_HEADER.size))
        body = self._read(size) if size <= _MAX_MESSAGE_BYTES else b""
        if not hmac.compare_digest(signature, _signature(body, not self._is_leader)):
            raise ConnectionError("something answers that is no rank of this task")
        return dict(json.loads(body))

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._connection.recv(size - len(data))):
                raise ConnectionError("the connection between its ranks was closed")
            data += more
        return data


def _signature(body: bytes, is_from_leader: bool) -> bytes:
    return hmac.digest(os.environb[b"BAGFLOW_MPI_SECRET"], bytes([is_from_leader]) + body, "sha256")


def _leader_address() -> tuple[str, int]:
    host, _, port = os.environ["BAGFLOW_LEADER"].rpartition(":")
    return host.strip("[]"), int(port)


def _dial(address: tuple[str, int]) -> RankLink:
    deadline = time.monotonic() + _MEETING_PATIENCE_S
    while True:
        try:
            return RankLink(socket.create_connection(address), is_leader=False)
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise MpiexecError("rank 0 did not start it; every rank must") from None
            time.sleep(_REDIAL_S)


def _serve(listener: socket.socket, handle: Callable[[RankLink, dict[str, Any]], None]) -> None:
    """In the background, with a thread for each connection, so that a silent stranger holds up nobody."""

    def greet(link: RankLink) -> None:
        with contextlib.suppress(OSError):
            handle(link, link.receive())

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(
                    target=greet, args=[RankLink(listener.accept()[0], is_leader=True)], daemon=True
                ).start()

    threading.Thread(target=accept, daemon=True).start()


def _task_environment() -> dict[str, str]:
    """As it was given to this process, since Python may have added a locale."""
    entries = map(os.fsdecode, Path("/proc/self/environ").read_bytes().split(b"\0"))
    given = {name: value for name, equals, value in (entry.partition("=") for entry in entries) if equals}
    # Open MPI looks for its remote shell on every host, so that goes by name and not by path.
    return given | {"PATH": f"{given.get('PATH', os.defpath)}:{os.path.dirname(given['BAGFLOW_MPIEXEC'])}"}


def _own_setup() -> str:
    return "; ".join(
        f"export {name}={shlex.quote(os.environ[name])}" if name in os.environ else f"unset {name}"
        for name in _OWN_VARIABLES
    )


def _setups(commands: dict[str, str], changes_directory: bool) -> dict[str, str]:
    """For the MPI processes that start below this rank, and so share its directory."""
    enter = f"; cd {shlex.quote(os.getcwd())}" if changes_directory else ""
    return {f"BAGFLOW_MPI_SETUP_{rank}": command + enter for rank, command in commands.items()}


def _split(arguments: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """The options for `mpiexec`, and the program with its arguments."""
    if arguments and not arguments[0].startswith("-"):
        if not shutil.which(arguments[0]):
            raise MpiexecError(f"cannot run {arguments[0]}: there is no such program")
        return [], arguments
    programs = [index for index, word in enumerate(arguments) if shutil.which(word)]
    if not programs:
        raise MpiexecError("its arguments name no program; give it [MPIEXEC_OPTION... --] PROGRAM [ARGUMENT...]")
    if marked := next((index for index in programs if arguments[index - 1] == "--"), 0):
        return arguments[: marked - 1], arguments[marked:]
    return arguments[: programs[0]], arguments[programs[0] :]


def _is_here(host: str) -> bool:
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True


def _write_open_mpi_hostfile(hosts: Sequence[str], hostfile: str) -> str:
    """To follow the lines in order, Open MPI needs its own host under the name that it knows."""
    own = {host for host in set(hosts) if host == hosts[0] or _is_here(host)}
    path = Path(f"{hostfile}.open-mpi")
    path.write_text("".join(f"{socket.gethostname() if host in own else host}\n" for host in hosts))
    return str(path)


def _launcher_settings(hosts: Sequence[str], hostfile: str) -> dict[str, str]:
    """For MPICH's Hydra, Open MPI 4 and Open MPI 5. Options on the command line override them."""
    program = os.path.basename(os.environ["BAGFLOW_MPIEXEC"])
    open_mpi_hostfile = _write_open_mpi_hostfile(hosts, hostfile)
    return {
        "HYDRA_HOST_FILE": hostfile,
        "HYDRA_LAUNCHER": "rsh",
        "HYDRA_LAUNCHER_EXEC": program,
        "HYDRA_ENV": "none",  # each process has its own host's variables
        "OMPI_MCA_orte_default_hostfile": open_mpi_hostfile,
        "OMPI_MCA_ras": "^slurm",
        "OMPI_MCA_plm": "rsh",
        "OMPI_MCA_plm_rsh_agent": program,
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
        "OMPI_MCA_orte_leave_session_attached": "1",
        "OMPI_MCA_orte_keep_fqdn_hostnames": "1",
        "OMPI_MCA_rmaps_base_mapping_policy": "seq",
        "PRTE_MCA_prte_default_hostfile": open_mpi_hostfile,
        "PRTE_MCA_ras": "^slurm",
        "PRTE_MCA_plm": "ssh",
        "PRTE_MCA_plm_ssh_agent": program,
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
        "PRTE_MCA_prte_leave_session_attached": "1",
        "PRTE_MCA_prte_keep_fqdn_hostnames": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": "seq",
    }


def _gather(count: int) -> tuple[dict[int, RankLink], dict[str, str]]:
    """Waits for the other ranks. Returns the links to them, and every rank's setup."""
    links: dict[int, RankLink] = {}
    setups, changed = {"0": _own_setup()}, threading.Condition()

    def admit(link: RankLink, hello: dict[str, Any]) -> None:
        with changed:
            links.setdefault(hello["rank"], link)
            setups[str(hello["rank"])] = hello["setup"]
            changed.notify()

    host, port = _leader_address()
    is_dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or ":" in host else socket.AF_INET
    with socket.create_server(("", port), family=family, backlog=count, dualstack_ipv6=is_dual) as listener, changed:
        _serve(listener, admit)
        if not changed.wait_for(lambda: len(setups) == count, _MEETING_PATIENCE_S):
            raise MpiexecError(f"only {len(setups)} of {count} ranks started it and reached rank 0; every rank must")
        listener.shutdown(socket.SHUT_RDWR)  # which also ends the thread that waits on it
    return links, setups


def lead(options: Sequence[str], program: Sequence[str]) -> int:
    hostfile = os.environ["BAGFLOW_HOSTFILE"]
    hosts = Path(hostfile).read_text().split()
    links, setups = _gather(len(hosts))
    # Other hosts may keep the task's directory at another path.
    changes_directory = not {"-wdir", "--wdir", "-wd", "--wd"}.intersection(options)
    environment = _task_environment() | _setups(setups, changes_directory)
    # MPICH logs in to a host once for each stretch of its lines, so each of a host's ranks can take one login.
    unused = {host: [rank for rank in links if hosts[rank] == host] for host in hosts}
    for ranks in unused.values():
        ranks.sort(reverse=True)

    def log_in(caller: RankLink, request: dict[str, Any]) -> None:
        host, command = request["host"], request["command"]
        status = _EXIT_NO_LOGIN
        if host == hosts[0]:
            status = subprocess.call(["sh", "-c", command], env=environment)
        elif unused.get(host):
            link = links[unused[host].pop()]
            own = {rank: setup for rank, setup in setups.items() if hosts[int(rank)] == host}
            with contextlib.suppress(OSError):
                link.send(command=command, setups=own, changes_directory=changes_directory)
                status = link.receive()["status"]
        caller.send(status=status)

    with socket.create_server(("127.0.0.1", 0), backlog=len(hosts)) as listener:
        _serve(listener, log_in)
        environment |= _launcher_settings(hosts, hostfile)
        environment["BAGFLOW_MPI_PORT"] = str(listener.getsockname()[1])
        argv = ["mpiexec", *options, "-n", str(len(hosts)), *["-wdir", "/"] * changes_directory]
        status = subprocess.call([*argv, "/bin/sh", "-c", _TAKE_RANK, "sh", *program], env=environment)
    for link in links.values():  # an empty message lets a rank end
        with contextlib.suppress(OSError):
            link.send()
    return status


def follow(rank: int) -> int:
    """Lasts as long as `mpiexec`, whose status is rank 0's to report."""
    link = _dial(_leader_address())
    link.send(rank=rank, setup=_own_setup())
    while "command" in (order := link.receive()):
        environment = _task_environment() | _setups(order["setups"], order["changes_directory"])
        link.send(status=subprocess.call(["sh", "-c", order["command"]], env=environment))
    return 0


def stand_in_for_remote_shell(host: str, *words: str) -> int:
    link = _dial(("127.0.0.1", int(os.environ["BAGFLOW_MPI_PORT"])))
    link.send(host=host, command=" ".join(words))
    return int(link.receive()["status"])


def main(arguments: Sequence[str]) -> int:
    try:
        if "BAGFLOW_MPI_PORT" in os.environ:
            status = stand_in_for_remote_shell(*arguments)
        else:
            options, program = _split(arguments)  # on every rank, since MPICH would wait for one that lacks it
            status = follow(rank) if (rank := int(os.environ["BAGFLOW_RANK"])) else lead(options, program)
    except (MpiexecError, OSError) as error:
        print(f"bagflow: $BAGFLOW_MPIEXEC: {error}", file=sys.stderr)
        return 1
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
