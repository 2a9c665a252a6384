"""Real agents on two machines, whose network drops packets without telling either end."""

import subprocess

import psutil
import pytest

from support.gates import open_gate, outputs, status, written
from support.harness import wait_until
from support.isolation import isolated, mount_tmpfs
from support.machines import attach_machine

HERE, THERE = "10.0.0.1", "10.0.0.2"
NOBODY = "02:00:00:00:00:01"
# A second run of a task at the same time would leave a second "begun" in its file.
APPENDS = (
    "echo begun >> out{}; echo $$ > $BAGFLOW_AGENT.pid; until [ -e open ]; do sleep 0.1; done; "
    "echo ended >> out{}; echo out{}"
)


def neighbour_table(prefix, *words):
    subprocess.run([*prefix, "ip", "neighbour", *words], check=True)


def markers(mesh):
    return list(mesh.cwd.glob(".bagflow*"))


@pytest.mark.parametrize("is_one_way", [False, True], ids=["partition", "one-way link"])
@isolated(network=True)
def test_one_side_carries_on_and_the_other_waits_until_the_network_heals(mesh, is_one_way):
    mount_tmpfs("/run")
    there = attach_machine("far", "10.0.0")
    near = mesh.start("--listen", f"{HERE}:7420", name="near")
    far = mesh.start("--listen", f"{THERE}:7420", name="far", prefix=there)
    sides = {"near": {"via": near}, "far": {"via": far, "prefix": there}}
    bag = mesh.submit("--range", "1-8", APPENDS)
    tasks = {name: psutil.Process(int(written(mesh, f"{name}.pid"))) for name in sides}
    assert not markers(mesh)

    # Frames for a wrong hardware address vanish, as on a dead link.
    cuts = [(there, HERE, "uplink"), ([], THERE, "far")][: 1 if is_one_way else 2]
    for prefix, address, device in cuts:
        neighbour_table(prefix, "replace", address, "lladdr", NOBODY, "dev", device)
    far.wait_for_log("now keeping")

    def barred():
        return [name for name, side in sides.items() if "taken over" in mesh.run("explain", bag, **side).stdout]

    (loser,) = wait_until(barred, "one side to say why it waits")
    wait_until(lambda: tasks[loser].status() == psutil.STATUS_STOPPED, "its task to be paused")
    assert len(markers(mesh)) == 1
    open_gate(mesh)
    (winner,) = (side for name, side in sides.items() if name != loser)
    wait_until(lambda: status(mesh, bag, **winner)["succeeded"] == 7, "the other side to run the rest")
    assert tasks[loser].status() == psutil.STATUS_STOPPED

    for prefix, address, device in cuts:
        neighbour_table(prefix, "delete", address, "dev", device)
    for side in sides.values():
        mesh.run("wait", bag, **side)
    first, second = (mesh.json("results", bag, **side) for side in sides.values())
    assert first == second
    assert mesh.run("output", bag, **sides["far"]).stdout == outputs(8)
    assert [(mesh.cwd / f"out{task}").read_text() for task in range(1, 9)] == 8 * ["begun\nended\n"]
    wait_until(lambda: not markers(mesh), "the marker to be removed")
