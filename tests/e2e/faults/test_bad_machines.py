"""One of three real agents fails every task, or hangs."""

import json
import subprocess
import sys

from support.harness import wait_until

FAILS_ON_A1 = 'echo {} >> runs; [ "$BAGFLOW_AGENT" != a1 ] || { echo no libfoo >&2; exit 3; }; sleep 0.05'
CALLS = """
import os, time, bagflow

def square(number):
    if os.environ["BAGFLOW_AGENT"] == "a2":
        raise OSError("broken")
    time.sleep(0.05)
    return number * number

with bagflow.Executor() as pool:
    assert list(pool.map(square, range(40))) == [number * number for number in range(40)]
"""


def test_a_failing_keeper_is_paused_and_named(standing_mesh, tmp_path):
    mesh = standing_mesh
    bag = mesh.submit("--attempts", 3, "--range", "1-60", FAILS_ON_A1, cwd=tmp_path)
    named = "agent a1 was paused for this bag, as tasks fail there that succeed elsewhere: exit status 3: no libfoo"
    assert named in mesh.run("wait", bag, cwd=tmp_path).stderr
    assert named in mesh.run("explain", bag).stdout
    rows = mesh.json("results", bag)
    assert {(row["state"], row["attempt"]) for row in rows} == {("succeeded", 1)}
    assert 60 < sum(row["starts"] for row in rows) == len((tmp_path / "runs").read_text().split()) <= 75

    # The only task of a later step starts on the keeper.
    step = mesh.submit("--after", bag, "--range", "1-1", FAILS_ON_A1, cwd=tmp_path)
    mesh.run("wait", step, cwd=tmp_path)
    assert [row["attempt"] for row in mesh.json("results", step)] == [1]


def test_a_failing_agent_is_named_early_in_a_long_bag(standing_mesh, tmp_path):
    mesh = standing_mesh
    bag = mesh.submit("--range", "1-20000", FAILS_ON_A1, cwd=tmp_path)
    try:
        wait_until(lambda: "agent a1 was paused" in mesh.run("explain", bag).stdout)
        assert len((tmp_path / "runs").read_text().split()) < 2000
    finally:
        mesh.run("cancel", bag)


def test_a_first_failure_waits_for_the_tasks_that_are_still_to_come(standing_mesh, tmp_path):
    run = standing_mesh.spawn("run", FAILS_ON_A1, "::::", "-", stdin=subprocess.PIPE, cwd=tmp_path)
    print(1, file=run.stdin, flush=True)
    wait_until((tmp_path / "runs").exists)
    told = run.communicate("".join(f"{number}\n" for number in range(2, 31)))[1]
    assert run.returncode == 0, told


def test_an_executor_names_the_failing_agent(standing_mesh, tmp_path):
    env = standing_mesh.env | {"BAGFLOW_CONNECT": standing_mesh.address}
    ended = subprocess.run([sys.executable, "-c", CALLS], env=env, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "agent a2 was paused for these calls" in ended.stderr


def test_tasks_that_all_fail_run_once_and_get_advice_that_fits_or_none(standing_mesh, tmp_path):
    line = "echo {} >> runs; [ {} -le 57 ] && exit 3; echo \"ModuleNotFoundError: No module named 'foo'\" >&2; exit 1"
    told = standing_mesh.run("run", "--range", "1-60", line, cwd=tmp_path, status=1).stderr
    assert sorted(map(int, (tmp_path / "runs").read_text().split())) == list(range(1, 61))
    assert told.count("try: ") == told.count("try: install the module") == 1
    assert "paused" not in told


def test_hung_tasks_are_named_as_overdue(standing_mesh, tmp_path):
    mesh = standing_mesh
    run = mesh.spawn("run", "--range", "1-20", "[ {} -gt 2 ] || sleep 600; sleep 0.1", cwd=tmp_path)
    first_line = run.stderr.readline()
    try:
        assert any("warning: overdue: task" in line for line in run.stderr)

        def overdue():
            rows = mesh.json("results", "--running", "last")
            return [row["overdue"] for row in rows] == [True, True] and rows

        rows = wait_until(overdue)
        assert [(row["task"], row["values"]) for row in rows] == [(1, {"1": "1"}), (2, {"1": "2"})]
        explanation = json.loads(mesh.run("explain", "--json", "last").stdout)
        (message,) = [it["message"] for it in explanation["obstacles"] if it["kind"] == "overdue"]
        assert all(f" on {row['agent']} " in message for row in rows)
        assert explanation["status"]["eta_s"] > 3
        assert "overdue: task" in mesh.run("top").stdout
        mesh.run("run", "--range", "1-6", "true", cwd=tmp_path)  # another bag does not wait behind them
    finally:
        mesh.run("cancel", first_line.split()[-1])
        run.communicate()


def test_tasks_wait_behind_overdue_ones_where_no_other_agent_can_run_them(standing_mesh, tmp_path):
    line = "case {} in 3 | 4) until [ -e go ]; do sleep 0.1; done;; esac; sleep 0.1"
    setup = '[ "$BAGFLOW_AGENT" = a1 ]'
    bag = standing_mesh.submit("--setup", setup, "--range", "1-8", line, cwd=tmp_path)

    def have_long_been_overdue():
        return [row["overdue"] and row["seconds"] > 4 for row in standing_mesh.json("results", "--running", bag)]

    wait_until(lambda: have_long_been_overdue() == [True, True])
    (tmp_path / "go").touch()
    standing_mesh.run("wait", bag, cwd=tmp_path)


def test_one_run_of_a_raced_task_leaves_its_files(standing_mesh, tmp_path):
    mesh, bags = standing_mesh, {}
    line = 'echo "$BAGFLOW_AGENT" > out{}; [ "$BAGFLOW_AGENT" != a1 ] || sleep 600; sleep 0.1'
    for name, options in {"shared": [], "private": ["--output", "out{}"]}.items():
        (tmp_path / name).mkdir()
        bags[name] = mesh.submit("--speculate", *options, "--range", "1-12", line, cwd=tmp_path / name)
        mesh.run("wait", bags[name], cwd=tmp_path / name)
        rows = mesh.json("results", bags[name])
        assert all((tmp_path / name / f"out{row['task']}").read_text().strip() == row["agent"] for row in rows)
        assert max(row["starts"] for row in rows) > 1
        wait_until(lambda: not any(peer["running"] for peer in mesh.json("peers")), "the losers to be stopped")
