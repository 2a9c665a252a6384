"""Real agents on two machines, whose network drops packets without telling either end."""

import subprocess
from collections import Counter

import pytest

from daemon.test_network import attach_machine
from faults.test_real_agents import GATED, open_gate, outputs, starts, status
from harness import wait_until
from isolation import isolated, mount_tmpfs

HERE, THERE = "10.0.0.1", "10.0.0.2"
NOBODY = "02:00:00:00:00:01"


def neighbour_table(prefix, *words):
    subprocess.run([*prefix, "ip", "neighbour", *words], check=True)


@pytest.mark.parametrize("is_one_way", [False, True], ids=["partition", "one-way link"])
@isolated(network=True)
def test_both_sides_carry_on_and_agree_once_the_network_heals(mesh, is_one_way):
    mount_tmpfs("/run")
    there = attach_machine("far", "10.0.0")
    near = mesh.start("--listen", f"{HERE}:7420", name="near")
    far = mesh.start("--listen", f"{THERE}:7420", name="far", prefix=there)
    bag = mesh.submit("--range", "1-8", GATED.format(0))
    wait_until(lambda: len(starts(mesh)) == 2, "a task on each agent")

    # Frames for a wrong hardware address vanish, as on a dead link.
    cuts = [(there, HERE, "uplink"), ([], THERE, "far")][: 1 if is_one_way else 2]
    for prefix, address, device in cuts:
        neighbour_table(prefix, "replace", address, "lladdr", NOBODY, "dev", device)
    far.wait_for_log("now keeping")
    open_gate(mesh)
    sides = [{"via": near}, {"via": far, "prefix": there}]
    for side in sides:
        mesh.run("wait", bag, **side)
    assert [{row["agent"] for row in mesh.json("results", bag, **side)} for side in sides] == [{"near"}, {"far"}]
    assert starts(mesh) == Counter(2 * list(range(1, 9)))

    for prefix, address, device in cuts:
        neighbour_table(prefix, "delete", address, "dev", device)

    def have_merged():
        first, second = (status(mesh, bag, **side) for side in sides)
        return first["copies"] and first == second

    wait_until(have_merged, "one keeper with a copy")
    first, second = (mesh.json("results", bag, **side) for side in sides)
    assert first == second
    assert mesh.run("output", bag, **sides[1]).stdout == outputs(8)
    assert starts(mesh).total() == 16
