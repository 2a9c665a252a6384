"""What is done on the machine that is to run an agent: install bagflow, and start and stop a detached process.

This file's text is sent to SSH hosts and Ray nodes that have no bagflow yet, so it uses only the standard library.
"""

import base64
import contextlib
import fcntl
import hashlib
import io
import json
import os
import platform
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import sysconfig
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

# Marks a reply among whatever a site's start-up files print.
REPLY = "bagflow-reply "
_START_PATIENCE_S = 120.0
_POLL_S = 0.05
_READY = "listening on "
_REPORT_DIGEST = "import bagflow_agent.daemon.main, bagflow.deploy.providers.bundle as bundle; print(bundle.digest())"
_TRY_ADDRESSES = "import bagflow.deploy.meshes as meshes; meshes.print_reachable()"
_LIST_ADDRESSES = (
    "import sys, bagflow_agent.daemon.net.addresses as it; print(*it.advertised(it.AgentSettings(), sys.argv[1]))"
)


class MachineError(Exception):
    """An operation failed, and the message says why."""


def serve(
    operations: Mapping[str, Callable[..., Any]], errors: tuple[type[Exception], ...] = (MachineError, OSError)
) -> None:
    """Answer each line of standard input, `[operation, arguments]`, with a line of `[trouble, value]`."""
    for line in sys.stdin:
        operation, arguments = json.loads(line)
        try:
            reply = [None, operations[operation](**arguments)]
        except errors as error:
            reply = [last_line(str(error)) or type(error).__name__, None]
        print(f"\n{REPLY}{json.dumps(reply)}", flush=True)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()


def binary_interface() -> str:
    """Compiled libraries can be copied between machines on which this is equal."""
    return f"{sysconfig.get_config_var('SOABI')}-{platform.machine()}"


def find_installed(digest: str) -> str | None:
    """A Python that has exactly this bagflow."""
    if _has(sys.executable, digest):
        return sys.executable
    python = _installation(digest) / "bin" / "python"
    return str(python) if python.exists() else None


def install(digest: str, package: str, requirements: Sequence[str], libraries: str | None = None) -> str:
    """Make a virtual environment, and return its Python. pip fetches the requirements unless `libraries` has them."""
    home = _installation(digest)
    home.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Renamed into place when it is whole, since hosts that share a home directory install at the same time.
    with tempfile.TemporaryDirectory(dir=home.parent, prefix=".draft-") as scratch:
        draft = Path(scratch, "environment")
        python = str(draft / "bin" / "python")
        _run(sys.executable, "-m", "venv", "--without-pip", str(draft))
        packages = Path(_run(python, "-c", "import sysconfig; print(sysconfig.get_path('platlib'))"))
        if libraries is None:
            _fetch(python, requirements)
        for archive in filter(None, (libraries, package)):
            zipfile.ZipFile(io.BytesIO(base64.b64decode(archive))).extractall(packages)
        _run(python, "-P", "-c", _REPORT_DIGEST)
        try:
            draft.rename(home)
        except OSError:
            if not home.exists():
                raise
    return str(home / "bin" / "python")


def reachable(python: str, key: str, addresses: Sequence[str], patience_s: float = 0) -> list[str]:
    """Those of the addresses at which an agent with this key answers."""
    answer = _run(python, "-P", "-c", _TRY_ADDRESSES, feed=json.dumps([key, addresses, patience_s]))
    return list(json.loads(answer))


def addresses_of(python: str, listening: str) -> list[str]:
    """Where others may find an agent that listens there."""
    return _run(python, "-P", "-c", _LIST_ADDRESSES, listening).split()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def start_agent(launch: str, python: str, key: str, options: Sequence[str]) -> dict[str, Any]:
    """Returns, once it serves, its process id and where it listens. The key goes through a pipe, never to disk."""
    name = f"{socket.gethostname().partition('.')[0]}-{launch}"
    own = [f"--name={name}", f"--state-dir={directory_of(launch) / 'state'}", "--key-file=/dev/stdin"]
    process = detach(launch, [python, "-P", "-m", "bagflow", "agent", *own, *options], key)
    deadline = time.monotonic() + _START_PATIENCE_S
    while process.poll() is None and time.monotonic() < deadline:
        for line in _log_of(launch).splitlines():
            if line.startswith(_READY):
                return {"pid": process.pid, "listening": line.removeprefix(_READY)}
        time.sleep(_POLL_S)
    raise MachineError(f"the agent did not start: {stop(launch, 0).removeprefix('bagflow: ') or 'it said nothing'}")


def detach(
    launch: str, argv: Sequence[str], feed: str = "", env: Mapping[str, str] | None = None
) -> "subprocess.Popen[bytes]":
    """The process holds a lock for as long as it lives, which tells it from a later one that has its id."""
    directory = directory_of(launch)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (directory / "pid").open("w") as pid_file, (directory / "log").open("w") as log:
        fcntl.flock(pid_file, fcntl.LOCK_EX)
        _note(pid_file, pid=None)
        process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd="/",
            env=env,
            pass_fds=[pid_file.fileno()],
            start_new_session=True,
        )
        _note(pid_file, pid=process.pid)
    assert process.stdin
    with contextlib.suppress(BrokenPipeError), process.stdin:
        process.stdin.write(feed.encode())
    return process


def _note(pid_file: TextIO, pid: int | None) -> None:
    pid_file.seek(0)
    json.dump({"pid": pid, "boot": _boot(), "pids": _pid_namespace(), "host": socket.gethostname()}, pid_file)
    pid_file.truncate()
    pid_file.flush()


