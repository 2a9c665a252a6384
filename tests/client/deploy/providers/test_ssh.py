"""`up ssh` against a real sshd, in a network of its own."""

import contextlib
import os
import select
import signal
import subprocess
import threading

import psutil

from support.deploy_commands import agents, processes, up, wait_for_slots
from support.deploy_servers import FAR, NEAR, SYSTEM_PYTHON, shell, start_sshd
from support.harness import PATIENCE_S, wait_until
from support.isolation import isolated

NO_AGENT_PORTS = "ipproto tcp dport 7420-7451 prohibit"
CALL = "import bagflow, os\nwith bagflow.Executor() as pool: print(pool.submit(lambda: os.getuid()).result())"


def by_host(done):
    return dict(line.removeprefix("bagflow: ").split(": ", 1) for line in done.stderr.splitlines())


@contextlib.contextmanager
def watching_processes():
    """Yields a set that gathers the arguments and variables of every process."""
    seen, done = set(), threading.Event()

    def watch():
        while not done.wait(0.2):
            for process in psutil.process_iter(["cmdline", "environ"]):
                seen.update(process.info["cmdline"] or (), (process.info["environ"] or {}).values())

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield seen
    finally:
        done.set()
        watcher.join()


@isolated(network=True)
def test_hosts_are_installed_reported_one_by_one_and_tunnelled(mesh):
    home = start_sshd(mesh)
    (mesh.cwd / "hosts").write_text("inner\nbroken  # refuses\nstranger@lab1\n")
    (home / "python").symlink_to(SYSTEM_PYTHON)
    options = ["--python", "~/python", "--slots", 1]

    with watching_processes() as seen:
        told = by_host(up(mesh, "ssh", "--hosts", "hosts", *options, status=1))
    assert told["inner"].startswith("installed bagflow") and "tunnel" not in told["inner"]
    assert "Connection refused" in told["broken"]
    assert "Permission denied" in told["stranger@lab1"]
    assert "--key-file=/dev/stdin" in seen and not any(mesh.key.hex() in text for text in seen)
    assert subprocess.run(["grep", "-rqF", mesh.key.hex(), home / ".local/state"]).returncode == 1
    # The host's own small environment submits the call, since that of the tests would have to be replicated.
    (python,) = home.glob(".local/share/bagflow/installed/*/bin/python")
    assert subprocess.check_output([python, "-P", "-c", CALL], env=mesh.env, text=True) == "54321\n"
    told = by_host(mesh.run("up", "ssh", "inner", "lab1", "--python", "/none", status=1))
    assert "already has an agent" in told["inner"] and "no Python 3.11" in told["lab1"]
    told = by_host(mesh.run("up", "ssh", "guest@[::1]:2222", "[::1]", "[::1]:2223", "--python", "/none", status=1))
    assert ["no Python 3.11" in told[host] for host in sorted(told)] == [True, False, True], told
    mesh.run("down")
    del mesh.env["BAGFLOW_CONNECT"]

    # Neither side can now dial the other's agents. Nothing needs installing, and one tunnel serves both hosts.
    shell(mesh, f"ip -n far rule add to {NEAR} {NO_AGENT_PORTS}; ip rule add to {FAR} {NO_AGENT_PORTS}")
    assert list(by_host(up(mesh, "ssh", "lab1", "lab2", *options)).values()) == ["joins through an SSH tunnel"]
    (tunnel,) = [process for process in processes("-oExitOnForwardFailure=yes") if process.name() == "ssh"]
    tunnel.kill()
    wait_for_slots(mesh, 0)
    wait_for_slots(mesh, 0, 1, 1)
    assert mesh.run("run", "id -un; : {}", ":::", 1).stdout == "guest\n"
    mesh.run("down")
    assert not agents()
    assert not processes("-oExitOnForwardFailure=yes")
    assert not list(home.glob(".local/state/bagflow/launches/*"))


@isolated(network=True)
def test_a_jump_host_never_prompts(mesh):
    start_sshd(mesh)
    screen, terminal = os.openpty()
    on_terminal = {"prefix": ["setsid", "--ctty", "--wait"], "stdin": terminal}
    told = by_host(mesh.run("up", "ssh", "past-stranger", "past-keyless", status=1, **on_terminal))
    assert "The authenticity of host" in told["past-stranger"] and "verification failed" in told["past-stranger"]
    assert "a jump host asks" in told["past-keyless"] and "password" in told["past-keyless"]
    assert not select.select([screen], [], [], 0)[0]
    assert "Failed" not in (mesh.root / "ip.log").read_text()  # no password was tried


@isolated(network=True)
def test_an_interrupt_ends_the_logins(mesh):
    (ssh := mesh.cwd / "ssh").write_text("#!/bin/sh\nexec sleep 301")
    ssh.chmod(0o755)
    command = mesh.spawn("up", "ssh", "a", env={"PATH": f"{mesh.cwd}:{mesh.env['PATH']}"})
    wait_until(lambda: processes("301"), "ssh to start")
    command.send_signal(signal.SIGINT)
    assert "Traceback" not in command.communicate(timeout=PATIENCE_S)[1]
    assert not processes("301")


@isolated(network=True)
def test_hosts_start_in_parallel(mesh):
    # This `ssh` answers only once three of its kind run.
    (ssh := mesh.cwd / "ssh").write_text(
        "#!/bin/sh\ntouch here.$$; until [ $(ls here.* | wc -l) = 3 ]; do sleep 0.1; done; echo met >&2; exit 255"
    )
    ssh.chmod(0o755)
    done = mesh.run("up", "ssh", "a", "b", "c", env={"PATH": f"{mesh.cwd}:{mesh.env['PATH']}"}, status=1)
    assert by_host(done) == {"a": "met", "b": "met", "c": "met"}
    assert not done.stdout and not agents()
