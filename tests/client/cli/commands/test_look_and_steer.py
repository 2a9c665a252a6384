"""The commands that look at a bag or steer it, through agents other than the one that took it."""

import csv
import io
import json
import signal
import subprocess
import time

import pytest

from support.harness import wait_until

ODD_VALUES = ["=1+1", "-0.5", "@SUM(A1)", "\x1b[2Jwiped\nline", "-2+3", "1e-3"]


@pytest.fixture(scope="module")
def finished(standing_mesh):
    """The id of a bag whose last task failed."""
    line = "printf '%s|' {}; echo warning {#} >&2; [ {#} != 6 ]"
    bag = standing_mesh.submit("--null", "--name", "odd\x1b[31m", line, ":::", *ODD_VALUES)
    stderr = standing_mesh.run("wait", bag, status=1).stderr
    assert "task 6 failed: exit status 1" in stderr
    assert "warning 6" in stderr
    return bag


def test_status(shared, finished):
    (status,) = shared.json("status", "odd\x1b[31m", via=shared.agent("a3"))
    assert {status.pop("keeper"), *status.pop("copies")} == {"a1", "a2", "a3"}
    counts = {"total": 6, "pending": 0, "running": 0, "succeeded": 5, "failed": 1, "cancelled": 0, "lost": 0}
    counts |= {"blocked": 0, "skipped": 0, "after": [], "halted": False}
    assert (
        status.items() >= {"bag": finished, "name": "odd\x1b[31m", "state": "finished", "eta_s": None, **counts}.items()
    )
    row = next(line for line in shared.run("status").stdout.splitlines() if finished in line)
    assert row.split()[:4] == [finished, r"odd\x1b[31m", "finished", "6"]


def test_results_as_json_are_exact(shared, finished):
    rows = shared.json("results", finished, via=shared.agent("a2"))
    assert [(row["task"], row["values"]) for row in rows] == [(n, {"1": v}) for n, v in enumerate(ODD_VALUES, 1)]
    last = rows[-1]
    assert [last[key] for key in ("state", "exit_code", "signal", "error", "attempt")] == ["failed", 1, None, None, 1]
    assert last["agent"] in ("a1", "a2", "a3")
    assert 0 < last["seconds"] < time.time() - last["started"] < 3600
    assert last["max_rss_bytes"] > 0


def test_results_as_a_table_have_no_control_characters(shared, finished):
    lines = shared.run("results", finished).stdout.splitlines()
    assert len(lines) == 7
    assert all(line.isprintable() for line in lines)
    assert r"\x1b[2Jwiped\nline" in lines[4]


def test_results_as_csv_hold_no_formula(shared, finished):
    rows = list(csv.DictReader(io.StringIO(shared.run("results", "--csv", finished).stdout)))
    assert [row["values.1"] for row in rows] == ["'=1+1", "-0.5", "'@SUM(A1)", ODD_VALUES[3], "'-2+3", "1e-3"]
    assert [rows[-1][key] for key in ("task", "state", "exit_code", "signal")] == ["6", "failed", "1", ""]


def test_a_trace_counts_from_the_submission(shared, finished):
    header, *rows = csv.reader(io.StringIO(shared.run("results", "--trace", finished).stdout))
    assert header == ["task", "agent", "started", "finished", "recorded"]
    assert [row[0] for row in rows] == list("123456")
    assert all(0 <= float(row[2]) < float(row[3]) <= float(row[4]) < 100 for row in rows)


def test_output(shared, finished):
    assert shared.run("output", finished, via=shared.agent("a2")).stdout == "|".join(ODD_VALUES) + "|"
    assert shared.run("output", "--stderr", finished, 2).stdout == "warning 2\n"
    assert shared.json("output", finished, 4) == [{"task": 4, "stdout": ODD_VALUES[3] + "|"}]
    assert "no task 7" in shared.run("output", finished, 7, status=2).stderr


def test_a_closed_pipe_ends_results_quietly(shared):
    bag = shared.submit("--cores", 64, "--range", "1-20000", "true")
    shared.run("cancel", bag)
    results = shared.spawn("results", bag)
    assert results.stdout.readline().startswith("TASK")
    results.stdout.close()
    assert results.wait() == 128 + signal.SIGPIPE
    assert results.stderr.read() == ""


