"""Starting commands, and what their results say."""

import os
import signal
import sys
import time

import pytest

from agent.execution.rig import until
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED, Needs


async def test_a_result_says_how_the_task_went(rig):
    before_unix_s = time.time()
    result = await rig.result(rig.spec("pwd; echo {} >&2; sleep 0.1; exit 3"), "a b")
    assert (result.task, result.state, result.exit_code, result.error) == (1, TASK_STATE_FAILED, 3, "")
    assert not result.HasField("signal")
    assert (result.stdout.inline, result.stderr.inline) == (os.fsencode(rig.here) + b"\n", b"a b\n")
    assert result.seconds >= 0.1
    assert before_unix_s <= result.started_unix_s <= time.time() - 0.1
    assert not result.private_directory


async def test_odd_bytes_reach_the_task_unchanged(rig):
    value = b"a b\n\xff'$(touch x)"
    result = await rig.result(rig.spec("printf", "%s", "{}"), value)
    assert (result.state, result.stdout.inline) == (TASK_STATE_SUCCEEDED, value)


async def test_peak_memory_is_the_tasks_own(rig):
    ballast = b"x" * 200_000_000
    spec = rig.spec(sys.executable, "-Sc", "import sys; b'x' * int(sys.argv[1])", "{}")
    assert 100e6 < (await rig.result(spec, "100000000")).max_rss_bytes < len(ballast)
    assert (await rig.result(rig.spec("true"))).max_rss_bytes < 30e6


async def test_a_slow_task_does_not_hold_up_the_rest_of_its_batch(rig):
    spec = rig.spec("echo {}; while [ {} = slow -a ! -e go ]; do sleep 0.01; done")
    run = await rig.start(spec, "slow", "b", "c")
    (early,) = await until(lambda: rig.news[run])
    assert (early.results, early.unstarted, early.ended) == ([], [2, 3], False)
    (rig.here / "go").touch()
    assert [result.stdout.inline for result in (await rig.ended(run)).results] == [b"slow\n"]


@pytest.mark.parametrize("outputs", [[], ["."]], ids=["shared", "private"])
async def test_each_task_of_a_batch_is_either_run_once_or_returned(rig, outputs):
    log = rig.here / "log"
    news = await rig.run(rig.spec(f"echo {{}} | tee -a {log}", outputs=outputs), *map(str, range(1, 501)))
    finished = [result.task for result in news.results]
    assert finished and news.unstarted
    assert finished + news.unstarted == list(range(1, 501))
    assert [int(result.stdout.inline) for result in news.results] == finished
    assert list(map(int, log.read_text().split())) == finished


@pytest.mark.parametrize(
    ("words", "value", "cause"),
    [
        (["echo"], "x" * 200_000, "too long"),
        (["echo", "{}"], "x" * 200_000, "too long"),
        (["echo", "{}"], "a\0b", "NUL"),
        (["echo $(( {} ))"], "a[$(touch x)]", "touch x"),
        (["{}", "a"], "no-such-program", "no-such-program: command not found"),
        (["{}", "a"], "x" * 200_000, "command not found"),
    ],
    ids=["long line", "long argument", "NUL", "arithmetic", "program", "long program"],
)
async def test_a_bad_value_fails_only_its_task(rig, words, value, cause):
    spec = rig.spec(*words)
    result = await rig.result(spec, value)
    assert result.state == TASK_STATE_FAILED
    assert cause in result.error
    assert len(result.error) < 400
    assert (await rig.result(spec, "echo" if words[0] == "{}" else "1")).state == TASK_STATE_SUCCEEDED


@pytest.mark.parametrize("as_line", [False, True], ids=["words", "line"])
@pytest.mark.parametrize(
    ("program", "mode", "advice"),
    [
        ("job.sh", 0o755, "write ./job.sh"),
        ("./job.sh", 0o644, "chmod +x ./job.sh"),
        ("./absent", 0o755, "./absent: no such file"),
        ("absent", 0o755, "absent: command not found"),
    ],
)
async def test_a_program_that_no_task_can_start_makes_the_agent_unfit(rig, as_line, program, mode, advice):
    (rig.here / "job.sh").write_text("#!/bin/sh\n")
    (rig.here / "job.sh").chmod(mode)
    news = await rig.run(rig.spec(*([f"{program} {{}} | sort"] if as_line else [program, "{}"])), "a", "b")
    assert advice in news.unfit
    assert (news.results, news.unstarted, news.may_wait) == ([], [1, 2], False)


