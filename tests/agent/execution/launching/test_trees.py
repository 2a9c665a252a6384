"""Ending tasks, with everything that they started."""

import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from agent.execution.rig import until
from bagflow_agent.execution import blame, launcher
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED
from support.harness import is_running
from support.isolation import isolated

SLEEPER = "sh -c 'echo $$ >> pids; exec sleep 600'"
# In the task's group; in a session of its own; and orphaned, with no environment and none of the task's descriptors.
TREE = f"{SLEEPER} & setsid {SLEEPER} & (env -i setsid {SLEEPER} >/dev/null 2>&1 &); echo started {{}}; wait"


async def start_tree(rig, line=TREE, count=3, **options):
    (rig.here / "pids").unlink(missing_ok=True)
    run = await rig.start(rig.spec(line, **options), "1", "2")
    return run, await rig.pids(count)


@isolated()
async def test_stop_ends_the_whole_tree_and_no_other(rig):
    other, other_pids = await start_tree(rig)
    for line in (TREE, f"trap '' TERM; {TREE}"):
        run, pids = await start_tree(rig, line)
        rig.stop(run)
        news = await rig.ended(run)
        assert not any(map(psutil.pid_exists, pids))
        assert (news.results, news.unstarted) == ([], [2])
    assert all(map(is_running, other_pids))
    await rig.close()
    assert not any(map(psutil.pid_exists, other_pids))
    assert not rig.news[other][-1].ended


@isolated()
async def test_a_time_out_sends_term_then_kill_and_keeps_the_output(rig):
    line = f"trap 'echo cleaning up' TERM; {TREE}; while :; do sleep 0.1; done"
    run, pids = await start_tree(rig, line, timeout_s=1.5)
    (result,) = (await rig.ended(run)).results
    assert not any(map(psutil.pid_exists, pids))
    assert (result.state, result.error) == (TASK_STATE_FAILED, "timed out after 1.5s")
    assert result.stdout.inline == b"started 1\ncleaning up\n"
    assert result.seconds >= 1.5


@isolated()
async def test_what_a_task_leaves_running_is_ended_before_its_slot_is_free(rig):
    run, pids = await start_tree(rig, TREE.removesuffix("; wait"), timeout_s=2)
    (result,) = (await rig.ended(run)).results
    assert not any(map(psutil.pid_exists, pids))
    assert (result.state, result.error) == (TASK_STATE_SUCCEEDED, "processes that it left running were ended")


AGENT = """
import asyncio, pathlib, sys
from agent.execution.rig import Rig

async def main():
    rig = Rig(pathlib.Path(sys.argv[1]))
    await rig.run(rig.spec(sys.argv[2]))

asyncio.run(main())
"""


@isolated()
async def test_tasks_die_with_their_agent_even_if_the_launcher_is_killed_too(rig, tmp_path):
    for with_launcher in (False, True):
        (rig.here / "pids").unlink(missing_ok=True)
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        with subprocess.Popen(
            [sys.executable, "-c", AGENT, tmp_path, f"trap '' TERM; {TREE}"], env=environment
        ) as agent:
            pids = await rig.pids(3)
            family = psutil.Process(agent.pid).children(recursive=True)
            if with_launcher:
                psutil.Process(agent.pid).children()[0].kill()
            agent.kill()
        everything = pids + [member.pid for member in family]
        await until(lambda everything=everything: not any(map(is_running, everything)))


