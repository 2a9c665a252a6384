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
        (["sim", "--flow", "queue=-1"], "add --policy vector"),
    ],
)
def test_bad_usage_is_refused_and_harms_no_file(folder, arguments, message):
    result = CliRunner().invoke(bagflow, arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert (folder / "bag.csv").read_text() == FILES["bag"]