@pytest.mark.parametrize(
    ("text", "advice"), [("#!/bin/sh\r\ntrue\r\n", "Windows line endings"), ("#!/no/python\n", "/no/python")]
)
async def test_a_script_with_a_bad_first_line_is_explained(rig, text, advice):
    (rig.here / "job").write_text(text)
    (rig.here / "job").chmod(0o755)
    assert advice in (await rig.run(rig.spec("./job", "{}"))).unfit


async def test_a_script_needs_no_first_line_and_is_found_on_the_bags_path(rig):
    (rig.here / "job").write_text("echo got $1\n")
    (rig.here / "job").chmod(0o755)
    result = await rig.result(rig.spec("job", "{}", env=[b"PATH=" + os.fsencode(rig.here)]))
    assert result.stdout.inline == b"got x\n"


@pytest.mark.parametrize(
    "line",
    [
        "cd /; echo {}",
        "for i in {}; do echo $i; done",
        "f () { echo {}; }; f",
        "f() { echo {}; }; f",
        "A=1 echo {}",
        "absent 2>/dev/null || echo {}",
        "2>/dev/null echo {}",
        "exported {}",
    ],
)
async def test_a_shell_line_may_begin_with_what_is_no_program(rig, line):
    result = await rig.result(rig.spec(line, env=[b"BASH_FUNC_exported%%=() { echo $1; }"]))
    assert (result.stdout.inline, result.stderr.inline) == (b"x\n", b"")


async def test_a_crash_is_reported_with_its_signal(rig):
    result = await rig.result(rig.spec("ulimit -c 0; kill -SEGV $$ # {}"))
    assert (result.state, result.signal, result.HasField("exit_code")) == (TASK_STATE_FAILED, signal.SIGSEGV, False)


async def test_the_environment(rig, monkeypatch):
    monkeypatch.setenv("OF_THE_AGENT", "1")
    monkeypatch.setenv("MKL_NUM_THREADS", "7")
    for name in ("OMP", "OPENBLAS", "NUMBA"):
        monkeypatch.delenv(f"{name}_NUM_THREADS", raising=False)
    spec = rig.spec("env -0 # {}", env=[b"A=b=c", b"NUMBA_NUM_THREADS=5"], needs=Needs(cores=3))
    result = await rig.result(spec, failures=1, gpus=[1])
    assert set(result.stdout.inline.decode().split("\0")) >= {
        *("OF_THE_AGENT=1", "A=b=c", "CUDA_VISIBLE_DEVICES=5"),
        *(f"BAGFLOW_BAG={spec.id}", "BAGFLOW_TASK=1", "BAGFLOW_ATTEMPT=2", "BAGFLOW_AGENT=ada"),
        *("OMP_NUM_THREADS=3", "OPENBLAS_NUM_THREADS=3", "MKL_NUM_THREADS=7", "NUMBA_NUM_THREADS=5"),
    }


async def test_pwd_names_the_tasks_directory(rig):
    result = await rig.result(rig.spec("printenv", "{}"), "PWD")
    assert result.stdout.inline == os.fsencode(rig.here) + b"\n"


async def test_a_task_inherits_no_input_descriptors_or_signal_settings(rig):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as under nohup
    try:
        await rig.open()
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert (await rig.result(rig.spec("cat", "{}"), "-")).stdout.inline == b""
    descriptors = await rig.result(rig.spec("ls", "{}"), "/proc/self/fd")
    assert descriptors.stdout.inline.split() == [b"0", b"1", b"2", b"3"]  # the last is the listing's own
    status = await rig.result(rig.spec("grep", "-E", "^Sig(Ign|Blk)", "{}"), "/proc/self/status")
    ordinary_signals = 2**31 - 1
    assert [int(mask, 16) & ordinary_signals for mask in status.stdout.inline.split()[1::2]] == [0, 0]


async def test_a_shell_line_reads_no_bashrc_under_an_agent_that_ssh_started(rig):
    (rig.here / ".bashrc").write_text("echo welcome\n")
    as_under_ssh = [b"HOME=" + os.fsencode(rig.here), b"SSH_CLIENT=127.0.0.1 50000 22", b"SHLVL=0"]
    assert (await rig.result(rig.spec("echo", env=as_under_ssh))).stdout.inline == b"x\n"


async def test_a_task_has_its_bags_umask_or_else_the_agents(rig):
    os.umask(agents := os.umask(0))
    for number, umask in enumerate([0o077, 0o002, 0, None]):
        await rig.result(rig.spec("touch", "{}", umask=umask), str(number))
        assert (rig.here / str(number)).stat().st_mode & 0o777 == 0o666 & ~(agents if umask is None else umask)
