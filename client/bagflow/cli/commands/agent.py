"""`bagflow agent` and `bagflow key`."""

import sys
from pathlib import Path

import click

from bagflow import agent as agents
from bagflow_common.settings import DEFAULT_GRACE_S, DEFAULT_PORT, OVERLAYS

_AGENT_EXAMPLES = """\b
Examples:
  bagflow agent                                     the first agent; it makes the mesh key
  bagflow agent --join lab1:7420 --slots 16 --label site=cloud
  bagflow agent --join login:7420 --no-listen       behind a firewall or NAT
  bagflow agent --join lab1:7420 --lifetime 4h --idle-exit 10m
  bagflow agent --metrics 0.0.0.0:9420 --mqtt mqtt://broker
  bagflow agent --config /etc/bagflow/agent.toml
"""
_KEY_EXAMPLES = """\b
Examples:
  bagflow key new
  scp -p ~/.config/bagflow/mesh.key lab2:.config/bagflow/
  bagflow key new team.key && bagflow agent --key-file team.key
"""


@click.command(epilog=_AGENT_EXAMPLES)
@click.option("--join", multiple=True, metavar="HOST:PORT", help="Any agent of the mesh to join. Repeatable.")
@click.option(
    "--listen",
    metavar="HOST:PORT",
    help=f"Port 0 picks one. Default: every interface, on the first free port from {DEFAULT_PORT}.",
)
@click.option(
    "--advertise",
    multiple=True,
    metavar="HOST:PORT",
    help="Where others should dial it, if not at its own addresses. Repeatable.",
)
@click.option("--no-listen", is_flag=True, help="Accept no connections. It is still a full member.")
@click.option("--name", metavar="NAME", help="Default: the host's name and a unique suffix.")
@click.option("--slots", metavar="N", help="Tasks at once; 0 only relays and keeps bags. Default: its cores.")
@click.option("--share", metavar="K/N", help="Be the Kth of N agents that divide the cores, memory and GPUs here.")
@click.option("--label", multiple=True, metavar="K=V", help="For --require to match. Repeatable.")
@click.option("--resource", multiple=True, metavar="NAME=N", help="It has N of this, for tasks to take. Repeatable.")
@click.option("--state-dir", metavar="DIR", help="Default: the first free one under ~/.local/state/bagflow/agents.")
@click.option("--key-file", metavar="FILE", help="Default: $BAGFLOW_KEY_FILE, or ~/.config/bagflow/mesh.key.")
@click.option("--lifetime", metavar="DURATION", help="Be gone after this long. Default under Slurm: the job's.")
@click.option("--idle-exit", metavar="DURATION", help="Leave after this long without a task.")
@click.option(
    "--grace", metavar="DURATION", help=f"How long running tasks get after SIGTERM. Default: {DEFAULT_GRACE_S:g}s."
)
@click.option(
    "--overlay", metavar="KIND", help=f"{', '.join(OVERLAYS)}. Default: the mesh's, or the first for a new mesh."
)
@click.option("--emulate-rtt", metavar="FILE", help="Delay what it sends by a matrix of round trips between sites.")
@click.option("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics there.")
@click.option("--mqtt", metavar="URL", help="Publish load and progress to mqtt[s]://[USER@]HOST[:PORT][/PREFIX].")
@click.option("--mqtt-password-file", metavar="FILE", help="Holds the password of that URL's user.")
@click.option("--mqtt-ca-file", metavar="FILE", help="Who signed the broker's certificate. Default: the system's list.")
@click.option("--config", metavar="FILE", help="A TOML file of these options. The command line overrides it.")
def agent(config: str | None, **options: object) -> None:
    """Make this machine part of a mesh.

    Every machine runs the same agent, with a copy of the same key. SIGTERM or Ctrl-C makes it hand
    over its work and its bags, and leave.
    """
    given = {name.replace("_", "-"): value for name, value in options.items() if value not in (None, False, ())}
    sys.exit(agents.run(given, config))


@click.group(epilog=_KEY_EXAMPLES)
def key() -> None:
    """Make the secret key of a mesh."""


@key.command(epilog=_KEY_EXAMPLES)
@click.argument("file", required=False, type=click.Path(path_type=Path))
def new(file: Path | None) -> None:
    """Write a new key to FILE, or to the default place, and print its path.

    Only you can read the file, and an existing one is never overwritten. Whoever has the key can run
    commands as the users of the mesh's agents.
    """
    click.echo(agents.new_key(file))
