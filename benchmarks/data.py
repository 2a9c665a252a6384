"""How fast files move, on real agents. It needs root and iproute2, and runs where there is nothing but loopback.

`rates` times tasks that read and write files beside TaskVine, and checks every output. Install TaskVine with
`micromamba create -p DIR -c conda-forge ndcctools`.

`shared` and `passes` use two sites of four agents, joined by a slow link with 40 ms round trips. Each site is a network
namespace, and the kernel limits and counts the link's bytes.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time

from file_rates import compare_all
from measuring import BAGFLOW, fresh_mesh, summary
from peers import cut_off

MB = 10**6
IMAGES = 160
RUNS = 3
CASES = ("small", "large", "tree", "numpy")
WAYS = ("declared", "undeclared")
_INSIDE = "BAGFLOW_BENCHMARK_CUT_OFF"
# Stands in for `bagflow`, with no file large enough to count in placement.
IGNORING_DATA = [
    sys.executable,
    "-c",
    "import sys, bagflow.cli, bagflow_agent.daemon.store.collector, bagflow_agent.core.locality.stock as stock;"
    f"stock.WORTH_PLACING_BYTES = float('inf'); del sys.argv[:{len(BAGFLOW)}]; bagflow.cli.main()",
]


def shell(line):
    return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout


def connect_sites(rate):
    shell("mount -t tmpfs tmpfs /run; ip link set lo up; ip netns add away; ip -n away link set lo up")
    shell("ip link add name wan type veth peer name wan netns away")
    for where, host in (("", 1), ("-n away", 2)):
        shell(f"ip {where} address add 10.10.0.{host}/24 dev wan; ip {where} link set wan up")
        shell(f"tc {where} qdisc add dev wan root tbf rate {rate} burst 64k latency 50ms")


def crossed_bytes():
    (link,) = json.loads(shell("ip -j -s link show wan"))
    return link["stats64"]["tx"]["bytes"] + link["stats64"]["rx"]["bytes"]


def start_sites(mesh, prefix=()):
    (mesh.root / "rtt.csv").write_text(",home,away\nhome,0.2,40\naway,40,0.2\n")
    for site, host, entry in (("home", 1, []), ("away", 2, ["ip", "netns", "exec", "away"])):
        options = ["--listen", f"10.10.0.{host}:0", "--label", f"site={site}", "--emulate-rtt", mesh.root / "rtt.csv"]
        for number in range(4):
            mesh.start(*options, name=f"{site}{number}", prefix=[*entry, *prefix])
    time.sleep(15)  # for the overlay to settle


def timed_bag(mesh, *arguments):
    """Its seconds, the bytes that crossed, and how many tasks ran at the far site."""
    before, began = crossed_bytes(), time.monotonic()
    agents = mesh.run("run", *arguments).stdout.split()
    return time.monotonic() - began, crossed_bytes() - before, sum(name.startswith("away") for name in agents)


def shared():
    connect_sites("200mbit")
    with fresh_mesh() as mesh:
        start_sites(mesh)
        (mesh.cwd / "model").write_bytes(random.randbytes(100 * MB))
        for which in ("first", "second"):
            line = "test -s model && sleep 1 && echo $BAGFLOW_AGENT # {}"
            _, crossed, away = timed_bag(mesh, "--input", "model", "--range", "1-120", line)
            print(f"{which} bag: {crossed / (100 * MB):.3f} times the input crossed; {away} of 120 tasks ran away")


def second_pass(prefix):
    with fresh_mesh() as mesh:
        start_sites(mesh, prefix)
        names = [f"{number}.ppm" for number in range(IMAGES)]
        render = f"(printf 'P6 600 600 255\\n'; head -c {3 * 600 * 600} /dev/urandom) > {{}}; sleep 0.3"
        timed_bag(mesh, "--output", "{}", f"{render}; echo $BAGFLOW_AGENT", ":::", *names)
        random.shuffle(names)  # or both passes might split the list at the same place
        return timed_bag(mesh, "--input", "{}", "cksum {} >&2; sleep 0.3; echo $BAGFLOW_AGENT", ":::", *names)


def passes(rate):
    connect_sites(rate)
    ratios = []
    for _ in range(RUNS):
        aware, blind = second_pass(()), second_pass(IGNORING_DATA)
        for name, (seconds, crossed, away) in (("by data", aware), ("ignoring data", blind)):
            print(f"{name}: {seconds:.1f} s, {crossed / MB:.0f} MB crossed, {away} of {IMAGES} tasks ran away")
        ratios.append(aware[0] / blind[0])
    print(f"time by data over time ignoring it: {summary(ratios)}")


def rates(taskvine, case, way, runs):
    compare_all(os.path.abspath(taskvine), case or CASES, way or WAYS, runs)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("rates", help="small and large files, a large tree, and an import in a mirror")
    command.set_defaults(measure=rates)
    command.add_argument("taskvine", metavar="DIR", help="where TaskVine is installed")
    command.add_argument("--case", action="append", choices=CASES, help="only this one; repeatable")
    command.add_argument("--way", action="append", choices=WAYS, help="only with, or without, --input and --output")
    command.add_argument("--runs", type=int, default=RUNS)
    command = commands.add_parser("shared", help="how often a 100 MB input crosses the link, in two bags")
    command.set_defaults(measure=shared)
    command = commands.add_parser("passes", help="a second pass over images, against placement that ignores data")
    command.set_defaults(measure=passes)
    command.add_argument("rate", nargs="?", default="40mbit")
    return vars(parser.parse_args())


if __name__ == "__main__":
    arguments = parse_arguments()
    if _INSIDE not in os.environ:
        os.execvpe("unshare", cut_off([sys.executable, *sys.argv]), os.environ | {_INSIDE: "1"})
    arguments.pop("measure")(**arguments)
