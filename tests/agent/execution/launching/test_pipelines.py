"""A stage that is killed or missing fails its task, and bash otherwise behaves as it does anywhere."""

import os
import shutil
import subprocess

import pytest

from bagflow_agent.execution import blame
from bagflow_agent.execution.commands.lines import watch_for
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED

KILLED = "sh -c 'echo half; kill -9 $$'"


@pytest.fixture(autouse=True)
def no_hold(monkeypatch):
    monkeypatch.setattr(blame, "HOLD_S", 0)


async def run_line(rig, line, strict=False, **options):
    """The value is the line, so nothing is appended to it."""
    spec = rig.spec(**options)
    spec.command.strict = strict
    return await rig.result(spec, line)


def in_bash(rig, line, **variables):
    variables["_"] = bash = shutil.which("bash")  # as a shell sets it for what it starts
    argv = ["env", "--default-signal", bash, "--norc", "-c", line]  # tasks inherit no ignored signal, even under nohup
    return subprocess.run(argv, cwd=rig.here, env=os.environ | variables, stdin=subprocess.DEVNULL, capture_output=True)


BROKEN = [
    "STAGE | cat",
    "echo | STAGE | cat",
    "STAGE |& cat > f; mv f g",
    "STAGE | cat && echo done",
    "STAGE | cat || echo failed",
    "STAGE | cat; exit 0",
    "STAGE | cat; exec /bin/echo done",
    "STAGE | cat # a comment",
    "STAGE | cat; # it's a comment",
    "STAGE |\ncat\n",
    "STAGE | cat; (echo done)",
    "STAGE | while read line; do echo $line; done",
    "(STAGE) | (cat)",
    "(cd . && STAGE | cat)",
    'echo "lines: $(STAGE | wc -l)"',
    "echo `STAGE | wc -l`",
    "cat <(STAGE | cat)",
    "for i in 1 2; do STAGE | cat; done | cat",
    "if STAGE | cat; then echo yes; fi",
    "f() { STAGE | cat; }; f; echo done",
    "case a in a|b) STAGE | cat;; esac",
    "trap 'echo bye' EXIT; STAGE | cat",
    "STAGE | cat && echo done & wait",
    "set -eux; STAGE 2>&- | cat",
    "cat <<END\nit's\nEND\nSTAGE | cat",
    "exec 2>&-; STAGE | cat",
    "IFS=; STAGE | cat",
]


@pytest.mark.parametrize(
    ("stage", "status", "cause"),
    [(KILLED, 137, "killed by SIGKILL"), ("absent", 127, "not found"), ("./f.txt", 126, "not executable")],
    ids=["killed", "absent", "not executable"],
)
async def test_a_broken_stage_fails_the_task(rig, stage, status, cause):
    (rig.here / "f.txt").touch()
    for shape in BROKEN:
        line = shape.replace("STAGE", stage)
        result, plain = await run_line(rig, line), in_bash(rig, line)
        assert (result.state, result.exit_code, plain.returncode) == (TASK_STATE_FAILED, status, 0), line
        assert cause in result.error
        assert result.stdout.inline == plain.stdout


async def test_a_broken_stage_is_seen_in_a_template_and_in_an_exported_function(rig):
    function = os.fsencode(f"BASH_FUNC_work%%=() {{ {KILLED} | cat\n}}")
    for line in (f"{KILLED} {{}} | gzip > out", f"echo {{}} | {KILLED}; echo done", "work"):
        spec = rig.spec(line, env=[function])
        assert (await rig.result(spec)).exit_code == 137
    spec = rig.spec("sh -c {} | cat")
    assert [(await rig.result(spec, value)).exit_code for value in ("ulimit -c 0; kill -SEGV $$", ":")] == [139, 0]


