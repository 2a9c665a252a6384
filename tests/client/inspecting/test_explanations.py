"""What is said of states that are slow or hard to bring about on real agents."""

import pytest

from bagflow.inspecting.failures import Failures, advice_for
from bagflow.inspecting.obstacles import obstacles_of
from bagflow.transport.remote import RemoteBag
from bagflow_agent.core.keeping.tasks.recovery import AGENT_WAS_LOST, KILLED_ITS_AGENTS
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED, BagSpec, Calls, Data, Result, Seal
from bagflow_proto.v1.client_pb2 import BAG_STATE_RUNNING, BagStatus, Peer, Row, Share


def explained(peers, **fields):
    status = BagStatus(**{"bag": "b", "state": BAG_STATE_RUNNING, "keeper": "a", "total": 9, "seal": Seal()} | fields)
    return {obstacle.kind: f"{obstacle.message}; {obstacle.advice}" for obstacle in obstacles_of(status, peers)}


def peer(name, python="cpython-3.11", **fields):
    return Peer(agent=AgentInfo(name=name, slots=1, python=python), **fields)


def test_another_python():
    spec = BagSpec(calls=Calls(python="cpython-3.12"))
    reason = "a (runs cpython-3.11, and the function comes from cpython-3.12); start agents under cpython-3.12"
    assert reason in explained([peer("a")], spec=spec)["unfit"]
    mixed = explained([peer("a"), peer("b", "cpython-3.12")], spec=spec, shares=[Share(agent="b", running=1)])
    assert list(mixed) == ["partly_unfit", "busy"]
    assert f"1 of 2 agents cannot run this bag: {reason}" in mixed["partly_unfit"]


def test_paused_agents():
    shares = [Share(agent=name, unfit="model: command not found", paused=True) for name in "ab"]
    assert "a, b (model: command not found)" in explained([peer("a"), peer("b"), peer("c")], shares=shares)["paused"]
    assert "just now: a, b (model: command not found)" in explained([peer("a"), peer("b")], shares=shares)["unfit"]


def test_trouble_with_keeping_the_bag():
    assert "waits for agent gone" in explained([peer("a")], awaited_grantor="gone")["grantor"]
    assert list(explained([peer("a")], keeper="")) == ["keeper"]
    full = [peer("a", storage_trouble="the disk is full")]
    assert "no results are recorded for now: a (the disk is full)" in explained(full)["storage"]
    assert "no copy" in explained(full, keeper="other")["storage"]


def test_a_thousand_unfit_agents_are_one_line():
    found = explained([peer(f"n{n}") for n in range(1000)], spec=BagSpec(needs={"labels": {"os": "bsd"}}))
    assert "and 995 more (lacks the label os=bsd)" in found["unfit"]


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        (AGENT_WAS_LOST, "bagflow retry"),
        (KILLED_ITS_AGENTS, "--memory"),
        ("killed by signal SIGKILL", "--memory"),
        ("exit status 139", "debugger"),
        ("it did not write its output a.txt", "--output"),
        ("ModuleNotFoundError: No module named 'x'", "install the module"),
    ],
)
def test_advice(cause, words):
    assert words in advice_for(cause)


def test_an_exit_status_gets_advice_only_from_the_last_words():
    assert advice_for("exit status 1", "KeyError: 'not found'") == ""
    assert "install the module" in advice_for("exit status 1", "ModuleNotFoundError: No module named 'foo'")
    assert "library" in advice_for("exit status 127", "./a: error while loading shared libraries: libfoo.so")


async def test_ten_thousand_failures_that_differ_in_particulars_are_one_group():
    def result(n):
        words = "".join(chr(ord("a") + int(digit)) for digit in str(n)).encode()
        return Result(task=n, state=TASK_STATE_FAILED, error=f"KeyError: 'k{n}' in {n}.csv", stderr=Data(inline=words))

    class Recorded(RemoteBag):
        async def row(self, task):
            return Row(result=result(task))

    failures = Failures()
    for n in range(1, 10_002):
        failures.add(result(n))
    failures.add(Result(task=1, state=TASK_STATE_SUCCEEDED))
    (group,), others = await failures.largest_groups(Recorded(None, BagSpec()))
    assert (group.count, group.cause, len(group.examples), others) == (10_000, "KeyError: 'k2' in 2.csv", 1, 0)
