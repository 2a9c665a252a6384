"""The bags that come before a bag and after it, on its own mesh."""

from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter

from bagflow.transport.remote import RemoteBag, list_bags
from bagflow.transport.session import Session
from bagflow_proto.v1.client_pb2 import BagStatus

# Beyond so many questions about single bags, one listing of all is cheaper.
_SINGLE_LOOKUPS = 12


class Statuses:
    """Looks bags up by id, each once. A spec may be only the outline that a listing of all bags has."""

    def __init__(self, session: Session, everything: Sequence[BagStatus] = ()) -> None:
        self._session = session
        self._known: dict[str, BagStatus | None] = {status.bag: status for status in everything}
        self._has_all = bool(everything)

    async def of(self, bag: str) -> BagStatus | None:
        if bag not in self._known and not self._has_all:
            self._has_all = len(self._known) > _SINGLE_LOOKUPS
            listed = await list_bags(self._session, "" if self._has_all else bag)
            self._known = {bag: None, **{status.bag: status for status in listed}, **self._known}
        return self._known.get(bag)


async def steps_before(bag: RemoteBag, everything: Sequence[BagStatus] = ()) -> list[BagStatus]:
    """Those that are on its mesh, or else among `everything`, each after its own parents."""
    statuses, found = Statuses(bag.session, everything), dict[str, BagStatus]()
    unvisited = list(bag.spec.after)
    while unvisited:
        parent = unvisited.pop()
        if (
            parent.bag not in found
            and (everything or not parent.is_elsewhere)
            and (status := await statuses.of(parent.bag))
        ):
            found[parent.bag] = status
            unvisited += status.spec.after
    return _in_order(found)


def steps_after(bag: str, everything: Sequence[BagStatus]) -> list[BagStatus]:
    """Each after its own parents."""
    children: dict[str, list[BagStatus]] = {}
    for status in everything:
        for parent in status.spec.after:
            children.setdefault(parent.bag, []).append(status)
    found: dict[str, BagStatus] = {}
    unvisited = [bag]
    while unvisited:
        new = {child.bag: child for child in children.get(unvisited.pop(), ()) if child.bag not in found}
        found |= new
        unvisited += new
    return _in_order(found)


def steps_around(bag: str, everything: Mapping[str, BagStatus]) -> list[BagStatus]:
    """The bag with the steps before and after it, each after its own parents."""
    found, unvisited = {step.bag: step for step in steps_after(bag, [*everything.values()])}, [bag]
    while unvisited:
        if (each := unvisited.pop()) in everything and each not in found:
            found[each] = everything[each]
            unvisited += (parent.bag for parent in found[each].spec.after)
    return _in_order(found)


def lags(status: BagStatus, rounds: Mapping[str, int]) -> bool:
    """Whether the bag has yet to hear of a parent's retry, which may revive its skipped tasks."""
    return any(each.skipped and each.news.round < rounds.get(each.parent.bag, 0) for each in status.parents)


def _in_order(bags: Mapping[str, BagStatus]) -> list[BagStatus]:
    oldest_first = sorted(bags.values(), key=lambda status: status.created_unix_s)
    graph = {status.bag: [each.bag for each in status.spec.after if each.bag in bags] for status in oldest_first}
    return [bags[bag] for bag in TopologicalSorter(graph).static_order()]
