"""`--halt`, `--delay` and `--line-buffer` do what they do in GNU parallel."""

import itertools
import shutil
import subprocess

import pytest

import bagflow
from support.harness import PATIENCE_S
from support.isolation import require


@pytest.fixture(scope="module")
def one_slot():
    with bagflow.Client(local=1, slots=1) as client:
        yield client


def gnu(*arguments, **keywords):
    require(shutil.which("parallel"), "GNU parallel is not installed")
    ran = subprocess.run(["parallel", "--will-cite", *arguments], capture_output=True, text=True, **keywords)
    return ran.stdout, ran.returncode


@pytest.mark.parametrize(
    "halt",
    [
        *("0", "1", "2", "-1", "-2", "25%", "now,fail=3", "soon,fail=9", "now,fail=10%", "soon,fail=90%"),
        *("now,success=3", "soon,success=30%", "now,success=9", "now,done=1", "soon,done=4", "now,done=50%"),
    ],
)
def test_output_and_exit_status(one_slot, halt):
    line, codes, printed = "echo {#}; exit {}", list("7050039004"), []
    summary = one_slot.run(line, codes, halt=halt, on_stdout=printed.append)
    assert (b"".join(printed).decode(), summary.halt_status) == gnu("-j1", "--halt", halt, line, ":::", *codes)


@pytest.mark.parametrize("options", [["--halt", "now,fail=1"], ["-k", "--halt", "2"], ["--halt", "now,success=1"]])
def test_now_stops_the_running_tasks(mesh, options):
    arguments = ["-j2", *options, f"echo {{}}; sleep {{}}; exit {0 if 'success' in options[-1] else 3}"]
    ran = mesh.run("run", *arguments, input="1000\n0\n1000\n", status=None)
    assert (ran.stdout, ran.returncode) == gnu(*arguments, input="1000\n0\n1000\n")


def test_a_percentage_waits_for_the_whole_input(one_slot):
    def slowly():
        for code in (1, 1, 0, 0):
            subprocess.run(["sleep", "0.05"])
            yield code

    summary = one_slot.run("exit {}", slowly(), halt="soon,fail=50%")
    assert (summary.status.failed, summary.status.cancelled, summary.halt_status) == (2, 2, 50)


def test_endless_blocks_end_with_a_halt(one_slot):
    summary = one_slot.run("grep -q y", pipe=itertools.repeat(b"y\n" * 1000), block="4k", halt="now,success=2")
    assert (summary.status.succeeded, summary.halt_status) == (2, 0) and summary.status.halted


def test_a_retry_counts_successes_anew(client):
    bag = client.submit("true", range(200), halt="soon,success=5", max_running=1)
    first = bag.wait().succeeded
    bag.retry()
    assert first >= 5 and first + 5 <= bag.wait().succeeded < 200


@pytest.mark.parametrize(
    "options",
    [
        *({"halt": text} for text in ("now", "now,fail=0", "later,fail=1", "soon,fail=101%", "3")),
        {"halt": 1, "max_fails": 2},
        {"delay": "1auto"},
        {"delay": -1},
        {"delay": 1, "ranks": 2},
    ],
)
def test_refusals(options):
    with pytest.raises(bagflow.InputError, match=r"--halt|--delay"):
        bagflow.shell_lines("true", [1], **options)


def test_starts_keep_their_distance_across_a_mesh(client):
    # The first tasks end together, so that several slots become free at once.
    line = "[ {} -lt 4 ] || touch gate; until [ -e gate ]; do sleep 0.02; done; [ {} != 5 ]"
    bag = client.submit(line, range(1, 8), delay=0.2)
    assert bag.wait(PATIENCE_S).succeeded == 6
    starts = sorted(result.started for result in bag.results())
    assert min(later - earlier for earlier, later in itertools.pairwise(starts)) > 0.1


def test_whole_lines_come_while_tasks_run(shared):
    line = "printf 'early {}\\nhalf '; echo note >&2; until [ -e gate ]; do sleep 0.02; done; echo {}"
    run = shared.spawn("run", "--lb", "--tag", line, ":::", "a", "b")
    assert {run.stdout.readline(), run.stdout.readline()} == {"a\tearly a\n", "b\tearly b\n"}
    (shared.cwd / "gate").touch()
    assert sorted(run.stdout) == ["a\thalf a\n", "b\thalf b\n"]
    assert sorted(run.stderr)[:2] == ["a\tnote\n", "b\tnote\n"] and run.wait(PATIENCE_S) == 0


def test_another_attempt_that_prints_something_else_comes_whole(one_slot, tmp_path):
    gate, printed = tmp_path / "gate", []
    line = f"echo try $BAGFLOW_ATTEMPT; until [ -e {gate} ]; do sleep 0.02; done; [ $BAGFLOW_ATTEMPT = 2 ]"
    one_slot.run(line, attempts=2, line_buffer=True, on_stdout=lambda data: (printed.append(data), gate.touch()))
    assert b"".join(printed) == b"try 1\ntry 2\n"
