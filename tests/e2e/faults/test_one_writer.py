"""Real agents are frozen while their tasks write in a directory that all of them share."""

import subprocess
import sys

import psutil

from support.gates import open_gate, status, written
from support.harness import wait_until

# It fails if it runs twice, and leaves holes in its file if two runs overlap.
ONCE = "mkdir out || exit; echo $$ > pid; { echo begun; until [ -e open ]; do sleep 0.1; done; echo ended; } > result"
# The first start of task 1 stays at the gate. Each start notes whether an earlier one can still write.
AGAIN = (
    "[ {} = 1 ] || exit 0; until [ -e ready ]; do sleep 0.1; done; "
    "if [ -e pid ]; then cut -d' ' -f3 /proc/$(cat pid)/stat > seen; echo second > result; exit; fi; "
    "trap 'rm result' TERM; echo $BAGFLOW_AGENT > agent; echo $$ > pid; "
    "until [ -e open ]; do sleep 0.1; done; echo first > result"
)
CALL = """
import os, pathlib, time, bagflow

def once():
    os.mkdir("out")
    pathlib.Path("pid").write_text(str(os.getpid()))
    while not os.path.exists("open"):
        time.sleep(0.1)

with bagflow.Executor() as pool:
    pool.submit(once).result()
"""


def test_a_task_sits_out_a_freeze_of_its_agent_which_is_also_the_keeper(mesh):
    keeper = mesh.start()
    other, _ = mesh.start_many(2, slots=0)
    bag = mesh.submit("--timeout", "10m", "--range", "1-1", ONCE + " # {}")
    task = psutil.Process(int(written(mesh, "pid")))
    wait_until(lambda: len(status(mesh, bag)["copies"]) == 2, "two copies")
    keeper.freeze()
    mesh.start(join=other)  # it would gladly run the task again
    wait_until(lambda: task.status() == psutil.STATUS_STOPPED, "the task to be paused")
    wait_until(lambda: any("now keeping" in agent.log() for agent in mesh.agents), "a takeover")
    keeper.thaw()
    open_gate(mesh)
    mesh.run("wait", bag, via=other)
    assert (mesh.cwd / "result").read_text() == "begun\nended\n"


def test_a_short_task_is_paused_before_it_starts_again_and_never_goes_on(mesh):
    mesh.start(slots=0)
    mesh.start_many(2)
    client = mesh.spawn("run", "--name", "b", "--range", "1-4", AGAIN)
    wait_until(lambda: any(row["succeeded"] == 3 for row in mesh.json("status")), "the short tasks")
    (mesh.cwd / "ready").touch()
    first = psutil.Process(int(written(mesh, "pid")))
    frozen = mesh.agent(written(mesh, "agent"))
    frozen.freeze()
    assert client.wait() == 0
    assert written(mesh, "seen") == "T"
    open_gate(mesh)
    frozen.thaw()
    wait_until(lambda: not first.is_running(), "the first run to be killed")
    assert (mesh.cwd / "result").read_text() == "second\n"


def test_a_call_is_paused_while_its_agent_is_frozen_and_then_goes_on(mesh):
    agent = mesh.start()
    script = mesh.cwd / "script.py"
    script.write_text(CALL)
    with subprocess.Popen(
        [sys.executable, script], cwd=mesh.cwd, env=mesh.env | {"BAGFLOW_CONNECT": mesh.address}
    ) as client:
        worker = psutil.Process(int(written(mesh, "pid")))
        agent.freeze()
        wait_until(lambda: worker.status() == psutil.STATUS_STOPPED, "the worker to be paused")
        agent.thaw()
        open_gate(mesh)
    assert client.returncode == 0
