"""Memory on a real agent. Its cgroup is a mock, whose count of kills a task raises before it kills itself."""

import asyncio
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import bagflow
from bagflow_agent.execution.launching.memory import MemoryGauge, peak_of_child
from bagflow_agent.execution.memory_kills import MemoryKills
from bagflow_agent.execution.worker_memory import WorkerMemory
from bagflow_proto.limits import MIB
from bagflow_proto.v1.bag_pb2 import Result
from support.harness import Mesh
from support.isolation import require_namespaces, with_hidden

CGROUP = "/sys/fs/cgroup"
MOCK = f"""mkdir {CGROUP}/memory; echo {256 * MIB} | tee {CGROUP}/memory.max > {CGROUP}/memory/memory.limit_in_bytes
echo oom_kill 0 > {CGROUP}/memory.events; ln {CGROUP}/memory.events {CGROUP}/memory/memory.oom_control; exec "$@" """
COUNT_A_KILL = f"read _ kills < {CGROUP}/memory.events; echo oom_kill $((kills + 1)) > {CGROUP}/memory.events"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    require_namespaces()
    with contextlib.closing(Mesh(tmp_path_factory.mktemp("memory"))) as mesh:
        mesh.start(slots=2, prefix=with_hidden(CGROUP, ["sh", "-c", MOCK, "sh"]))
        yield mesh


def only_result(mesh, line, **options):
    with contextlib.chdir(mesh.cwd), bagflow.Client(mesh.address, key_file=mesh.key_file) as client:
        (bag := client.submit(line, workdir=mesh.cwd, **options)).wait()
        return next(bag.results()), bag.output(1)


@pytest.fixture(autouse=True)
def own_state(small, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", small.env["XDG_STATE_HOME"])


def test_the_kernel_prefers_a_task_to_its_shepherd(small):
    own = int(Path("/proc/self/oom_score_adj").read_text())
    line = f"cat /proc/self/oom_score_adj; until grep -qx -- {own} /proc/$PPID/oom_score_adj; do sleep 0.01; done"
    assert int(only_result(small, line)[1]) == min(1000, max(0, own) + 500)


@pytest.mark.parametrize("victim", ["kill -9 $$", "sh -c 'kill -9 $$' | cat"])
def test_a_task_that_the_kernel_killed_runs_again_without_an_attempt(small, victim, tmp_path):
    result, _ = only_result(small, f"[ -e {tmp_path}/ran ] && exit; : > {tmp_path}/ran; {COUNT_A_KILL}; {victim}")
    assert (result.state, result.attempt, result.starts) == ("succeeded", 1, 2)


def test_one_that_never_fits_fails_with_the_cause(small):
    result, _ = only_result(small, f"{COUNT_A_KILL}; kill -9 $$")
    assert (result.state, result.starts) == ("failed", 2) and "ran out of memory" in result.error


def test_so_does_one_with_ranks(small):
    result, _ = only_result(small, f"[ $BAGFLOW_RANK = 0 ] || {{ {COUNT_A_KILL}; kill -9 $$; }}", ranks=2)
    assert (result.state, result.starts) == ("failed", 3) and "ran out of memory" in result.error


def test_one_that_a_user_killed_does_not_run_again(small):
    result, _ = only_result(small, "kill -9 $$")
    assert (result.state, result.signal, result.starts, result.error) == ("failed", 9, 1, None)


def test_a_call_runs_again_and_large_ones_run_one_at_a_time(small, tmp_path):
    def killed_once():
        if not (tmp_path / "ran").exists():
            (tmp_path / "ran").touch()
            subprocess.run(COUNT_A_KILL, shell=True)
            os.kill(os.getpid(), 9)
        return "again"

    def large(_):
        import time

        began, held = time.time(), b"x" * (130 * MIB)
        time.sleep(0.15)
        del held
        return began, time.time()

    with contextlib.chdir(small.cwd), bagflow.Executor(small.address, key_file=small.key_file) as pool:
        pool.submit(large, 0).result()
        first, second = sorted(pool.map(large, [1, 2]))
        assert pool.submit(killed_once).result() == "again"
    assert first[1] <= second[0]


def test_run_remarks_on_a_large_task_and_later_ones_reserve_what_was_seen(small):
    program = f"import time; held = b'x' * {130 * MIB}; time.sleep(0.1)"
    stderr = small.run("run", "--memory", "20M", "--range", "1-4", sys.executable, "-c", program).stderr
    assert stderr.count("more than --memory 20M") == 1
    with bagflow.Client(small.address, key_file=small.key_file) as client:
        *_, third, fourth = sorted((result.started, result.seconds) for result in client.bag("last").results())
    assert sum(third) <= fourth[0]


def test_a_file_that_a_call_maps_and_closes_is_not_counted(tmp_path, monkeypatch):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(180 * MIB)
    program = f"import os; {MAP}; m.find(b'x'); print(flush=True); input(); m.close(); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}

    async def measure(worker):
        (memory := WorkerMemory(shepherd=0)).begin()
        await asyncio.sleep(0.11)  # timers fire in order, so the first look comes before this ends
        worker.stdin.write(b"\n")
        worker.stdout.readline()
        size_bytes = memory.end()
        worker.stdin.write(b"\n")
        return size_bytes

    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, **pipes) as worker:
        monkeypatch.setattr("bagflow_agent.execution.worker_memory.first_process", lambda _: worker.pid)
        worker.stdout.readline()
        assert asyncio.run(measure(worker)) == 0


