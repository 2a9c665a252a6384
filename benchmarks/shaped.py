"""Runs the experiment with the delay outside bagflow: a network namespace for each site, and vde wires between them.

    python benchmarks/shaped.py SCENARIO OUT [options of scripts/experiment.py]

It needs root, iproute2 and vde2, and leaves nothing behind, since it all happens in namespaces of its own.
"""

import csv
import os
import shutil
import subprocess
import sys
import tempfile
from itertools import combinations
from pathlib import Path

from bagflow_common.tables import read_rtt_matrix
from measuring import wait_until

EXPERIMENT = Path(__file__).resolve().parents[1] / "scripts" / "experiment.py"


def ip(command, check=True):
    return subprocess.run(["ip", *command.split()], check=check, capture_output=True).returncode == 0


def wire(one, other, one_way_ms):
    """Sites are numbered from 1, and site N has the address 10.10.0.N."""
    taps = {one: f"t{one}-{other}", other: f"t{other}-{one}"}
    socket = f"/run/{taps[one]}"
    subprocess.run(["vde_switch", "--daemon", "--hub", "--tap", taps[one], "--sock", socket], check=True)
    # wirefilter ends with its input, so the pipe stays open for as long as this process lives.
    reader, _ = os.pipe()
    subprocess.Popen(["wirefilter", "-v", f"{socket}:tap://{taps[other]}", "-d", str(one_way_ms)], stdin=reader)
    for near, far in ((one, other), (other, one)):
        wait_until(lambda tap=taps[near]: ip(f"link show {tap}", check=False), "a tap device")
        ip(f"link set {taps[near]} netns site{near}")
        ip(f"-n site{near} address add 10.10.0.{near} peer 10.10.0.{far} dev {taps[near]}")
        ip(f"-n site{near} link set {taps[near]} up")


def main(scenario, *arguments):
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
    matrix = read_rtt_matrix(Path(scenario, "rtt.csv"))
    numbers = {site: number for number, site in enumerate(matrix.sites, 1)}
    for site, number in numbers.items():
        ip(f"netns add site{number}")
        ip(f"-n site{number} link set lo up")
        os.symlink(f"site{number}", f"/run/netns/at-{site}")
    for one, other in combinations(matrix.sites, 2):
        wire(numbers[one], numbers[other], (matrix.rtt_ms[one][other] + matrix.rtt_ms[other][one]) / 4)
    with tempfile.TemporaryDirectory() as folder, open(Path(scenario, "agents.csv"), newline="") as file:
        agents = [row | {"address": f"10.10.0.{numbers[row['site']]}"} for row in csv.DictReader(file)]
        shutil.copytree(scenario, folder, dirs_exist_ok=True)
        with open(Path(folder, "agents.csv"), "w", newline="") as placed:
            csv.writer(placed).writerows([agents[0].keys(), *(agent.values() for agent in agents)])
        shell = "ip netns exec at-{site} sh -c"
        return subprocess.call([sys.executable, EXPERIMENT, folder, "--on", "hosts", "--shell", shell, *arguments])


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    if os.getpid() != 1:
        namespaces = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        os.execvp("unshare", [*namespaces, sys.executable, *sys.argv])
    sys.exit(main(*sys.argv[1:]))
