"""Runs a test in namespaces of its own, with caps on memory and time.

    @isolated(network=True)
    def test_something(tmp_path): ...

The test is run again by a pytest inside, so it and its fixtures see only their own processes and
mounts, and with `network=True` nothing but loopback. Inside it is root, and may mount and make links.
Everything that it started ends with it. Its fixtures are also set up outside, so they should start nothing
until they are asked to.
"""

import functools
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

GIB = 1024**3
_INSIDE = "BAGFLOW_TEST_ISOLATED"


def require(condition, reason):
    """Skip a test whose tool is missing, except in CI, where that is a failure."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def isolated_command(argv, *, network=False, memory_bytes=4 * GIB):
    """`argv`, in new PID and mount namespaces. The cap on memory holds for each process's data."""
    namespaces = ["--pid", "--fork", "--kill-child", "--mount-proc", *(["--net"] if network else [])]
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    # The shell stays as process 1, which reaps orphans and is exempt from signals that the test may send itself.
    script = ("ip link set lo up && " if network else "") + '"$@"; exit $?'
    return ["unshare", *user, *namespaces, "prlimit", f"--data={memory_bytes}", "sh", "-c", script, "sh", *argv]


@functools.cache
def _obstacle(network):
    try:
        trial = subprocess.run(isolated_command(["true"], network=network), capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return trial.returncode and (trial.stderr.strip() or "unshare failed")


def require_namespaces(network=False):
    require(not _obstacle(network), f"cannot make namespaces: {_obstacle(network)}")


def isolated(*, network=False, memory_bytes=4 * GIB, seconds=200):
    """Put it nearest to the function, below any marks. It takes plain, async and parametrized tests."""

    def decorate(test):
        if os.environ.get(_INSIDE):
            return test

        @functools.wraps(test)
        def outside(request, **_):
            require_namespaces(network)
            argv = [sys.executable, "-m", "pytest", "-q", "-x", "-rs", "-p", "no:cacheprovider", request.node.nodeid]
            argv += [f"--basetemp={request.getfixturevalue('tmp_path') / 'in'}", f"--timeout={seconds}"]
            inside = subprocess.run(
                isolated_command(argv, network=network, memory_bytes=memory_bytes),
                cwd=request.config.rootpath,
                env={**os.environ, _INSIDE: "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                timeout=seconds + 20,
            )
            if inside.returncode:
                pytest.fail(inside.stdout, pytrace=False)
            if "1 skipped" in inside.stdout.splitlines()[-1]:
                pytest.skip(inside.stdout)

        names = dict.fromkeys(["request", *inspect.signature(test).parameters])
        outside.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        del outside.__wrapped__  # or an async test's stand-in would be taken for a coroutine
        return outside

    return decorate


def mount_tmpfs(path, size="16m"):
    """A small disk at `path`, which also hides what was there. Only for isolated tests."""
    assert os.environ.get(_INSIDE), "this would change the machine's own mounts"
    Path(path).mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", path], check=True)


def with_hidden(path, argv, size="64m"):
    """`argv`, in a mount namespace where `path` is an empty disk of its own: an agent that shares no directory."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    script = 'mount -t tmpfs -o "size=$1" tmpfs "$2" && shift 2 && cd / && exec "$@"'
    return ["unshare", *user, "--mount", "sh", "-c", script, "sh", size, str(path), *argv]
