"""A `run` while agents join, die, freeze or turn out to be unable."""

import os
import subprocess

import pytest

from support.announcement import after_announcement, first_message
from support.harness import wait_until


def test_an_agent_that_joins_in_mid_run_gets_work(mesh):
    mesh.start()
    line = "[ $BAGFLOW_AGENT = late ] && touch helped; [ -e helped ] || sleep 0.5; echo {} $BAGFLOW_AGENT"
    run = mesh.spawn("run", "--range", "1-100", line)
    first = run.stdout.readline()
    mesh.start(name="late")
    numbers, agents = zip(*map(str.split, [first, *run.stdout]), strict=True)
    assert run.wait() == 0
    assert sorted(map(int, numbers)) == list(range(1, 101))
    assert "late" in agents


def test_submit_says_when_the_bag_has_no_copy(mesh):
    mesh.start()
    alone = mesh.run("submit", "true", ":::", "1")
    assert "only agent a1 holds this bag" in alone.stderr
    mesh.start()
    wait_until(lambda: mesh.json("status", alone.stdout.strip())[0]["copies"])
    assert mesh.run("submit", "true", ":::", "2").stderr == ""


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_run_moves_to_another_agent_in_mid_submission(mesh, fault):
    gateway = mesh.start(slots=0)
    mesh.start_many(2)
    for name in ("before", "after"):
        (mesh.cwd / name).write_text(name + "\n")
    run = mesh.spawn("run", "--name", "n", "--input", "{}", "cat", via=gateway, stdin=subprocess.PIPE)
    print("before", file=run.stdin, flush=True)
    assert run.stdout.readline() == "before\n"
    wait_until(lambda: len(mesh.json("status", "n")[0]["copies"]) == 2)
    getattr(gateway, fault)()
    stdout, stderr = run.communicate("after\n")
    assert (stdout, after_announcement(stderr)) == ("after\n", "")
    assert run.returncode == 0


def test_an_agent_that_is_paused_is_named(mesh):
    (mesh.root / "bin").mkdir()
    (mesh.root / "bin/rare").write_text("#!/bin/sh\nuntil [ -e go ]; do sleep 0.05; done\n")
    (mesh.root / "bin/rare").chmod(0o755)
    mesh.start(name="lacking")
    mesh.start(env={"PATH": f"{mesh.root}/bin:{os.environ['PATH']}"})
    run = mesh.spawn("run", "--range", "1-4", "rare", "{}")
    assert "paused for this bag: lacking (" in first_message(run)
    (mesh.cwd / "go").touch()
    assert run.wait() == 0


def test_a_bag_that_waits_for_its_grantor_says_so(mesh):
    grantor = mesh.start(name="grantor", slots=0)
    mesh.start_many(2, slots=0)
    bag = mesh.submit("--at-most-once", "echo", ":::", "a")
    wait_until(lambda: len(mesh.json("status", bag)[0]["copies"]) == 2)
    grantor.kill()
    assert any("waits for agent grantor" in line for line in mesh.spawn("wait", bag).stderr)
