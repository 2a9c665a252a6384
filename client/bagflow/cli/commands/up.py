"""`bagflow up` and `bagflow down`."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bagflow.cli.common import examples, mesh_options, together
from bagflow.connecting.target import MAX_LOCAL_AGENTS, MeshTarget
from bagflow.errors import Error, InputError
from bagflow.text import say

if TYPE_CHECKING:
    from bagflow.deploy.bringing_up import Outcome, Wish
    from bagflow.deploy.provider import Order, Providers

_agent_options = together(
    mesh_options,
    click.option("--slots", metavar="N", help="Tasks at once on each agent. Default: its cores."),
    click.option("--label", multiple=True, metavar="K=V", help="For --require to match. Repeatable."),
    click.option("--listen", metavar="HOST:PORT", help="For agents on this machine. Default: every interface."),
)
_idle_exit = click.option("--idle-exit", metavar="DURATION", help="Each agent leaves after this long without a task.")


@click.group(
    epilog=examples(
        "export BAGFLOW_CONNECT=$(bagflow up local 4)",
        "bagflow up ssh lab1 lab2 me@far.example",
        "bagflow up slurm --nodes 4 -- --time 1:00:00 --partition short",
        "bagflow up ray --address auto",
    )
)
def up() -> None:
    """Start agents, and print the address to connect to.

    With --connect or BAGFLOW_CONNECT they join that mesh. Otherwise they form a new one, around an agent on this
    machine. They run until `bagflow down`.
    """


@up.command(epilog=examples("bagflow up local", "bagflow up local 4 --slots 2"))
@click.argument("count", type=click.IntRange(1, MAX_LOCAL_AGENTS), default=1)
@_agent_options
def local(count: int, **options: Any) -> None:
    """Start COUNT agents on this machine, which divide its cores, memory and GPUs between them."""
    from bagflow.deploy.bringing_up import Wish

    def wishes(order: "Order", _: "Providers") -> list[Wish]:
        return [Wish(f"agent {number}", "local", order, f"{number}/{count}") for number in range(1, count + 1)]

    _bring_up(wishes, **options)


@up.command(epilog=examples("bagflow up ssh lab1 lab2 me@far.example", "bagflow up ssh --hosts hosts.txt"))
@click.argument("host", nargs=-1)
@click.option("--hosts", type=click.Path(path_type=Path), metavar="FILE", help="A file with a host on each line.")
@click.option("--python", default="", metavar="PATH", help="The hosts' Python, 3.11 or later, if not on their PATH.")
@_agent_options
@_idle_exit
def ssh(host: Sequence[str], hosts: Path | None, python: str, **options: Any) -> None:
    """Start an agent on each HOST, through your own `ssh`. It installs bagflow where that is missing."""
    from bagflow.deploy.bringing_up import Wish
    from bagflow.deploy.hosts import destinations, read_hosts

    if not (places := destinations([*host, *(read_hosts(hosts) if hosts else ())])):
        raise click.UsageError("Name at least one host, or give --hosts FILE.")
    _bring_up(lambda order, _: [Wish(place, "ssh", order, place, python) for place in places], **options)


@up.command(epilog=examples("bagflow up slurm --nodes 4 -- --time 1:00:00 --partition short --exclusive"))
@click.option("--nodes", type=click.IntRange(1), default=1, metavar="N", help="How many nodes. Default: 1.")
@click.argument("sbatch_options", nargs=-1, metavar="[-- SBATCH_OPTION...]")
@_agent_options
@_idle_exit
def slurm(nodes: int, sbatch_options: Sequence[str], **options: Any) -> None:
    """Submit a job with an agent on each node, which takes its cores, GPUs and lifetime from the job."""
    from bagflow.deploy.bringing_up import Wish

    passed = [f"--nodes={nodes}", *sbatch_options]
    _bring_up(lambda order, _: [Wish("Slurm", "slurm", dataclasses.replace(order, sbatch_options=passed))], **options)


@up.command(epilog=examples("bagflow up ray --address auto", "bagflow up ray --slots 4 --connect login:7420"))
@click.option("--address", default="auto", metavar="ADDRESS", help="The cluster, as for ray.init. Default: auto.")
@_agent_options
@_idle_exit
def ray(address: str, **options: Any) -> None:
    """Start an agent on each node of a Ray cluster, and reserve the cores and GPUs that it uses."""
    from bagflow.deploy.bringing_up import Wish
    from bagflow.deploy.on_ray import Ray

    def wishes(order: "Order", providers: "Providers") -> list[Wish]:
        cluster = providers["ray"]
        assert isinstance(cluster, Ray)
        if not (nodes := [node for node in cluster.nodes(address) if node["cores"]]):
            raise Error("no node of the Ray cluster has a CPU; `bagflow burst` can make its autoscaler add some")
        found = []
        for node in nodes:
            slots = node["cores"] if order.slots is None else min(order.slots, node["cores"])
            pinned = dataclasses.replace(order, slots=slots, gpus=node["gpus"], ray_node=node["id"])
            found.append(Wish(f"Ray node {node['host']}", "ray", pinned, address))
        return found

    _bring_up(wishes, **options)


def _bring_up(
    wishes: Callable[["Order", "Providers"], "list[Wish]"], connect: str | None, key_file: str | None, **given: Any
) -> None:
    from bagflow.deploy import meshes
    from bagflow.deploy.bringing_up import bring_up
    from bagflow.deploy.provider import Order
    from bagflow_agent.daemon.config import resolve_settings

    address = MeshTarget(connect).address
    settings = resolve_settings({name: value for name, value in given.items() if value not in (None, ())})
    order = Order(slots=settings.slots, labels=settings.labels, idle_exit_s=settings.idle_exit_s)

    async def work(providers: "Providers") -> "Outcome":
        wished = wishes(order, providers)
        return await bring_up(providers, wished, address, meshes.key_path(key_file), settings.listen, say)

    outcome = meshes.run(work)
    if outcome.address:
        print(outcome.address)
    sys.exit(1 if outcome.failures else 0)


@click.command(epilog=examples("bagflow down", "bagflow down --connect lab1:7420"))
@click.option("--connect", metavar="HOST:PORT", help="Only that mesh's agents. The default is BAGFLOW_CONNECT.")
@click.option("--force", is_flag=True, help="Skip the check on bags, and forget what cannot be stopped.")
def down(connect: str | None, force: bool) -> None:
    """Stop the agents that `bagflow up` started, and no others.

    Their bags move to the agents that stay. If none does, the bags are kept on this machine for the next `up`.
    """
    from bagflow.deploy import meshes
    from bagflow.deploy.launches import Launch, read_launches
    from bagflow.deploy.taking_down import Takedown, belongs_to

    address = MeshTarget(connect).address
    unreadable: list[str] = []
    by_mesh: dict[str, list[Launch]] = {}
    for launch in read_launches(unreadable.append):
        if not launch.pool:
            by_mesh.setdefault(launch.mesh, []).append(launch)

    async def work(providers: "Providers") -> int:
        chosen = [launches for launches in by_mesh.values() if not address or await belongs_to(launches, address)]
        if len(chosen) < len(by_mesh):
            say(f"`up` also started agents that are not in the mesh at {address}, and those go on")
        elif not chosen:
            say("nothing that `bagflow up` started is running")
        left = 0
        for launches in chosen:
            takedown = Takedown(providers, launches, say)
            await (takedown.by_force() if force else takedown.carefully())
            left += len(takedown.left)
        return left

    if meshes.run(work):
        raise Error("some agents were not stopped; try again, or use --force, which may lose their bags")
    if unreadable:
        raise InputError("\n".join(unreadable))