@isolated()
async def test_a_task_dies_even_if_agent_launcher_and_shepherd_are_killed_at_once(rig, tmp_path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    line = f"trap '' TERM IO; {SLEEPER} | {SLEEPER} # {{}}"
    with subprocess.Popen([sys.executable, "-c", AGENT, tmp_path, line], env=environment) as agent:
        pids = await rig.pids(2)
        (starter,) = psutil.Process(agent.pid).children()
        keepers = [agent, starter, *starter.children()]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in keepers:
                process.send_signal(number)
    await until(lambda: not any(map(is_running, pids)))


@isolated()
async def test_the_agent_recovers_when_its_helpers_are_killed(rig, monkeypatch):
    monkeypatch.setattr(blame, "HOLD_S", 0.1)

    async def kill_shepherd(run, pids):
        shepherd.kill()
        (result,) = (await rig.ended(run)).results
        assert not any(map(is_running, pids))
        assert (result.state, result.error) == (TASK_STATE_FAILED, "its parent process was killed")

    run, pids = await start_tree(rig)
    (shepherd,) = rig.launcher().children()
    await until(lambda: rig.news[run])
    await kill_shepherd(run, pids)

    run, pids = await start_tree(rig, f"{SLEEPER} & setsid {SLEEPER}; wait # {{}}", count=2)
    first_launcher = rig.launcher()
    (shepherd,) = first_launcher.children()
    first_launcher.kill()
    assert (await rig.result(rig.spec("echo"))).stdout.inline == b"x\n"
    assert rig.launcher() != first_launcher
    assert all(map(is_running, pids))
    await until(lambda: rig.news[run])
    await kill_shepherd(run, pids)


async def test_a_stop_that_comes_first_starts_nothing(rig):
    run = await rig.start(rig.spec("touch"), "a", "b")
    rig.stop(run)
    assert (await rig.ended(run)).unstarted == [1, 2]
    assert list(rig.here.iterdir()) == []
    rig.stop(run)  # too late, and harmless
    assert (await rig.result(rig.spec("true"))).state == TASK_STATE_SUCCEEDED


async def test_the_time_limit_counts_from_each_tasks_own_start(rig):
    spec = rig.spec("sleep", timeout_s=2)
    await rig.result(spec, "0")
    await asyncio.sleep(2)
    assert (await rig.result(spec, "0.1")).state == TASK_STATE_SUCCEEDED


# Killed by the signal; its child killed; and signalled with its parent, after which it exits in its own way.
SIGNALLED = ["kill $$ # {}", "sh -c 'kill $$'; exit $? # {}", "trap 'exit 1' TERM; kill $PPID $$ # {}"]
SIGNALLED += ["sh -c 'kill $$' | cat # {}", "sh -c 'kill $$' | grep {}"]  # and a stage of its pipeline killed


async def test_a_death_by_signal_counts_when_no_shutdown_follows(rig, monkeypatch):
    monkeypatch.setattr(blame, "HOLD_S", 0.1)
    result = await rig.result(rig.spec(SIGNALLED[0]))
    assert (result.state, result.signal) == (TASK_STATE_FAILED, signal.SIGTERM)


@pytest.mark.parametrize("line", SIGNALLED)
@pytest.mark.parametrize("shutdown", ["stop", "leaving", "left before"])
async def test_a_shutdown_is_not_blamed_on_the_task(rig, monkeypatch, line, shutdown):
    monkeypatch.setattr(blame, "HOLD_S", 600)
    run = await rig.start(rig.spec(line))
    if shutdown != "left before":
        await until(lambda: rig.news[run])
    rig.stop(run) if shutdown == "stop" else rig.runner.leaving()
    news = await rig.ended(run)
    assert (news.results, news.unstarted) == ([], [])


async def test_an_ordinary_failure_counts_even_while_leaving(rig):
    await rig.open()
    rig.runner.leaving()
    assert (await rig.result(rig.spec("false"))).exit_code == 1


async def test_idle_shepherds_exit(rig, monkeypatch):
    monkeypatch.setattr(launcher, "IDLE_S", 0.1)
    await asyncio.gather(*[rig.ended(await rig.start(rig.spec("true"))) for _ in range(3)])
    await until(lambda: not rig.launcher().children())
    assert (await rig.result(rig.spec("true"))).state == TASK_STATE_SUCCEEDED


async def test_a_long_lived_child_talks_on_descriptor_3(tmp_path):
    starter = launcher.Launcher(tmp_path)
    child = await starter.spawn([b"/bin/sh", b"-c", b"echo out; echo hello >&3; exit 4"], {}, b"/")
    with child.socket, child.socket.makefile("rb") as stream:
        outcome = await child.ended
        assert (stream.read(), outcome.stdout, outcome.exit_code) == (b"hello\n", b"out\n", 4)
    await starter.close()