def test_a_kill_explains_one_death_after_it(tmp_path):
    (tmp_path / "proc").mkdir()
    (vmstat := tmp_path / "proc/vmstat").write_text("pgfault 7\noom_kill 3\n")
    kills = MemoryKills(tmp_path)
    assert kills.mark([Result(task=1, signal=9)]) == []
    vmstat.write_text("oom_kill 4\n")
    later = Result(task=1, signal=9, started_unix_s=2**40)
    assert kills.mark([later, Result(task=2, signal=15), Result(task=3, signal=9), Result(task=4, signal=9)]) == [3]


MAP = "import mmap; m = mmap.mmap(os.open('big', 0), 0, prot=1)"
GAUGE = """
import os, subprocess, sys
from bagflow_agent.execution.launching.memory import MemoryGauge, peak_of_child, session_members
os.setsid()
task = subprocess.Popen([sys.executable, "-c", sys.argv[1]], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
task.stdout.readline()
gauge = MemoryGauge()
gauge.look(0, lambda: session_members(os.getpid()))
task.stdin.close()
print(gauge.end(peak_of_child(os.wait4(task.pid, 0)[2].ru_maxrss * 1024)) >> 20)
"""


@pytest.mark.parametrize(
    ("program", "held_mib"),
    [
        (f"{MAP}; m.find(b'x', 0, SIZE); done()", 0),
        (f"{MAP}; m.find(b'x', 0, 2 * SIZE); done(); os.read(0, 1); m.find(b'x')", 0),
        ("held = b'x' * SIZE; os.fork() and done()", 60),
        (
            "r, w = os.pipe(); p = os.fork(); held = b'x' * SIZE; (os.read(r, 1), done()) if p else os.write(w, b'.')",
            120,
        ),
    ],
    ids=["a mapped file", "more of it after the look", "shared by a fork", "two processes"],
)
def test_the_gauge_counts_what_processes_hold_together(tmp_path, program, held_mib):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(180 * MIB)
    program = f"import os; SIZE = {60 * MIB}; done = lambda: os.write(1, b'\\n')\n{program}\nos.read(0, 1)"
    seen_mib = int(subprocess.check_output([sys.executable, "-c", GAUGE, program], cwd=tmp_path))
    assert held_mib <= seen_mib < held_mib + 20


def test_the_shepherds_own_peak_is_not_the_tasks():
    assert peak_of_child(25 * MIB) == 0


def test_a_peak_that_was_not_seen_counts_and_brings_the_next_look_forward():
    gauge = MemoryGauge()
    gauge.begin(0)
    usual_s = gauge.look_at
    assert gauge.end(500 * MIB) == 500 * MIB
    gauge.begin(0)
    assert gauge.look_at < usual_s


def test_large_libraries_that_stay_mapped_bring_no_more_looks(monkeypatch):
    monkeypatch.setattr("bagflow_agent.execution.launching.memory._measure", lambda _: (50 * MIB, 400 * MIB))
    gauge = MemoryGauge()
    gauge.begin(0)
    usual_s = gauge.look_at
    gauge.look(usual_s, list)
    assert gauge.end(450 * MIB) == 50 * MIB
    gauge.begin(0)
    assert gauge.look_at == usual_s
