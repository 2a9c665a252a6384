"""`bagflow up`, `down`, `burst` and `doctor`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bagflow.cli.common import EXIT_FAILED, EXIT_UNREACHABLE, examples, json_option, mesh_options, together
from bagflow.cli.display.console import say
from bagflow.cli.display.tables import print_json
from bagflow_common.settings import MAX_LOCAL_AGENTS
from bagflow_common.text import harmless

if TYPE_CHECKING:
    from bagflow.deploy.commands import UpOptions, UpSummary

_agent_options = together(
    mesh_options,
    click.option("--slots", metavar="N", help="Tasks at once on each agent. Default: its cores."),
    click.option("--label", multiple=True, metavar="K=V", help="For --require to match. Repeatable."),
    click.option("--resource", multiple=True, metavar="NAME=N", help="Each agent has N of this. Repeatable."),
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
    from bagflow.deploy.commands import up_local

    _finish(up_local(count, _options(**options)))


@up.command(epilog=examples("bagflow up ssh lab1 lab2 me@far.example", "bagflow up ssh --hosts hosts.txt"))
@click.argument("host", nargs=-1)
@click.option("--hosts", type=click.Path(path_type=Path), metavar="FILE", help="A file with a host on each line.")
@click.option("--python", default="", metavar="PATH", help="The hosts' Python, 3.11 or later, if not on their PATH.")
@_agent_options
@_idle_exit
def ssh(host: Sequence[str], hosts: Path | None, python: str, **options: Any) -> None:
    """Start an agent on each HOST, through your own `ssh`. It installs bagflow where that is missing."""
    from bagflow.deploy.commands import up_ssh

    if not (host or hosts):
        raise click.UsageError("Name at least one host, or give --hosts FILE.")
    _finish(up_ssh(host, hosts, python, _options(**options)))


@up.command(epilog=examples("bagflow up slurm --nodes 4 -- --time 1:00:00 --partition short --exclusive"))
@click.option("--nodes", type=click.IntRange(1), default=1, metavar="N", help="How many nodes. Default: 1.")
@click.argument("sbatch_options", nargs=-1, metavar="[-- SBATCH_OPTION...]")
@_agent_options
@_idle_exit
def slurm(nodes: int, sbatch_options: Sequence[str], **options: Any) -> None:
    """Submit a job with an agent on each node, which takes its cores, GPUs and lifetime from the job."""
    from bagflow.deploy.commands import up_slurm

    _finish(up_slurm(nodes, sbatch_options, _options(**options)))


@up.command(epilog=examples("bagflow up ray --address auto", "bagflow up ray --slots 4 --connect login:7420"))
@click.option("--address", default="auto", metavar="ADDRESS", help="The cluster, as for ray.init. Default: auto.")
@_agent_options
@_idle_exit
def ray(address: str, **options: Any) -> None:
    """Start an agent on each node of a Ray cluster, and reserve the cores and GPUs that it uses."""
    from bagflow.deploy.commands import up_ray

    _finish(up_ray(address, _options(**options)))


def _options(connect: str | None, key_file: str | None, **given: Any) -> "UpOptions":
    from bagflow.deploy.commands import UpOptions

    return UpOptions(connect, key_file, {name: value for name, value in given.items() if value not in (None, ())}, say)


def _finish(summary: "UpSummary") -> None:
    if summary.address:
        print(summary.address)
    sys.exit(EXIT_FAILED if summary.failures else 0)


@click.command(epilog=examples("bagflow down", "bagflow down --connect lab1:7420"))
@click.option("--connect", metavar="HOST:PORT", help="Only that mesh's agents. The default is BAGFLOW_CONNECT.")
@click.option("--force", is_flag=True, help="Skip the check on bags, and forget what cannot be stopped.")
def down(connect: str | None, force: bool) -> None:
    """Stop the agents that `bagflow up` started, and no others.

    Their bags move to the agents that stay. If none does, the bags are kept on this machine for the next `up`.
    """
    from bagflow.deploy import commands

    commands.down(connect, force, say)


@click.command(epilog=examples("bagflow burst pools.toml --connect login:7420"))
@click.argument("file", type=click.Path(path_type=Path))
@mesh_options
def burst(file: Path, connect: str | None, key_file: str | None) -> None:
    """Add agents from the pools in FILE while the backlog would outlast their start-up, until interrupted.

    \b
    FILE lists pools in order of preference:
      [[pool]]
      provider = "slurm"
      limit = 8
      slots = 16
    """
    from bagflow.deploy import commands

    commands.burst(file, connect, key_file, say)


@click.command(epilog=examples("bagflow doctor", "bagflow doctor --connect lab1:7420"))
@mesh_options
@json_option
def doctor(connect: str | None, key_file: str | None, as_json: bool) -> None:
    """Check the key, disks and limits here, and a mesh's reach and versions. Say what to do about each problem."""
    from bagflow.deploy import commands

    findings, is_unreachable = commands.doctor(connect, key_file)
    if as_json:
        print_json(findings)
    for finding in () if as_json else findings:
        print(f"{finding.state:9}{finding.check:10}{harmless(finding.detail)}")
        if finding.advice:
            print(f"{'':19}To do: {harmless(finding.advice)}")
    if any(finding.state == "problem" for finding in findings):
        sys.exit(EXIT_UNREACHABLE if is_unreachable else EXIT_FAILED)
