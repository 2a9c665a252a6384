"""A mirror outlives its tasks' surprises, and a task does not outlive its mirror."""

import os

import psutil

from support.harness import wait_until
from support.isolation import require_namespaces, with_hidden


def supervisors(mesh):
    children = [child for agent in mesh.agents for child in psutil.Process(agent.pid).children()]
    return [child for child in children if any("mirror.supervisor" in word for word in child.cmdline())]


def test_a_task_whose_supervisor_is_killed_runs_again(far):
    (far.cwd / "data").write_text("whole\n")
    go, started = far.root / "tmpdir" / "go", far.root / "tmpdir" / "started"
    line = 'touch "$TMPDIR/started"; until [ -e "$TMPDIR/go" ]; do sleep 0.05; done; cat d*a | wc -c # {}'
    running = far.spawn("run", line, ":::", "a")
    wait_until(started.exists)
    for supervisor in supervisors(far):
        supervisor.kill()
    go.touch()
    assert (running.communicate()[0], running.returncode) == ("6\n", 0)


def test_a_large_file_that_was_appended_to_is_read_whole(far):
    content = os.urandom(100_000)
    (far.cwd / "log").write_bytes(content)
    far.run("run", "echo {} >> log; cp log copy", ":::", "a")
    assert (far.cwd / "log").read_bytes() == (far.cwd / "copy").read_bytes() == content + b"a\n"


def test_nothing_of_a_mirror_stays_after_its_bag(far):
    (far.cwd / "a").write_text("a")
    far.run("run", "cp a {}", ":::", *"bcd")
    wait_until(lambda: not supervisors(far) and not list(far.root.glob("*.state/work/mirror-*")))


def test_a_task_whose_program_waits_for_the_submitter_can_be_cancelled(mesh):
    require_namespaces()
    mesh.start(slots=0, prefix=with_hidden(mesh.cwd, []))
    (mesh.cwd / ".secret").write_text("#!/bin/sh\n")
    (mesh.cwd / "model").write_text("#!./.secret\n")
    for name in (".secret", "model"):
        (mesh.cwd / name).chmod(0o755)
    bag = mesh.submit("./model", ":::", "a")
    mesh.start(prefix=with_hidden(mesh.cwd, []))
    wait_until(lambda: ".secret" in mesh.run("explain", bag).stdout)
    mesh.run("cancel", bag)
    wait_until(lambda: not supervisors(mesh))
