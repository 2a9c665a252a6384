"""What a task leaves running: work is waited for, and an idle server is ended."""

import asyncio
import gzip
import sys

import psutil
import pytest

from agent.execution.rig import until
from bagflow_agent.execution import blame, launcher
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED

LINGER_S = 0.3
PYTHON = f"{sys.executable} -IS"
ENDED = "processes that it left running were ended"
SERVER = """
import os, select, socket, sys
listener = socket.create_server(("127.0.0.1", 0)) if sys.argv[1] == "tcp" else socket.socket(socket.AF_UNIX)
if sys.argv[1] == "unix":
    listener.bind("socket")
    listener.listen()
with open("pids", "a") as file:
    print(os.getpid(), file=file)
while not select.select([listener], [], [], 0.2)[0]:
    pass
client = listener.accept()[0]
reply = client.recv(100)
open("f", "wb").write(reply)
"""


@pytest.fixture(autouse=True)
def brief(rig, monkeypatch):
    monkeypatch.setattr(launcher, "LINGER_S", LINGER_S)
    monkeypatch.setattr(blame, "HOLD_S", 0)
    (rig.here / "server.py").write_text(SERVER)


@pytest.mark.parametrize(
    "line",
    [
        "seq 4 > >(while read n; do sleep 0.3; echo $n; done > f)",
        "(sleep 1.2; seq 4 > f) &",
        "sleep 1.2 | (cat; seq 4) > f &",
        f"setsid {PYTHON} -c 'import threading; threading.Event().wait(1.2); print(1, 2, 3, 4)' > f &",
        f"{PYTHON} server.py tcp & (sleep 1.2; seq 4 > f) &",
        f"""{PYTHON} -c 'import socket, time; s = socket.create_server(("127.0.0.1", 0)); time.sleep(1.2)
print(1, 2, 3, 4)' > f &""",
    ],
    ids=["substitution", "sleep", "pipeline", "timer", "beside a server", "with a port"],
)
async def test_work_in_the_background_is_waited_for(rig, line):
    result = await rig.result(rig.spec(), line)
    assert (result.state, (rig.here / "f").read_text().split()) == (TASK_STATE_SUCCEEDED, list("1234"))
    assert result.seconds > 1


@pytest.mark.parametrize(
    "line",
    [
        f"{PYTHON} server.py tcp &",
        f"setsid sh -c 'while :; do {PYTHON} server.py unix; done' &",
        f"{PYTHON} server.py tcp 2>&1 | tee log &",
        "sleep 600 & echo $! > pids",
        "tail -f server.py & echo $! > pids",
        "mkfifo pipe; cat pipe & echo $! > pids",
    ],
    ids=["tcp", "restarted", "logged", "sleep", "tail", "fifo"],
)
async def test_what_is_idle_is_ended_and_the_task_succeeds(rig, line):
    result = await rig.result(rig.spec(), line)
    assert (result.state, result.error) == (TASK_STATE_SUCCEEDED, ENDED)
    assert not any(map(psutil.pid_exists, await rig.pids(1)))


async def test_a_compressor_that_a_server_holds_up_finishes_its_file(rig):
    result = await rig.result(rig.spec(), f"exec > >(gzip > f.gz); {PYTHON} server.py tcp & seq 3")
    assert (result.state, result.error) == (TASK_STATE_SUCCEEDED, ENDED)
    assert gzip.decompress((rig.here / "f.gz").read_bytes()) == b"1\n2\n3\n"


async def test_a_server_with_a_client_is_not_idle(rig):
    run = await rig.start(rig.spec(), f"{PYTHON} server.py tcp & until [ -e go ]; do sleep 0.05; done")
    (pid,) = await rig.pids(1)
    _, writer = await asyncio.open_connection(*psutil.Process(pid).net_connections()[0].laddr)
    (rig.here / "go").touch()
    await asyncio.sleep(4 * LINGER_S)
    writer.write(b"answer")
    (result,) = (await rig.ended(run)).results
    writer.close()
    assert (result.state, result.error, (rig.here / "f").read_bytes()) == (TASK_STATE_SUCCEEDED, "", b"answer")


@pytest.mark.parametrize(("timeout_s", "cause"), [(1, "timed out after 1s"), (0, "`wait` for them")])
async def test_work_that_has_to_be_ended_fails_the_task(rig, monkeypatch, timeout_s, cause):
    monkeypatch.setattr(launcher, "PATIENCE_S", 0.5)
    result = await rig.result(rig.spec(timeout_s=timeout_s), "(sleep 600; echo late > f) &")
    assert result.state == TASK_STATE_FAILED
    assert cause in result.error


async def test_busy_work_is_waited_for_however_long_it_takes(rig, monkeypatch):
    monkeypatch.setattr(launcher, "PATIENCE_S", 1)
    result = await rig.result(rig.spec(), "(while ((SECONDS < 3)); do :; done; echo done) &")
    assert (result.state, result.stdout.inline) == (TASK_STATE_SUCCEEDED, b"done\n")


async def test_work_that_something_else_kills_fails_the_task(rig):
    result = await rig.result(rig.spec(), "(sleep 1; kill -9 $BASHPID) &")
    assert (result.state, result.exit_code) == (TASK_STATE_FAILED, 137)
    assert result.error == "a process that it left running was killed by SIGKILL"


async def test_what_the_task_kills_itself_does_not_fail_it(rig):
    slow = "sh -c 'trap \"sleep 0.3; trap - TERM; kill $$\" TERM; echo > up; while :; do sleep 0.1; done' &"
    for line in ("sleep 600 & kill -9 $!", f"mkfifo up; {slow} read < up; kill $!"):
        result = await rig.result(rig.spec(), line)
        assert (result.state, result.error) == (TASK_STATE_SUCCEEDED, "")


async def test_a_failed_task_does_not_wait_for_its_monitor(rig):
    result = await rig.result(rig.spec(), "while sleep 0.1; do date; done > log & exit 3")
    assert (result.exit_code, result.error) == (3, ENDED)


async def test_a_task_that_is_stopped_while_its_leftovers_work_has_no_result(rig):
    run = await rig.start(rig.spec(), "(sleep 600; echo late) & echo $$ > pids")
    (shell,) = await rig.pids(1)
    await until(lambda: not psutil.pid_exists(shell))
    rig.stop(run)
    assert (await rig.ended(run)).results == []
