import csv
import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from bagflow.cli.group import bagflow

FILES = {
    "rtt": ",lab,cloud\nlab,0.5,40\ncloud,40,0.5\n",
    "agents": "name,site,slots,speed\na,lab,2,1\nb,lab,2,0.5\nc,cloud,4,2\n",
    "bag": "task,seconds,size\n" + "".join(f"t{number},0.25,{number}\n" for number in range(40)),
}
AGENT, GRAPH = "name,site,slots,speed", "task,seconds,after,output_bytes\n"
ARGUMENTS = ["sim", "--rtt", "rtt.csv", "--agents", "agents.csv", "--bag", "bag.csv"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / f"{name}.csv").write_text(text)
    return tmp_path


def sim(*more):
    return CliRunner().invoke(bagflow, [*ARGUMENTS, *more], catch_exceptions=False)


def test_one_seed_gives_one_trace_in_any_process(folder):
    for hash_seed in "12":
        command = [sys.executable, "-m", "bagflow", *ARGUMENTS, "--seed", "7", "--trace", f"trace{hash_seed}.csv"]
        subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": hash_seed}, check=True, capture_output=True)
    assert (folder / "trace1.csv").read_bytes() == (folder / "trace2.csv").read_bytes()


@pytest.mark.parametrize("overlay", ["decentralized", "centralized", "random"])
def test_the_summary_agrees_with_the_trace(folder, overlay):
    summary = json.loads(sim("--json", "--trace", "trace.csv", "--overlay", overlay).stdout)
    rows = list(csv.DictReader((folder / "trace.csv").read_text().splitlines()))
    assert [row["task"] for row in rows] == [f"t{number}" for number in range(40)]
    assert list(rows[0]) == ["task", "agent", "started", "finished", "recorded"]
    assert summary["makespan_s"] == max(float(row["recorded"]) for row in rows)
    busy_s = sum(float(row["finished"]) - float(row["started"]) for row in rows)
    assert summary["utilization"] == pytest.approx(busy_s / 8 / summary["makespan_s"], abs=1e-3)
    assert summary["messages"] > 0


def test_a_site_may_be_spelled_in_another_case(folder):
    clean = sim("--json").stdout
    (folder / "agents.csv").write_text(FILES["agents"].replace("b,lab", "b,LAB"))
    assert sim("--json").stdout == clean


def test_an_agents_own_start_of_a_process_overrules_the_option(folder):
    def took_s(*more):
        sim("--trace", "trace.csv", *more)
        rows = csv.DictReader((folder / "trace.csv").read_text().splitlines())
        return {(row["agent"], round(float(row["finished"]) - float(row["started"]), 4)) for row in rows}

    (folder / "agents.csv").write_text(AGENT + ",start_ms\na,lab,2,1,\nb,lab,2,1,20\n")
    assert took_s() == {("a", 0.255), ("b", 0.27)}
    assert took_s("--start-ms", "0") == {("a", 0.25), ("b", 0.27)}


def test_a_task_starts_after_its_parents_wherever_they_are_listed(folder):
    (folder / "bag.csv").write_text(GRAPH + "last,1,left right,\nleft,1,first,10\nright,2,first,1e6\nfirst,1,,\n")
    sim("--trace", "trace.csv")
    rows = {row["task"]: row for row in csv.DictReader((folder / "trace.csv").read_text().splitlines())}
    for child, parent in [("last", "left"), ("last", "right"), ("left", "first"), ("right", "first")]:
        assert float(rows[child]["started"]) >= float(rows[parent]["finished"])


def test_the_children_of_a_failed_task_are_skipped(folder):
    (folder / "agents.csv").write_text(AGENT + ",fails_at\na,lab,1,1,1.5\n")
    (folder / "bag.csv").write_text(GRAPH + "a,1,,\nb,1,a,\nc,1,b,\n")
    assert json.loads(sim("--json").stdout)["unsuccessful"] == 2


def test_large_tasks_take_longer_to_cross_a_slow_link(folder):
    def makespan_s(mbit_s):
        (folder / "agents.csv").write_text(f"{AGENT},mbit_s\na,lab,0,1,{mbit_s}\nb,cloud,1,1,\n")
        return json.loads(sim("--json").stdout)["makespan_s"]

    (folder / "bag.csv").write_text(f"task,seconds,text\n1,1,{'x' * 125_000}\n")
    # The task crosses twice: to the copy of the ledger, and then in a hand-over.
    assert makespan_s(1) - makespan_s(1000) == pytest.approx(2, abs=0.1)


