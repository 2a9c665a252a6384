"""`bagflow peers` and `bagflow overlay`."""

from __future__ import annotations

import click

import bagflow
from bagflow.cli.common import examples, json_option, mesh_client, mesh_options, one_format, with_client
from bagflow.cli.display import tables
from bagflow_common.text import harmless


@click.command(epilog=examples("bagflow peers --connect lab1:7420", "bagflow peers --json | jq -s 'map(.slots) | add'"))
@mesh_options
@json_option
def peers(connect: str | None, key_file: str | None, as_json: bool) -> None:
    """List every agent of a mesh. LOAD is the share of its cores that other programs use."""
    agents = with_client(mesh_client(connect, key_file), lambda client: client.peers())
    if as_json:
        tables.print_json(agents)
    else:
        tables.TextTable(tables.PEER_HEADER).print(map(tables.peer_row, agents))


@click.command(epilog=examples("bagflow overlay", "bagflow overlay --dot | neato -Tsvg > overlay.svg"))
@mesh_options
@json_option
@click.option("--dot", is_flag=True, help="Print a graph for Graphviz.")
def overlay(connect: str | None, key_file: str | None, as_json: bool, dot: bool) -> None:
    """List every link between two agents of a mesh, with its round-trip time."""
    one_format(json=as_json, dot=dot)

    async def survey(client: bagflow.AsyncClient) -> tuple[list[bagflow.Peer], list[bagflow.Link]]:
        return await client.peers() if dot else [], await client.overlay()

    agents, links = with_client(mesh_client(connect, key_file), survey)
    if as_json:
        tables.print_json(links)
    elif dot:
        edges = (f'  {_quoted(link.a)} -- {_quoted(link.b)} [label="{link.rtt_ms:.1f} ms"];' for link in links)
        print("graph overlay {", *(f"  {_quoted(agent.name)};" for agent in agents), *edges, "}", sep="\n")
    else:
        tables.TextTable("A B RTT_MS").print([link.a, link.b, f"{link.rtt_ms:.2f}"] for link in links)


def _quoted(name: str) -> str:
    return '"' + harmless(name).replace("\\", "\\\\").replace('"', '\\"') + '"'
