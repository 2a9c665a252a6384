"""Options that shape a bag's values and its spec."""

import os

import pytest
from click.testing import CliRunner

from bagflow.cli.group import bagflow
from bagflow.client import _plan
from bagflow.errors import InputError
from bagflow.options import new_spec


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BAGFLOW_CONNECT", raising=False)
    return lambda *arguments: CliRunner().invoke(bagflow, ["run", "--dry-run", *arguments], catch_exceptions=False)


@pytest.mark.parametrize("mask", [0, 0o002, 0o077])
def test_a_spec_has_the_submitters_umask(mask):
    before = os.umask(mask)
    try:
        spec = new_spec({})
    finally:
        assert os.umask(before) == mask
    assert (spec.HasField("umask"), spec.umask) == (True, mask)


def test_strict_reaches_the_command():
    assert _plan("a | b {}", ["x"], {"strict": True}).spec.command.strict
    assert not _plan("a | b {}", ["x"], {}).spec.command.strict


@pytest.mark.parametrize("line", ["bwa index ref.fa", "find . -exec rm {} +", "grep -E '[0-9]{3}' a; b {.} &"])
def test_once_runs_the_command_as_it_stands(dry_run, line):
    assert dry_run("--once", line).stdout == line + "\n"


@pytest.mark.parametrize("arguments", ["echo ::: a", "--range 1-2 echo", "--csv s.csv echo", ""])
def test_once_takes_a_command_and_no_values(dry_run, arguments):
    result = dry_run("--once", *arguments.split())
    assert (result.exit_code, "--once" in result.stderr) == (2, True)


def test_once_as_a_keyword():
    assert [list(task.values) for task, _ in _plan("true", None, {"once": True}).tasks()] == [[]]
    with pytest.raises(InputError, match="once=True"):
        _plan("true", ["a"], {"once": True})
