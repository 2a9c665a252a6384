"""What `--name` reuses, attaches to and refuses."""

import pytest

from support.announcement import after_announcement
from support.harness import wait_until


@pytest.fixture
def named(shared, request):
    """Runs the test's own named bag. Returns its standard error and the lines that its tasks added to `log`."""
    log = shared.cwd / "log"

    def run(*arguments, **keywords):
        earlier = len(log.read_text()) if log.exists() else 0
        ran = shared.run("run", "--name", request.node.name, "--env", f"LOG={log}", *arguments, **keywords)
        return after_announcement(ran.stderr), sorted(log.read_text()[earlier:].split())

    return run


def test_equal_tasks_are_not_merged(named):
    assert named("echo {} >> $LOG", ":::", *"aaa")[1] == ["a"] * 3
    assert named("echo {} >> $LOG", ":::", *"aaaa") == ("bagflow: reused 3 earlier results; 1 to run\n", ["a"])


def test_successes_of_every_earlier_bag_count_and_failures_do_not(named):
    line = "echo {} >> $LOG; [ {} != bad ]"
    named(line, ":::", "a", "bad", status=1)
    named(line, ":::", "b")
    assert named(line, ":::", "b", "bad", "c", "a", status=1)[1] == ["bad", "c"]


def test_position_counts_only_if_the_command_uses_it(named):
    named("echo {#}{} >> $LOG", ":::", *"abc")
    assert named("echo {#}{} >> $LOG", ":::", *"acb")[1] == ["2c", "3b"]


def test_the_environment_counts_but_limits_do_not(named):
    named("--env", "A=1", "--env", "B=2", "echo {} >> $LOG", ":::", "x")
    assert named("--env", "B=2", "--env", "A=1", "--timeout", "1h", "echo {} >> $LOG", ":::", "x")[1] == []
    assert named("--env", "A=2", "--env", "B=2", "echo {} >> $LOG", ":::", "x")[1] == ["x"]


def test_a_changed_file_is_named_and_its_tasks_run_again(named, shared):
    for name in "ab":
        (shared.cwd / f"{name}.txt").write_text(f"{name}\n")
    model = shared.cwd / "model"
    model.write_text('#!/bin/sh\ncat "$1" >> "$LOG"; cp "$1" "$1.out"\n')
    model.chmod(0o755)
    command = ["--input", "{}", "--output", "{}.out", "./model", "{}", ":::", "a.txt", "b.txt"]
    named(*command)

    (shared.cwd / "b.txt").write_text("new\n")
    (shared.cwd / "a.txt.out").unlink()
    stderr, ran = named(*command)
    assert ("run again: b.txt\n" in stderr, ran) == (True, ["new"])
    assert (shared.cwd / "a.txt.out").read_text() == "a\n"

    model.write_text(model.read_text() + "# edited\n")
    stderr, ran = named(*command)
    assert ("run again: model\n" in stderr, ran) == (True, ["a", "new"])


def test_forgetting_a_name_ends_all_reuse(named, shared, request):
    for _ in range(2):
        named("echo {} >> $LOG", ":::", "a")
    assert len(shared.json("forget", request.node.name)) == 2
    assert named("echo {} >> $LOG", ":::", "a") == ("", ["a"])


def test_a_running_name_takes_only_the_identical_submission(shared):
    command = ["--name", "busy", "echo {} >> starts; until [ -e go ]; do sleep 0.05; done; echo {}", ":::", "a"]
    rivals = [shared.spawn("submit", *command, via=agent) for agent in shared.agents]
    (bag,) = {rival.communicate()[0].strip() for rival in rivals}
    assert [rival.returncode for rival in rivals] == [0, 0, 0]
    assert "still running" in shared.run("submit", *command, "b", status=2).stderr

    run = shared.spawn("run", "--tag", *command)
    assert f"attached to bag {bag}" in run.stderr.readline()
    wait_until((shared.cwd / "starts").exists)
    (shared.cwd / "go").touch()
    assert run.communicate()[0] == "a\ta\n"
    assert (shared.cwd / "starts").read_text() == "a\n"


def test_reopening_a_ledger_does_not_move_the_time_of_submission(mesh):
    mesh.run("run", "--name", "old", "true", ":::", 1)
    _, row = mesh.run("results", "--trace", "old").stdout.splitlines()
    assert 0 <= float(row.split(",")[2]) < 100
