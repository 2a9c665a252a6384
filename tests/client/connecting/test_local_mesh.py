"""`bagflow run` with no mesh: temporary agents, and named bags in the state directory."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from support.harness import is_running, wait_until

WAIT_FOR_GO = "until [ -e go ]; do sleep 0.05; done"


def descendants(process):
    return [child.pid for child in psutil.Process(process.pid).children(recursive=True)]


def leftovers(mesh):
    return list(Path(mesh.env["TMPDIR"]).iterdir())


def read_lines(run, count):
    return [run.stdout.readline().strip() for _ in range(count)]


def test_it_needs_no_set_up_and_leaves_nothing(mesh):
    mesh.key_file.unlink()
    (mesh.cwd / "a.txt").write_text("text")
    ran = mesh.run("run", "gzip", "-k", "{}", ":::", "a.txt")
    assert (ran.stdout, ran.stderr) == ("", "")
    assert {path.name for path in mesh.root.rglob("*") if path.is_file()} == {"a.txt", "a.txt.gz"}
    assert not leftovers(mesh)


def test_it_runs_with_its_standard_streams_closed(mesh):
    mesh.run("run", "echo {} | tee made", ":::", "a", prefix=["sh", "-c", '"$@" <&- >&- 2>&-', "sh"])
    assert (mesh.cwd / "made").read_text() == "a\n"


def test_500_tasks_on_six_agents_run_once_each(mesh):
    line = "echo {} >> numbers; sleep 0.02; echo $BAGFLOW_AGENT"
    ran = mesh.run("run", "--local", 6, "-j", 1, "--range", "1-500", line, env={"BAGFLOW_CONNECT": "127.0.0.1:1"})
    assert sorted(map(int, (mesh.cwd / "numbers").read_text().split())) == list(range(1, 501))
    assert len(set(ran.stdout.split())) == 6


def test_a_closed_pipe_stops_everything(mesh):
    run = mesh.spawn("run", "--range", "1-100000", "echo")
    assert run.stdout.readline().strip().isdigit()
    started = descendants(run)
    run.stdout.close()
    assert run.wait() == 128 + signal.SIGPIPE
    assert run.stderr.read() == ""
    assert not any(map(is_running, started))
    assert not leftovers(mesh)


def test_a_killed_client_leaves_nothing(mesh):
    run = mesh.spawn("run", "--local", 2, "touch started; sleep 60{}", ":::", "0")
    wait_until((mesh.cwd / "started").exists)
    started = descendants(run)
    run.kill()
    wait_until(lambda: not any(map(is_running, started)) and not leftovers(mesh))


@pytest.mark.parametrize("count", [1, 2])
def test_an_agent_that_dies_is_restarted(mesh, count):
    run = mesh.spawn("run", "--local", count, "-j", 1, "-k", f"touch started; {WAIT_FOR_GO}; echo {{}}", ":::", *"abc")
    wait_until((mesh.cwd / "started").exists)

    def agents():
        return [child for child in psutil.Process(run.pid).children() if "bagflow_agent.daemon" in child.cmdline()]

    victim = min(agents(), key=lambda agent: agent.pid)
    victim.kill()
    wait_until(lambda: not victim.is_running() and len(agents()) == count)
    (mesh.cwd / "go").touch()
    assert run.communicate()[0] == "a\nb\nc\n"
    assert run.returncode == 0
    assert not leftovers(mesh)


def test_an_interrupted_named_bag_resumes(mesh):
    command = ["run", "--name", "n", "-j", 10, f"if [ {{}} -gt 6 ]; then {WAIT_FOR_GO}; fi; echo {{}} | tee -a ran"]
    run = mesh.spawn(*command, ":::", *range(1, 11))
    read_lines(run, 6)
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130
    (mesh.cwd / "go").touch()

    again = mesh.run(*command, ":::", *range(11))
    assert sorted(map(int, (mesh.cwd / "ran").read_text().split())) == list(range(11))
    assert "reused 6 earlier results; 5 to run" in again.stderr
    assert mesh.run("output", "n").stdout.split() == [str(number) for number in range(11)]
    old, new = mesh.json("status")
    assert (old["state"], old["succeeded"], new["state"], new["succeeded"]) == ("cancelled", 6, "finished", 11)
    assert len(mesh.json("results", old["bag"])) == 10

    mesh.run("forget", "n")
    assert mesh.json("status") == []
    assert not list(Path(mesh.env["XDG_STATE_HOME"]).rglob("*.sqlite"))


def test_a_named_run_can_be_looked_at_meanwhile_and_after_it_is_killed(mesh):
    line = f"echo {{}} >> starts; [ {{}} = a ] || {WAIT_FOR_GO}; echo {{}}"
    run = mesh.spawn("run", "--name", "n", "-j", 1, line, ":::", *"abc")
    assert read_lines(run, 1) == ["a"]
    (status,) = mesh.json("status")
    assert (status["name"], status["state"], status["succeeded"]) == ("n", "running", 1)
    assert "still running" in mesh.run("run", "--name", "n", "echo", ":::", "other", status=2).stderr
    assert mesh.run("run", "--name", "m", "echo", ":::", "beside").stdout == "beside\n"

    started = descendants(run)
    run.kill()
    wait_until(lambda: not any(map(is_running, started)))
    (mesh.cwd / "go").touch()
    assert [row["state"] for row in mesh.json("results", "n")] == ["succeeded", "cancelled", "cancelled"]
    assert (mesh.cwd / "starts").read_text() == "a\nb\n"

    mesh.run("retry", "n")
    assert mesh.run("output", "n").stdout == "a\nb\nc\n"


def test_an_attached_run_carries_on_when_the_first_is_killed(mesh):
    command = ["run", "--name", "n", "-k", f"[ {{}} = a ] || {WAIT_FOR_GO}; echo {{}}", ":::", *"ab"]
    first = mesh.spawn(*command)
    assert read_lines(first, 1) == ["a"]
    second = mesh.spawn(*command)
    assert "attached" in second.stderr.readline()
    assert read_lines(second, 1) == ["a"]
    os.kill(first.pid, signal.SIGKILL)
    (mesh.cwd / "go").touch()
    assert second.stdout.read() == "b\n"
    assert second.wait() == 0
