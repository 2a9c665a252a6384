"""How `bagflow agent` and temporary agents end."""

import signal
import subprocess
import sys
import time

from bagflow_common.settings import AgentSettings, launch_line
from support.harness import PATIENCE_S, is_running, wait_until

WAIT_AT_GATE = "echo $$ >> started; until [ -e gate ]; do sleep 0.05; done; echo {} $BAGFLOW_AGENT"


def started_task(mesh):
    started = mesh.cwd / "started"
    return int(wait_until(lambda: started.exists() and started.read_text()).split()[0])


def test_sigterm_lets_a_running_task_finish(mesh):
    mesh.start(slots=0)
    worker = mesh.start("--grace", "5m")
    bag = mesh.submit(WAIT_AT_GATE, ":::", "x")
    started_task(mesh)
    worker.process.terminate()
    worker.wait_for_log("leaving: SIGTERM")
    (mesh.cwd / "gate").touch()
    assert worker.wait() == 0
    assert mesh.run("output", bag).stdout == "x a2\n"
    assert "Traceback" not in worker.log()
    assert "did not finish in time" not in worker.log()


def test_a_second_signal_stops_the_task_and_blames_nobody(mesh):
    mesh.start(slots=0)
    worker = mesh.start("--grace", "5m")
    bag = mesh.submit(WAIT_AT_GATE, ":::", "x")
    task = started_task(mesh)
    worker.process.send_signal(signal.SIGINT)
    worker.wait_for_log("leaving: SIGINT")
    worker.process.send_signal(signal.SIGINT)
    assert worker.wait() == 0
    assert "did not finish in time" not in worker.log()
    assert not is_running(task)
    (mesh.cwd / "gate").touch()
    mesh.start()
    mesh.run("wait", bag)
    assert mesh.run("output", bag).stdout == "x a3\n"


def test_the_last_agent_leaves_at_once_and_keeps_its_bags_for_a_restart(mesh):
    agent = mesh.start()
    bag = mesh.submit("echo", ":::", "x")
    mesh.run("wait", bag)
    assert agent.stop() == 0
    assert "did not finish in time" not in agent.log()
    agent.restart()
    assert mesh.run("output", bag).stdout == "x\n"


def test_work_that_it_cannot_run_does_not_keep_an_agent_from_idling(mesh):
    mesh.start()
    mesh.submit("--cores", "64", "true", ":::", "1", "2", "3")
    idler = mesh.start("--idle-exit", "3s")
    assert idler.wait() == 0
    assert "it has been idle for 3 s" in idler.log()


def test_a_running_task_is_not_idleness(mesh):
    mesh.start(slots=0)
    bag = mesh.submit("sleep 6; echo {}", ":::", "x")
    worker = mesh.start("--idle-exit", "4s", "--grace", "0")
    assert worker.wait() == 0
    assert mesh.run("output", bag).stdout == "x\n"


def test_an_agent_ends_with_its_lifetime(mesh):
    started_at = time.monotonic()
    agent = mesh.start("--lifetime", "2s")
    assert agent.wait() == 0
    assert time.monotonic() - started_at > 1.5


def test_a_temporary_agent_ends_with_its_tasks_when_its_pipe_closes(mesh):
    settings = AgentSettings(listen="127.0.0.1:0", state_dir=str(mesh.root / "temporary"), slots=1, alone=True)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-m", "bagflow_agent.daemon"], bufsize=0, env=mesh.env, **pipes) as agent:
        agent.stdin.write(launch_line(settings, mesh.key))
        address = agent.stdout.readline().split()[-1].decode()
        mesh.submit("--connect", address, WAIT_AT_GATE, ":::", "x")
        task = started_task(mesh)
        assert agent.communicate(timeout=PATIENCE_S) == (b"", b"")
    assert agent.returncode == 0
    assert not is_running(task)
