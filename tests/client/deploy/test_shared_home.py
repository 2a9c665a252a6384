"""Two login nodes with one home directory, on a file system whose `flock` binds only the node that took it."""

import os
import subprocess
import threading
import uuid

import pytest

from bagflow_common.files import host_mark
from support.deploy_commands import agents, up
from support.harness import wait_until
from support.isolation import isolated


def other_host(mesh):
    """The keywords with which a command has another host name and boot id, and finds every lock free."""
    shim, boot_id = mesh.root / "flock.so", mesh.root / "boot_id"
    source = "int flock(int file, int operation) { return 0; }"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", shim, "-xc", "-"], input=source, text=True, check=True)
    boot_id.write_text(f"{uuid.uuid4()}\n")
    script = 'hostname login2 && mount --bind "$0" /proc/sys/kernel/random/boot_id && exec "$@"'
    return {"prefix": ["unshare", "--uts", "--mount", "sh", "-c", script, boot_id], "env": {"LD_PRELOAD": str(shim)}}


@isolated(network=True)
def test_down_on_another_host_deletes_nothing(mesh):
    up(mesh, "local", 2)
    mesh.run("run", "--name", "n", "echo", ":::", "kept")
    state = mesh.root / "xdg_state_home" / "bagflow"

    def lasting_files():
        return {*state.rglob("ledger.sqlite"), *state.glob("launches/*.json"), *state.glob("launches/*/pid")}

    before, elsewhere = lasting_files(), other_host(mesh)
    assert len(before) == 6
    assert "stop it there" in mesh.run("down", status=1, **elsewhere).stderr
    mesh.key_file.rename(hidden := mesh.root / "hidden")  # so that the mesh cannot be asked either
    assert "stop it there" in mesh.run("down", status=1, **elsewhere).stderr
    hidden.rename(mesh.key_file)
    assert lasting_files() == before and len(agents()) == 2
    assert mesh.run("output", "n").stdout == "kept\n"
    mesh.run("down")
    assert not agents()


@isolated(network=True)
def test_what_is_in_use_on_one_host_is_refused_on_another(mesh):
    elsewhere = other_host(mesh)
    line = "touch started; until [ -e go ]; do sleep 0.1; done; echo {}"
    named = mesh.spawn("run", "--name", "n", line, ":::", "whole")
    wait_until((mesh.cwd / "started").exists, "the task to start")
    intruders = [mesh.spawn("run", "--name", "n", line, ":::", "whole", **elsewhere)]
    agent = mesh.start()
    intruders.append(mesh.spawn("agent", "--state-dir", agent.state_dir, **elsewhere))
    (mesh.cwd / "pools.toml").write_text('[[pool]]\nprovider = "local"\nlimit = 1')
    assert "watching" in mesh.spawn("burst", "pools.toml").stderr.readline()
    intruders.append(mesh.spawn("burst", "pools.toml", **elsewhere))
    for intruder in intruders:
        assert f" on {os.uname().nodename}" in intruder.communicate()[1] and intruder.returncode == 2
    (mesh.cwd / "go").touch()
    assert named.communicate()[0] == "whole\n"

    # An agent that has left makes room at once.
    assert agent.stop() == 0
    successor = mesh.start("--state-dir", agent.state_dir, **elsewhere)
    assert "checking whether" not in successor.log()


@pytest.fixture
def mark(tmp_path, monkeypatch):
    monkeypatch.setattr(host_mark, "RENEW_EVERY_S", 0.02)
    monkeypatch.setattr(host_mark, "SILENCE_S", 0.3)
    return tmp_path / "holder"


def test_the_mark_of_a_dead_holder_is_taken_over(mark):
    mark.write_text("another boot\nlogin2\n7.1\n")
    assert host_mark.holder_elsewhere(mark) == ""


def test_a_holder_learns_that_it_was_taken_for_dead(mark):
    usurpers, is_told = [], threading.Event()

    def usurp():
        mark.write_text("another boot\nlogin2\n7.1\n")
        return is_told.wait(0.2)

    with host_mark.marking(mark, lambda host: (usurpers.append(host), is_told.set())):
        wait_until(usurp)
    assert usurpers == ["login2"] and "login2" in mark.read_text()
