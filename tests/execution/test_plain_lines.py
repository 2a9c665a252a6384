"""A line in which a shell has nothing to do runs without one, and nothing else changes."""

import os
import random
import subprocess

import pytest

from bagflow_agent.execution.shell.lines import SHELL_WORDS, plain_arguments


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
    ("words", "value", "printed", "needs_shell"),
    [
        (["/bin/echo"], "a  'b'", "a  'b'", False),
        (['basename -s .txt "{}" '], "d/$a.txt", "$a", False),
        ([], "expr 1 + '2'", "3", False),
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
