"""Agents on awkward networks and hosts."""

import asyncio
import socket

from support.harness import is_running, wait_until
from support.isolation import isolated, mount_tmpfs
from support.machines import attach_machine, ip
from support.wire import Wire


def start_with_defaults(mesh, *options):
    agent = mesh.spawn("agent", *options)
    return agent, agent.stdout.readline()


def test_an_agent_that_only_dials_out_runs_and_cancels_tasks(mesh):
    mesh.start(slots=0)
    mesh.start("--no-listen")
    big = mesh.run("run", "head -c {} /dev/zero", ":::", "1000000")
    assert big.stdout == "\0" * 1_000_000
    bag = mesh.submit("echo $$ > pid; exec sleep {}", ":::", "600")
    pid = int(wait_until(lambda: (mesh.cwd / "pid").exists() and (mesh.cwd / "pid").read_text()))
    mesh.run("cancel", bag)
    wait_until(lambda: not is_running(pid), "the task to die")
    assert [peer["address"] for peer in mesh.json("peers")] == [mesh.address, None]


@isolated(network=True)
def test_a_bag_runs_through_a_login_node_and_outlasts_the_laptop(mesh):
    mount_tmpfs("/run")
    machines = {name: attach_machine(name, f"10.0.{n}") for n, name in enumerate(["laptop", "w1", "w2"])}
    login = mesh.start("--listen", "0.0.0.0:7420", name="login", slots=0)
    for n, (name, prefix) in enumerate(machines.items()):
        options = ["--listen", "0.0.0.0:7420", "--join", f"10.0.{n}.1:7420"]
        mesh.start(*options, name=name, slots=int(name != "laptop"), join=False, prefix=prefix)
    task = "touch $BAGFLOW_AGENT; until [ -e gate ]; do sleep 0.05; done; echo {}"
    bag = mesh.submit("--connect", "127.0.0.1:7420", "--range", "1-20", task, prefix=machines["laptop"])
    wait_until(lambda: (mesh.cwd / "w1").exists() and (mesh.cwd / "w2").exists(), "both workers to start")
    ip("link set laptop down")
    (mesh.cwd / "gate").touch()
    mesh.run("wait", bag, via=login)
    assert mesh.run("output", bag, via=login).stdout.split() == [str(number) for number in range(1, 21)]


@isolated(network=True)
def test_a_host_offers_both_its_interfaces_and_agents_there_start_with_no_options(mesh):
    mount_tmpfs("/run")
    attach_machine("left", "10.1.0")
    right = attach_machine("right", "10.2.0")
    first, line = start_with_defaults(mesh)
    assert line == "listening on 0.0.0.0:7420\n"
    assert any(line.endswith("others can join it at 10.1.0.1:7420, 10.2.0.1:7420\n") for line in first.stderr)
    _, line = start_with_defaults(mesh, "--join", "localhost:7420")
    assert line == "listening on 0.0.0.0:7421\n"
    beyond = {"env": {"BAGFLOW_CONNECT": "10.2.0.1:7421"}, "prefix": right}
    mesh.wait_for_peers(2, **beyond)
    names = {peer["name"] for peer in mesh.json("peers", **beyond)}
    assert len(names) == 2
    agents = mesh.root / "xdg_state_home" / "bagflow" / "agents"
    assert sorted(path.name for path in agents.iterdir()) == [f"{socket.gethostname()}.{n}" for n in (1, 2)]

    first.kill()
    first.wait()
    assert start_with_defaults(mesh)[1] == "listening on 0.0.0.0:7420\n"
    wait_until(lambda: {peer["name"] for peer in mesh.json("peers", "--connect", "10.1.0.1:7420")} == names)


async def test_large_results_cross_a_slow_link_without_breaking_it(mesh):
    keeper = mesh.start(slots=0)
    async with Wire(int(keeper.address.rpartition(":")[2]), bytes_per_s=100_000) as wire:
        task = "echo {} >> starts; head -c {} /dev/urandom"
        sizes = [600_000, *range(60_000, 60_008)]
        bag = await asyncio.to_thread(mesh.submit, task, ":::", *sizes)
        worker = mesh.launch("--no-listen", "--join", wire.address, "--idle-exit", "5s", join=False, slots=2)
        await asyncio.to_thread(mesh.run, "wait", bag)
        assert await asyncio.to_thread(worker.wait) == 0
    assert wire.connections == 2
    assert sorted(map(int, (mesh.cwd / "starts").read_text().split())) == sorted(sizes)
    assert len(mesh.run("output", bag, text=False).stdout) == sum(sizes)


def test_clocks_that_differ_and_step_change_nothing(mesh):
    clock = mesh.root / "clock"
    clock.mkdir()
    (clock / "sitecustomize.py").write_text(
        "import os, time\n"
        "wall, steady = time.time, time.monotonic\n"
        f"time.time = lambda: wall() + (-3600 if os.path.exists({str(mesh.cwd / 'stepped')!r}) else 600)\n"
        "time.monotonic = lambda: steady() + 1e6\n"
    )
    mesh.start(slots=0)
    mesh.start(slots=2, env={"PYTHONPATH": str(clock)})
    bag = mesh.submit("--range", "1-20", "echo {} >> starts; [ {} != 10 ] || touch stepped; sleep 0.1")
    mesh.run("wait", bag)
    assert sorted(map(int, (mesh.cwd / "starts").read_text().split())) == list(range(1, 21))
    assert all(0.1 <= result["seconds"] < 60 for result in mesh.json("results", bag))


@isolated(network=True)
def test_an_unknown_host_and_a_missing_route_are_named(mesh):
    agent = mesh.launch("--join", "lab1.invalid:7420", "--join", "10.9.9.9:7420")
    agent.wait_for_log("cannot reach lab1.invalid:7420, and will keep trying: the host name is not known")
    agent.wait_for_log("cannot reach 10.9.9.9:7420, and will keep trying: there is no route to that host")
