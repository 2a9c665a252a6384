"""Decides which launches may stop together. It has no I/O and no clock."""

from collections.abc import Callable, Collection, Mapping, Sequence

from bagflow.deploy.launches import LaunchRecord
from bagflow_proto.v1.client_pb2 import BagStatus, Peer


def safe_to_stop(
    launches: Sequence[LaunchRecord], bags: Sequence[BagStatus], peers: Sequence[Peer], stays: Callable[[str], bool]
) -> list[LaunchRecord]:
    """As many as can go while each bag's keeper or a copy is linked, however indirectly, to an agent that `stays`.

    An agent that was cut off, as behind another host's tunnel, could pass its bags to nobody. Keepers go last.
    """
    names = {peer.agent.id: peer.agent.name for peer in peers}
    links = {peer.agent.name: [names[link.peer] for link in peer.links if link.peer in names] for peer in peers}
    stored_on = {frozenset((bag.keeper, *bag.copies)) for bag in bags}
    keepers = {bag.keeper for bag in bags}
    staying = list(filter(stays, links))
    chosen: list[LaunchRecord] = []
    gone: set[str] = set()
    for launch in sorted(launches, key=lambda launch: any(map(launch.named, keepers))):
        also_gone = gone.union(filter(launch.named, links))
        linked = _linked_to(staying, links, also_gone)
        if all(each & linked for each in stored_on):
            chosen.append(launch)
            gone = also_gone
    return chosen


def _linked_to(starts: Sequence[str], links: Mapping[str, Sequence[str]], gone: Collection[str]) -> set[str]:
    found, unvisited = set(starts), list(starts)
    while unvisited:
        further = {name for name in links[unvisited.pop()] if name not in found and name not in gone}
        found |= further
        unvisited += further
    return found
