"""A line in which a shell has nothing to do runs without one, and nothing else changes."""

import os
import random
import subprocess

import pytest

from bagflow_agent.execution.commands.lines import SHELL_WORDS, plain_arguments


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def bash(line):
    return subprocess.run([b"bash", b"-c", line], capture_output=True, check=True).stdout


def test_every_builtin_and_keyword_is_known():
    assert set(bash(b"compgen -b -k").split()) <= SHELL_WORDS


def test_plain_lines_are_split_as_bash_splits_them():
    choose = random.Random(1)
    pieces = [*(bytes([each]) for each in b"ab=%/-  \t''\"\"\\\\$*~#{},!;\n\xff"), b"''", b"'a b'"]
    lines = [b"x " + b"".join(choose.choices(pieces, k=choose.randrange(8))) for _ in range(5000)]
    plain = {line: words for line in lines if (words := plain_arguments(line))}
    assert len(plain) > 300
    printed = bash(b"x() { printf '%s\\0' x \"$@\" END; }\n" + b"\n".join(plain))
    assert printed.split(b"\0")[:-1] == [word for words in plain.values() for word in (*words, b"END")]


@pytest.mark.parametrize(
    "line",
    [
        "cat < 'a b' > out",
        "cat a\\ b absent >>old 2>&1",
        "cat absent 2>&1 > out",
        "cat absent 2> old",
        "/bin/echo 1> out",
        "/bin/echo 1 > out 2",
        "/bin/echo 12>out",
        "cat < absent > old",
        "cat 'a b' > absent/out",
        "cat 'a b' > /dev/stdout",
        "cat 'a b' >&2",
        "cat 'a b' > ''",
        "cat 'a b' > o*",
        "cat <<< word > out",
        "cat <> old",
    ],
)
async def test_redirections_do_what_they_do_in_bash(rig, tmp_path, line):
    for folder in (rig.here, reference := tmp_path / "reference"):
        folder.mkdir(exist_ok=True)
        (folder / "a b").write_text("text\n")
        (folder / "old").write_text("old\n")
    result = await rig.result(rig.spec(), line)
    expected = subprocess.run(["bash", "-c", line], cwd=reference, capture_output=True)
    assert (result.exit_code, result.stdout.inline) == (expected.returncode, expected.stdout)
    assert bool(result.stderr.inline) == bool(expected.stderr)
    files = [
        {path.name: (path.read_text(), path.stat().st_mode) for path in each.iterdir()}
        for each in (rig.here, reference)
    ]
    assert files[0] == files[1]


async def test_a_line_that_waits_for_a_pipe_can_be_timed_out(rig):
    os.mkfifo(rig.here / "pipe")
    assert "timed out" in (await rig.result(rig.spec(timeout_s=0.2), "cat < pipe")).error


@pytest.mark.parametrize(
    ("words", "value", "printed", "needs_shell"),
    [
        (["/bin/echo"], "a  'b'", "a  'b'", False),
        (['basename -s .txt "{}" '], "d/$a.txt", "$a", False),
        ([], "expr 1 + '2'", "3", False),
        (["expr {} < bare 2> /dev/null"], "x", "x", False),
        (["echo"], "--version", "--version", True),
        (["basename {}"], "x", "function", True),
        (["A=1 printenv"], "A", "1", True),
        (["/bin/echo /de[v]"], "x", "/dev x", True),
        (["./bare"], "x", "bash", True),
    ],
)
async def test_a_shell_starts_only_where_it_has_work(rig, monkeypatch, words, value, printed, needs_shell):
    script(rig.here / "bin" / "bash", '#!/bin/bash\n: > started\nexec /bin/bash "$@"\n')
    script(rig.here / "bare", "[[ $BASH ]] && echo bash\n")
    monkeypatch.setenv("PATH", f"{rig.here}/bin:{os.environ['PATH']}")
    monkeypatch.delenv("BASH_ENV", raising=False)
    env = [b"BASH_FUNC_basename%%=() { echo function; }"] * (printed == "function")
    result = await rig.result(rig.spec(*words, env=env), value)
    assert (result.stdout.inline.decode(), (rig.here / "started").exists()) == (printed + "\n", needs_shell)


async def test_a_line_from_a_value_that_cannot_start_gets_the_shells_message(rig):
    result = await rig.result(rig.spec(), "absent 1")
    assert result.exit_code == 127
    assert result.stderr.inline.endswith(b"absent: command not found\n")


async def test_a_start_up_file_still_counts(rig):
    (rig.here / "rc").write_text("basename() { echo function; }\n")
    assert (await rig.result(rig.spec("basename", env=[b"BASH_ENV=./rc"]))).stdout.inline == b"function\n"


@pytest.mark.parametrize("words", [["basename"], ["basename", "{}"]])
async def test_each_task_finds_its_program_anew(rig, words):
    spec = rig.spec(*words, env=[os.fsencode(f"PATH=near:{rig.here}/far:/usr/bin:/bin")])
    assert (await rig.result(spec)).stdout.inline == b"x\n"
    for folder in ("far", "near"):
        script(rig.here / folder / "basename", f"#!/bin/sh\necho {folder}\n")
        assert (await rig.result(spec)).stdout.inline.decode() == f"{folder}\n"
    (rig.here / "near" / "basename").unlink()
    assert (await rig.result(spec)).stdout.inline == b"far\n"
