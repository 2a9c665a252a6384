"""Needs, priorities and lifetimes, through real agents."""

import contextlib
import copy
import os
import socket

import pytest

import bagflow
from bagflow_agent.execution.allowance import detect_allowance
from support.harness import Mesh, wait_until

WHERE = "echo $BAGFLOW_AGENT # {}"
AT_GATE = "touch started; until [ -e gate ]; do sleep 0.05; done # {}"


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """Only `big`, three hops from the clients, has cores, GPUs and a label.

    Agents advertise a port that refuses connections, so each is linked only to the one that it joins.
    """
    with socket.socket() as deaf, contextlib.closing(Mesh(tmp_path_factory.mktemp("chain"))) as mesh:
        deaf.bind(("127.0.0.1", 0))
        hidden = ["--advertise", f"127.0.0.1:{deaf.getsockname()[1]}"]
        last = False
        for name, slots in (("near", 1), ("relay", 0), ("far", 1)):
            last = mesh.start(*hidden, name=name, slots=slots, join=last, env={"CUDA_VISIBLE_DEVICES": ""})
        gpus = {"CUDA_VISIBLE_DEVICES": "0,1"}
        mesh.start(
            "--no-listen", "--label", "site=x", "--resource", "licence=5", name="big", slots=4, join=last, env=gpus
        )
        links = {(row["a"], row["b"]) for row in mesh.json("overlay")}
        assert links == {("near", "relay"), ("far", "relay"), ("big", "far")}
        yield mesh


@pytest.fixture
def shared(chain, tmp_path):
    view = copy.copy(chain)
    view.cwd = tmp_path
    return view


def lines(mesh, name="log"):
    path = mesh.cwd / name
    return path.read_text().split() if path.exists() else []


def most_at_once(mesh, *options, tasks=6):
    mesh.run("run", *options, "--range", f"1-{tasks}", "echo 1 >> log; sleep 0.3; echo -1 >> log # {}")
    steps = list(map(int, lines(mesh)))
    return max(sum(steps[:end]) for end in range(len(steps)))


@pytest.mark.parametrize("need", [("--cores", 2), ("--gpus", 1), ("--require", "site=x")])
def test_commands_find_the_one_agent_that_fits(shared, need):
    assert shared.run("run", *need, "--range", "1-10", WHERE).stdout.split() == ["big"] * 10


@pytest.mark.parametrize("need", [{"cores": 2}, {"gpus": 1}, {"require": {"site": "x"}}])
def test_calls_find_the_one_agent_that_fits(chain, need):
    with bagflow.Executor(chain.address, key_file=chain.key_file, memory="1M", **need) as pool:
        assert list(pool.map(os.getenv, ["BAGFLOW_AGENT"] * 10)) == ["big"] * 10


@pytest.mark.parametrize("limit", [("--cores", 2), ("--gpus", 0.6), ("--resource", "licence=2"), ("--max-running", 2)])
def test_needs_limit_how_many_run_at_once(shared, limit):
    assert most_at_once(shared, *limit) == 2


def test_ranks_share_a_gpu_and_see_it(shared):
    line = ["--gpus", "0.5", "--resource", "licence=1", "--ranks", 4, "--once", "echo $CUDA_VISIBLE_DEVICES"]
    assert sorted(shared.run("run", *line).stdout.split()) == ["0", "0", "1", "1"]
    big = next(row for row in shared.json("peers") if row["name"] == "big")
    assert (big["gpus"], big["resources"]) == (2, {"licence": 5})


def test_temporary_agents_have_enough_of_any_resource_for_one_task(shared):
    assert most_at_once(shared, "--local", 1, "-j", 4, "--resource", "fpga=3", tasks=3) == 1


def test_memory_is_reserved(shared):
    assert most_at_once(shared, "--require", "site=x", "--memory", detect_allowance().memory_bytes * 2 // 5) == 2


def queued_on_big(mesh):
    return next(row["queued"] for row in mesh.json("peers") if row["name"] == "big")


def behind_a_gate(mesh, *bags, least_queued=1):
    """Queues the bags on `big` while it is full, lets them run, and returns the log that their tasks write.

    The keeper holds a part of a large bag in reserve, so not all of its tasks get there at once.
    """
    gate = mesh.submit("--cores", 4, AT_GATE, ":::", "1")
    wait_until((mesh.cwd / "started").exists)
    ids = []
    for options in bags:
        wanted = queued_on_big(mesh) + least_queued
        ids.append(mesh.submit("--require", "site=x", *options))
        wait_until(lambda wanted=wanted: queued_on_big(mesh) >= wanted)
    (mesh.cwd / "gate").touch()
    for bag in (gate, *ids):
        mesh.run("wait", bag)
    return lines(mesh)


def logging(word, count, *options):
    return [*options, "--range", f"1-{count}", f"echo {word} >> log; sleep 0.1 # {{}}"]


def test_higher_priority_goes_first(shared):
    low, high = logging("low", 4, "--cores", 4), logging("high", 4, "--cores", 4, "--priority", 1)
    log = behind_a_gate(shared, low, high, least_queued=4)
    assert log == ["high"] * 4 + ["low"] * 4


def test_bags_of_equal_priority_share_an_agent(shared):
    log = behind_a_gate(shared, logging("a", 24), logging("b", 24))
    assert 8 <= log[:24].count("b") <= 16


def test_wide_and_narrow_tasks_take_turns(shared):
    log = behind_a_gate(shared, logging("narrow", 60), logging("wide", 30, "--cores", 4))
    assert 2 <= log[:30].count("wide") <= 15


def test_an_agent_takes_only_the_tasks_that_it_will_live_to_finish(mesh):
    mesh.start(slots=0)
    long = mesh.submit("--estimate", "60s", WHERE, ":::", "1", "2")
    short = mesh.submit("--estimate", "5s", WHERE, ":::", "1", "2")
    mortal = mesh.start("--lifetime", "20s", name="mortal")
    mesh.run("wait", short)
    assert "to live, and a task may take 60 s" in mesh.spawn("wait", long).stderr.readline()
    mesh.start(name="lasting")
    mesh.run("wait", long)
    assert mesh.run("output", long).stdout.split() == ["lasting"] * 2
    assert mortal.wait() == 0
    assert mesh.run("output", short).stdout.split() == ["mortal"] * 2