def _noted(launch: str) -> dict[str, Any]:
    try:
        return dict(json.loads((directory_of(launch) / "pid").read_text()))
    except (FileNotFoundError, ValueError):
        return {}


def _elsewhere(noted: Mapping[str, Any]) -> MachineError:
    return MachineError(f"it was started on {noted['host']}, which shares this home directory; stop it there")


def is_running(launch: str) -> bool:
    """Raises MachineError for another host's launch: on GPFS and the like, its lock would look free from here."""
    noted = _noted(launch)
    if noted and noted["boot"] != _boot() and noted["host"] != socket.gethostname():
        raise _elsewhere(noted)
    try:
        with (directory_of(launch) / "pid").open() as pid_file:
            fcntl.flock(pid_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def has_ended(launch: str) -> bool:
    """False for another host's launch, of which nothing is certain."""
    try:
        return not is_running(launch)
    except MachineError:
        return False


def outlast(launch: str, heartbeat: bool = False) -> None:
    """Return when a launch that is starting, or has started, has ended."""
    for _ in _polling(_START_PATIENCE_S):
        if (directory_of(launch) / "log").exists():
            break
    while is_running(launch):
        if heartbeat:  # only by writing does sshd find that a connection is dead, and free its forwarded port
            print(flush=True)
        time.sleep(1)


def bags_in(state_dir: str) -> set[str]:
    """The bags of an agent that has ended. A ledger that cannot be read is taken to hold something."""
    if not (ledger := Path(state_dir, "ledger.sqlite")).exists():
        return set()
    try:
        with contextlib.closing(sqlite3.connect(ledger)) as database:
            return {bag for (bag,) in database.execute("SELECT DISTINCT bag FROM entries")}
    except sqlite3.Error:
        return {state_dir}


def salvage(launch: str, held: Sequence[str]) -> str:
    """Set aside an ended agent's state directory if it has a bag that is not `held`. Returns its new path."""
    state_dir = directory_of(launch) / "state"
    if is_running(launch) or bags_in(str(state_dir)).issubset(held):
        return ""
    kept = _xdg("XDG_STATE_HOME", ".local/state") / "kept"
    kept.mkdir(mode=0o700, exist_ok=True)
    return str(state_dir.rename(kept / launch))


def stop(launch: str, patience_s: float, whole_group: bool = False) -> str:
    """End the process and delete its files. Returns the last line of its log."""
    for number, wait_s in ((signal.SIGTERM, patience_s), (signal.SIGKILL, 10)):
        if is_running(launch):
            if (noted := _noted(launch)).get("pid"):
                if noted["boot"] != _boot() or noted.get("pids", _pid_namespace()) != _pid_namespace():
                    raise _elsewhere(noted)
                with contextlib.suppress(ProcessLookupError):
                    (os.killpg if whole_group else os.kill)(noted["pid"], number)
            any(not is_running(launch) for _ in _polling(wait_s))
    if is_running(launch):
        raise MachineError("its process does not end")
    words = last_line(_log_of(launch))
    shutil.rmtree(directory_of(launch), ignore_errors=True)
    return words


def directory_of(launch: str) -> Path:
    return _xdg("XDG_STATE_HOME", ".local/state") / "launches" / launch


def _installation(digest: str) -> Path:
    python = hashlib.sha256(os.fsencode(sys.prefix)).hexdigest()[:8]
    return _xdg("XDG_DATA_HOME", ".local/share") / "installed" / f"{digest}-{binary_interface()}-{python}"


def _xdg(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default).absolute() / "bagflow"


def _boot() -> str:
    """Tells this machine from others. Its name would not do: a laptop's changes with its network."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    return boot_id.read_text() if boot_id.exists() else ""


def _pid_namespace() -> str:
    """A process id means nothing in another container."""
    namespace = Path("/proc/self/ns/pid")
    return os.readlink(namespace) if namespace.exists() else ""


def _log_of(launch: str) -> str:
    try:
        return (directory_of(launch) / "log").read_text(errors="replace")
    except FileNotFoundError:
        return ""


def _polling(patience_s: float) -> Iterator[None]:
    deadline = time.monotonic() + patience_s
    while time.monotonic() < deadline:
        yield
        time.sleep(_POLL_S)


def _has(python: str, digest: str) -> bool:
    try:
        return _run(python, "-P", "-c", _REPORT_DIGEST) == digest
    except MachineError:
        return False


def _fetch(python: str, requirements: Sequence[str]) -> None:
    try:
        _run(python, "-m", "ensurepip")
        pip = [python, "-m", "pip"]
    except MachineError:  # Debian packages ensurepip separately
        pip = [sys.executable, "-m", "pip", "--python", python]
    _run(*pip, "install", "--quiet", "--no-compile", "--disable-pip-version-check", "--retries=1", *requirements)


def _run(*argv: str, feed: str = "") -> str:
    """The last line of its output."""
    done = subprocess.run(argv, input=feed, capture_output=True, text=True, errors="replace", cwd="/")
    if done.returncode:
        raise MachineError(last_line(done.stderr or done.stdout) or f"{argv[0]} ended with status {done.returncode}")
    return last_line(done.stdout)


if __name__ == "__main__":
    _offered: list[Callable[..., Any]] = [binary_interface, find_installed, install, reachable, addresses_of, free_port]
    _offered += [start_agent, is_running, outlast, salvage, stop]
    serve({operation.__name__: operation for operation in _offered})