UNCHANGED = [
    "grep x /dev/null | wc -l",
    "yes | head -1",
    "false | false || echo handled $?",
    "if false | true; then echo yes; fi",
    "! true | false; echo $? ${PIPESTATUS[@]}",
    "(exit 3) | (exit 128) | (exit 255) | cat; echo $? ${PIPESTATUS[@]}",
    "true | (exit 3)",
    "yes | head -1; echo $? ${PIPESTATUS[@]} $_",
    "absent | grep x || echo foreseen",
    "if absent | grep -q x; then echo yes; fi",
    "{ absent || true; } | cat",
    "sleep 60 & kill $!; wait $!; echo $? | cat",
    "echo $0 $# $- $LINENO $SHLVL $BASH_SUBSHELL | cat\necho $LINENO",
    'echo "$BASH_EXECUTION_STRING" | cat',
    "env | grep -c -e BASH_ENV -e _bagflow",
    "ls /proc/self/fd | cat",
    "mkdir -p d && echo $_; (: a b; echo $_ | cat); echo $(: c; echo $_ | cat)",
    "echo | cat; (",
    "echo | cat\ncd /absent\n./absent",
    "trap 'echo exit $?' EXIT; trap 'echo err $? $BASH_COMMAND' ERR; yes | false; (false | false); exit 4",
    "trap 'echo debug' DEBUG; echo a | cat",
    "f() { trap 'echo return' RETURN; g; }; g() { echo | cat; }; f",
    "echo a | cat; trap; trap -p EXIT",
    "set -x; yes 2>&- | { read a; } 2>&-; (echo b)",
    "set -eu; yes | head -1; x=$(yes | head -1); echo $x; false; echo no",
    "set -o pipefail; false | cat; echo $?",
    "echo | cat; sh -c 'kill $$'",
    "x=$(echo a | cat)$(echo b | cat); echo $x",
    "cat <<END | cat\nunfinished $(echo a | cat)",
    "echo 'absent | cat; :' > lib; x=$(echo | cat); . ./lib",
]


async def test_all_else_is_as_in_plain_bash(rig):
    for line in UNCHANGED:
        result, plain = await run_line(rig, line), in_bash(rig, line)
        seen = (-result.signal or result.exit_code, result.stdout.inline, result.stderr.inline, result.error)
        assert seen == (plain.returncode, plain.stdout, plain.stderr, ""), line


async def test_kill_still_reaches_the_program_of_a_subshell(rig):
    line = "x=$(echo | cat); mkfifo up; (cd .; sh -c 'echo $$ > up; exec sleep 600') & read pid < up; kill $!; "
    line += "[ $pid = $! ] || kill $pid; echo $((pid == $!))"
    assert (await run_line(rig, line)).stdout.inline == in_bash(rig, line.replace("up", "up2")).stdout


async def test_the_users_start_up_file_is_still_read(rig):
    (rig.here / "it's rc").write_text("greet() { echo hello; }; trap 'echo bye' EXIT\n")
    line = f"greet; printenv BASH_ENV; {KILLED} | cat"
    result = await run_line(rig, line, env=[b"BASH_ENV=$PWD/it's rc"])
    assert (result.exit_code, result.stdout.inline) == (137, b"hello\n$PWD/it's rc\nhalf\nbye\n")
    result = await run_line(rig, "echo a | cat", env=[b"BASH_ENV=/absent"])
    assert (result.state, result.stdout.inline, result.stderr.inline) == (TASK_STATE_SUCCEEDED, b"a\n", b"")


async def test_a_shell_in_posix_mode_is_watched_too(rig):
    line = f"printenv POSIXLY_CORRECT BASH_ENV; [[ -o posix ]] && {KILLED} | cat"
    result = await run_line(rig, line, env=[b"POSIXLY_CORRECT=1"])
    assert (result.exit_code, result.stdout.inline) == (137, b"1\nhalf\n")


@pytest.mark.parametrize("line", ["grep x /dev/null | wc -l", "false; echo on", "echo $unset"])
async def test_strict_makes_ordinary_failures_count(rig, line):
    assert [(await run_line(rig, line, strict)).exit_code > 0 for strict in (False, True)] == [False, True]


def test_a_line_is_watched_no_further_than_it_needs():
    for line in (b"a || b", b"grep 'a|b' \"c|d\" e\\|f >| g # h | i"):
        assert watch_for(line, {}) is None
    assert not watch_for(b"seq $(nproc) | while read n; do echo $n; done", {}).in_subshells