def test_with_no_files_the_example_runs():
    assert "tasks        2,000" in CliRunner().invoke(bagflow, ["sim"]).stdout


def test_files_as_a_spreadsheet_saves_them_give_the_same_result(folder):
    clean = sim("--json").stdout
    for name in ("agents", "bag"):
        header, rest = FILES[name].replace(",", ";").replace(".", ",").split("\n", 1)
        (folder / f"{name}.csv").write_text(f"\ufeffMy plan\n\n{header.title()}\n{rest}\n;;\n", newline="\r\n")
    assert sim("--json").stdout == clean


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("agents", "b,lab", "b,moon", "agents.csv, line 3: rtt.csv has no site 'moon'"),
        ("agents", "b,lab", "a,lab", "line 3: agent 'a' is listed twice"),
        ("agents", "lab,2,1", "lab,2.5,1", "slots must be a whole number"),
        ("agents", "lab,2,1", "lab,2,0", "speed must be from"),
        ("agents", "speed", "pace", "no column is named speed"),
        ("agents", FILES["agents"], "name,site,slots,speed\na,lab,0,1\n", "lists no agent with a slot"),
        ("bag", "t1,0.25", "t1,soon", "bag.csv, line 3: seconds must be a number"),
        ("bag", "t1,0.25", "t1,1e9", "takes at most"),
        ("bag", "t1,", "t0,", "task 't0' is listed twice"),
        ("bag", FILES["bag"], "task,seconds\n", "lists no task"),
        ("agents", FILES["agents"], AGENT + ",hang_at\na,lab,1,1,5\n", "line 1: 'hang_at' looks like hangs_at"),
        ("agents", FILES["agents"], AGENT + ",slows_at\na,lab,1,1,5\n", "line 2: slows_at needs a slowdown"),
        ("agents", FILES["agents"], AGENT + ",slowdown\na,lab,1,1,5\n", "slowdown needs slows_at"),
        ("agents", FILES["agents"], AGENT + ",fails_at,recovers_at\na,lab,1,1,5,4\n", "recovers_at must be later"),
        ("agents", FILES["agents"], AGENT + ",mbit_s\na,lab,1,1,0\n", "mbit_s must be from 0.1 to"),
        ("bag", FILES["bag"], "task,seconds,after,After\n1,1,,\n2,1,1,\n", "two columns are named after"),
        ("agents", FILES["agents"], AGENT + ",start_ms\na,lab,1,1,-1\n", "start_ms must be a number, 0 or more"),
        ("bag", FILES["bag"], GRAPH + "a,1,,\nb,1,a c,\n", "line 3: after names 'c', but no task has that name"),
        ("bag", FILES["bag"], GRAPH + "a,1,a,\n", "line 2: a cycle of tasks could never start: 'a' is after 'a'"),
        ("bag", FILES["bag"], GRAPH + "a,1,b,\nb,1,c,\nc,1,a,\n", "'a' is after 'b' is after 'c' is after 'a'"),
        ("bag", FILES["bag"], GRAPH + "a,1,,1.5\n", "output_bytes must be a whole number"),
        ("rtt", "cloud,40,0.5\n", "", "has a column but no row"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(folder, name, old, new, message):
    (folder / f"{name}.csv").write_text(FILES[name].replace(old, new))
    result = sim()
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sim", "--bag", "bag.csv"], "needs --rtt and --agents too"),
        ([*ARGUMENTS, "--bag", "absent.csv"], "cannot read absent.csv"),
        ([*ARGUMENTS, "--trace", "./bag.csv"], "would overwrite bag.csv"),
        ([*ARGUMENTS, "--trace", "absent/trace.csv"], "cannot write absent/trace.csv"),
        (["sim", "--start-ms", "nan"], "--start-ms must be from 0"),
        (["sim", "--flow", "queue=-1"], "add --policy vector"),
    ],
)
def test_bad_usage_is_refused_and_harms_no_file(folder, arguments, message):
    result = CliRunner().invoke(bagflow, arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert (folder / "bag.csv").read_text() == FILES["bag"]