def test_a_bag_cancelled_before_it_starts_can_be_looked_at(shared):
    bag = shared.submit("--cores", 64, "echo", ":::", "a", "b")
    assert "has not finished" in shared.run("output", bag, 1, status=2).stderr
    (status,) = shared.json("cancel", bag, via=shared.agent("a2"))
    assert (status["state"], status["cancelled"], status["pending"]) == ("cancelled", 2, 0)
    rows = shared.json("results", bag)
    assert [(row["state"], row["agent"], row["started"]) for row in rows] == [("cancelled", None, None)] * 2
    assert "2 cancelled" in shared.run("wait", bag, status=1).stderr
    for command, lines in {"status": 2, "results": 3, "results --csv": 3, "results --trace": 1, "output": 0}.items():
        assert len(shared.run(*command.split(), bag).stdout.splitlines()) == lines
    assert shared.json("fetch", bag) == []


def test_one_task_is_cancelled_and_ctrl_c_only_detaches_a_wait(shared):
    bag = shared.submit("--require", "site=nowhere", "echo", ":::", "a", "b")
    wait = shared.spawn("wait", bag)
    assert "no agent can run" in wait.stderr.readline()
    wait.send_signal(signal.SIGINT)
    assert wait.wait() == 130
    assert "no task 3" in shared.run("cancel", bag, 3, status=2).stderr
    (status,) = shared.json("cancel", bag, 2)
    assert (status["state"], status["cancelled"], status["pending"]) == ("running", 1, 1)
    shared.run("forget", bag, via=shared.agent("a3"))
    wait_until(lambda: "no bag" in shared.run("status", bag, status=None).stderr)


def test_a_timed_out_task_keeps_its_output_and_is_retried_with_a_new_limit(shared):
    line = "echo started {}; [ -e again ] && sleep 1.2 || sleep 60"
    bag = json.loads(shared.submit("--json", "--timeout", "1s", line, ":::", "1"))["bag"]
    assert "timed out" in shared.run("wait", bag, status=1).stderr
    assert shared.run("output", bag).stdout == "started 1\n"
    (shared.cwd / "again").touch()
    shared.run("retry", "--timeout", "1m", bag, via=shared.agent("a2"))
    assert shared.json("wait", bag)[0]["succeeded"] == 1


def test_a_bag_whose_client_went_in_mid_submission_is_incomplete(shared):
    run = shared.spawn("run", "--name", "cut short", "echo", stdin=subprocess.PIPE)
    print("a", file=run.stdin, flush=True)
    assert run.stdout.readline() == "a\n"
    run.kill()
    assert "bagflow: 1 task succeeded; the bag is incomplete" in shared.run("wait", "cut short", status=1).stderr


def test_peers_and_overlay(shared):
    peers = shared.json("peers", via=shared.agent("a3"))
    assert [(peer["name"], peer["address"], peer["slots"]) for peer in peers] == [
        (agent.name, agent.address, 2) for agent in shared.agents
    ]
    assert {"running", "queued", "speed", "load", "labels", "fetched_bytes"} <= peers[0].keys()
    assert [line.split()[0] for line in shared.run("peers").stdout.splitlines()] == ["NAME", "a1", "a2", "a3"]

    links = wait_until(lambda: len(links := shared.json("overlay")) == 3 and links)
    assert [(link["a"], link["b"]) for link in links] == [("a1", "a2"), ("a1", "a3"), ("a2", "a3")]
    assert all(link["rtt_ms"] > 0 for link in links)
    assert shared.run("overlay").stdout.splitlines()[1].split()[:2] == ["a1", "a2"]
    assert '  "a1" -- "a2" [label="' in shared.run("overlay", "--dot").stdout


def test_json_output_has_a_line_for_each_task_even_if_it_is_silent_or_ends_in_mid_character(shared):
    bag = shared.submit("printf", ":::", r"a\303", "", r"\251b\303")
    shared.run("wait", bag)
    assert [line["stdout"] for line in shared.json("output", bag)] == ["a\udcc3", "", "\udca9b\udcc3"]
