"""Processes, output and blame, through the command line and real agents."""

import os
import signal

import psutil
import pytest

from support.harness import PATIENCE_S, is_running, wait_until
from support.isolation import isolated, mount_tmpfs

SLEEPER = "sh -c 'echo $$ >> pids; exec sleep 600'"


def lines_of(path, count):
    wait_until(lambda: path.exists() and path.read_text().count("\n") >= count, f"{count} lines in {path.name}")
    return path.read_text().splitlines()


def finish(mesh, *arguments, status=0):
    """Submits a bag and waits for it. Returns its id and its results."""
    bag = mesh.submit(*arguments)
    mesh.run("wait", bag, status=status)
    return bag, mesh.json("results", bag)


@pytest.mark.parametrize(
    ("program", "mode", "advice"), [("job.sh", 0o755, "./job.sh"), ("./job.sh", 0o644, "chmod +x")]
)
def test_a_script_that_cannot_be_started_gets_one_piece_of_advice(standing_mesh, tmp_path, program, mode, advice):
    (tmp_path / "job.sh").write_text("#!/bin/sh\n")
    (tmp_path / "job.sh").chmod(mode)
    done = standing_mesh.run("run", program, "{}", ":::", 1, 2, cwd=tmp_path, status=1)
    # A slow mesh is also seen while its agents are paused, and gets a warning.
    assert sum(line.count(advice) for line in done.stderr.splitlines() if "warning:" not in line) == 1


def test_a_task_that_times_out_keeps_its_output(standing_mesh):
    bag, (row,) = finish(standing_mesh, "--timeout", "1s", "echo started {}; sleep 60", ":::", 1, status=1)
    assert (row["state"], row["error"]) == ("failed", "timed out after 1s")
    assert standing_mesh.run("output", bag).stdout == "started 1\n"


@isolated()
def test_one_task_of_ten_ignores_sigterm(mesh):
    mesh.start(slots=2)
    line = "if [ {} = 1 ]; then trap '' TERM; while :; do sleep 0.1; done; else sleep 0.4; fi"
    _, rows = finish(mesh, "--timeout", "2s", "--range", "1-10", line, status=1)
    assert [row["state"] for row in rows] == ["failed"] + ["succeeded"] * 9
    assert "timed out" in rows[0]["error"]


@isolated()
def test_a_cancelled_tasks_processes_are_gone_before_its_slot_is_reused(mesh):
    mesh.start(slots=1)
    bag = mesh.submit(f"trap '' TERM; {SLEEPER} & setsid {SLEEPER}; wait # {{}}", ":::", 1)
    pids = lines_of(mesh.cwd / "pids", 2)
    following = mesh.submit("test", "!", "-e", f"/proc/{pids[0]}", "-a", "!", "-e", "/proc/{}", ":::", pids[1])
    mesh.run("cancel", bag)
    mesh.run("wait", following)


@isolated()
def test_a_task_dies_with_its_agent_and_is_rerun(mesh):
    mesh.start(slots=0)
    worker = mesh.start(slots=1)
    bag = mesh.submit("echo $$ >> pids; until [ -e go ]; do sleep 0.1; done; echo {} >> mark", ":::", "x")
    (pid,) = lines_of(mesh.cwd / "pids", 1)
    worker.kill()
    wait_until(lambda: not is_running(int(pid)), "the task's death")
    (mesh.cwd / "go").touch()
    mesh.start(slots=1)
    mesh.run("wait", bag)
    assert (mesh.cwd / "mark").read_text() == "x\n"


@isolated()
def test_a_batch_system_that_signals_tasks_and_agent_together_fails_no_task(mesh):
    mesh.start(slots=0)
    worker = mesh.start(slots=2)
    bag = mesh.submit("[ -e go ] || { echo $$ >> pids; exec sleep 600; } # {}", ":::", 1, 2)
    lines_of(mesh.cwd / "pids", 2)
    (mesh.cwd / "go").touch()
    for process in reversed([psutil.Process(worker.pid), *psutil.Process(worker.pid).children(recursive=True)]):
        os.kill(process.pid, signal.SIGTERM)
    assert worker.wait() == 0
    mesh.start(slots=2)
    mesh.run("wait", bag)
    assert [(row["state"], row["attempt"]) for row in mesh.json("results", bag)] == [("succeeded", 1)] * 2


def test_an_agent_that_lacks_the_program_leaves_its_tasks_to_the_others(mesh):
    tools = mesh.root / "tools"
    tools.mkdir()
    (tools / "model").write_text("#!/bin/sh\nsleep 0.05\n")
    (tools / "model").chmod(0o755)
    lacking = mesh.start()
    mesh.start_many(2, env={"PATH": f"{tools}:{os.environ['PATH']}"})
    _, rows = finish(mesh, "--range", "1-20", "model", "{}")
    assert len(rows) == 20
    assert lacking.name not in {row["agent"] for row in rows}
    assert "model: command not found" in lacking.log()


def test_large_output_passes_through_in_flat_memory(mesh):
    size = 400_000_000
    agent = mesh.start()
    run = mesh.spawn("run", "head", "-c", "{}", "/dev/zero", ":::", size, text=False)
    assert len(run.stdout.read(size - 1_000_000)) == size - 1_000_000  # so that the client is still there
    for pid in (agent.pid, run.pid):
        with open(f"/proc/{pid}/status") as status:
            peak_kib = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        assert peak_kib * 1024 < size / 2
    assert (run.stdout.read(), run.wait(PATIENCE_S)) == (bytes(1_000_000), 0)
    mesh.run("forget", mesh.json("status")[0]["bag"])


@isolated()
def test_a_full_spool_disk_fails_one_task_and_loses_no_result(mesh):
    mount_tmpfs(mesh.root / "a1.state", "16m")
    agent = mesh.start()
    bag, rows = finish(mesh, "head", "-c", "{}", "/dev/zero", ":::", 3, 50_000_000, 4, status=1)
    assert [row["state"] for row in rows] == ["succeeded", "failed", "succeeded"]
    assert str(agent.state_dir) in rows[1]["error"]
    assert mesh.run("output", bag, 1).stdout == "\0" * 3
