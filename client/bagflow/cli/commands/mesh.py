"""`bagflow peers` and `bagflow overlay`."""

from typing import TYPE_CHECKING

import click

from bagflow.cli.common import examples, json_option, mesh_options, one_format, require_mesh, with_client
from bagflow.cli.display import tables
from bagflow.connecting.target import MeshTarget
from bagflow.text import harmless

if TYPE_CHECKING:
    from bagflow.api.client import AsyncClient
    from bagflow.records import Link, Peer

_ADVICE = "`bagflow agent` starts one"


@click.command(epilog=examples("bagflow peers --connect lab1:7420", "bagflow peers --json | jq -s 'map(.slots) | add'"))
@mesh_options
@json_option
def peers(connect: str | None, key_file: str | None, as_json: bool) -> None:
    """List every agent of a mesh. LOAD is the share of its cores that other programs use."""
    require_mesh(target := MeshTarget(connect, key_file=key_file), _ADVICE)
    agents = with_client(target, lambda client: client.peers())
    if as_json:
        tables.print_json(agents)
    else:
        tables.Table(tables.PEER_HEADER).print(map(tables.peer_row, agents))


@click.command(epilog=examples("bagflow overlay", "bagflow overlay --dot | neato -Tsvg > overlay.svg"))
@mesh_options
@json_option
@click.option("--dot", is_flag=True, help="Print a graph for Graphviz.")
def overlay(connect: str | None, key_file: str | None, as_json: bool, dot: bool) -> None:
    """List every link between two agents of a mesh, with its round-trip time."""
    one_format(json=as_json, dot=dot)
    require_mesh(target := MeshTarget(connect, key_file=key_file), _ADVICE)

    async def survey(client: "AsyncClient") -> "tuple[list[Peer], list[Link]]":
        return await client.peers() if dot else [], await client.overlay()

    agents, links = with_client(target, survey)
    if as_json:
        tables.print_json(links)
    elif dot:
        edges = (f'  {_quoted(link.a)} -- {_quoted(link.b)} [label="{link.rtt_ms:.1f} ms"];' for link in links)
        print("graph overlay {", *(f"  {_quoted(agent.name)};" for agent in agents), *edges, "}", sep="\n")
    else:
        tables.Table("A B RTT_MS").print([link.a, link.b, f"{link.rtt_ms:.2f}"] for link in links)


def _quoted(name: str) -> str:
    return '"' + harmless(name).replace("\\", "\\\\").replace('"', '\\"') + '"'
