"""Options that shape a bag's values and its spec."""

import os
import pty

import pytest
from click.testing import CliRunner

from bagflow.cli.group import bagflow
from bagflow.errors import InputError
from bagflow.planning.options import new_spec
from bagflow.planning.plan import plan_bag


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
    assert plan_bag("a | b {}", ["x"], {"strict": True}).spec.command.strict
    assert not plan_bag("a | b {}", ["x"], {}).spec.command.strict


@pytest.mark.parametrize("line", ["bwa index ref.fa", "find . -exec rm {} +", "grep -E '[0-9]{3}' a; b {.} &"])
def test_once_runs_the_command_as_it_stands(dry_run, line):
    assert dry_run("--once", line).stdout == line + "\n"


@pytest.mark.parametrize("arguments", ["echo ::: a", "--range 1-2 echo", "--csv s.csv echo", ""])
def test_once_takes_a_command_and_no_values(dry_run, arguments):
    result = dry_run("--once", *arguments.split())
    assert (result.exit_code, "--once" in result.stderr) == (2, True)


def test_once_as_a_keyword():
    assert [list(task.values) for task, _ in plan_bag("true", None, {"once": True}).tasks()] == [[]]
    with pytest.raises(InputError, match="once=True"):
        plan_bag("true", ["a"], {"once": True})


@pytest.mark.parametrize("kind", ["null", "terminal", "closed"])
def test_a_command_with_no_values_points_to_once(mesh, kind):
    ours, theirs = pty.openpty()
    keywords = {"terminal": {"stdin": theirs}, "closed": {"prefix": ["sh", "-c", '"$@" <&-', "sh"]}}.get(kind, {})
    assert "--once" in mesh.run("run", "touch", "ran", status=2, **keywords).stderr
    assert not list(mesh.cwd.iterdir())
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    "foreign", ["{..}", "{/...}", "{1+/}", "{+.}", "{##}", "{= s/a/b/ =}", "{2=$_++=}", "{%.fq.gz}", "{/_R1/_R2}"]
)
def test_a_placeholder_that_only_gnu_parallel_has_is_refused(dry_run, foreign):
    for arguments in ([f"echo {{}} > {foreign}.res"], ["echo", *foreign.split()], ["--output", foreign, "true"]):
        result = dry_run(*arguments, ":::", "a")
        assert (result.exit_code, f"{foreign} is a placeholder of GNU parallel" in result.stderr) == (2, True)
    with pytest.raises(InputError, match="GNU parallel"):
        plan_bag(["echo", foreign], ["a"], {})
    assert dry_run(f"echo {{{foreign}}} {{}}", ":::", "a").stdout == f"echo {foreign} a\n"


@pytest.mark.parametrize(
    "text",
    ["${##}", "${f%.gz}", "${1:-a}", "{1..3}", "{a..z}", "{/a/b,/c/d}", "{,.bak}", "{%s}", "{%.2f}", "{:3}", "{x=}"],
)
def test_the_braces_of_other_languages_are_not_refused(dry_run, text):
    assert dry_run(f"echo {text} {{}}", ":::", "a").stdout == f"echo {text} a\n"


@pytest.mark.parametrize(
    ("value", "is_stray"), [("--dry-run", True), ("--name=x", True), ("-j4", True), ("-O2", False)]
)
def test_an_option_among_the_values_gets_a_warning(dry_run, value, is_stray):
    result = dry_run("echo", "--tag", ":::", "a", value)
    assert result.stdout == f"echo --tag a\necho --tag {value}\n"
    assert ("options come before the command" in result.stderr) == is_stray
