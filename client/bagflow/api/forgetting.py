"""Deletes bags: those that the user names, or all that have ended and that nothing needs."""

import asyncio
import time
from collections.abc import Iterable, Sequence

from bagflow.api.finder import BagFinder
from bagflow.api.naming import exactly, label, own
from bagflow.errors import InputError, NotFoundError
from bagflow.planning.options import Duration, check_text, seconds
from bagflow.results.applier import forget as forget_files
from bagflow.reuse.saved_calls import calls_folder, forget_calls
from bagflow.transport.remote import RemoteBag, is_running, list_bags
from bagflow.transport.session import Session
from bagflow_common.text import counted, listing
from bagflow_proto.limits import MAX_FORGOTTEN_AT_ONCE
from bagflow_proto.v1.client_pb2 import BagIds, BagStatus, Request

Forgotten = list[tuple[str | None, str | None]]


async def forget_named(finder: BagFinder, texts: Sequence[str]) -> Forgotten:
    """Nothing is deleted unless every text stands for something."""
    everything = await finder.bags() if len(texts) > 1 else None
    chosen: dict[str, BagStatus] = {}
    with_calls = []
    for text in dict.fromkeys(texts):
        if not isinstance(text, str):
            raise InputError(f"a bag is given by its id or name, not by {text!r}")
        if has_calls := calls_folder(check_text("the name", text)).is_dir():
            with_calls.append(text)
        try:
            meant = await finder.resolve(text, among=everything, is_exact=has_calls)
        except NotFoundError:
            if not has_calls:
                raise
        else:
            chosen |= {bag.bag: bag for bag in meant}
            if text not in (meant[0].bag, meant[0].spec.name):
                finder.tell(f"forgetting bag {label(meant[0])}")
    if any(bag.children for bag in chosen.values()):
        await _provide_for_later_steps(finder, chosen, everything or await finder.bags())
    names = [name for name in with_calls if await asyncio.to_thread(forget_calls, name)]
    return [*await _delete(finder, chosen.values()), *((None, name) for name in names)]


async def forget_handles(finder: BagFinder, bags: Sequence[RemoteBag]) -> None:
    """Those that have been forgotten already are no error."""
    session = bags[0].session
    chosen = {it.bag: it for bag in bags for it in exactly(bag.id, await list_bags(session, bag.id))}
    if any(bag.children for bag in chosen.values()):
        await _provide_for_later_steps(finder, chosen, await list_bags(session))
    await _ask_to_forget(session, list(chosen))
    for bag in bags:
        await forget_files(bag.spec)


async def forget_ended(finder: BagFinder, older_than: Duration | None, all_users: bool) -> Forgotten:
    ended_by = time.time() - seconds("--older-than", older_than)
    everything = await finder.bags()
    ended = [
        bag
        for bag in everything
        if not is_running(bag) and (older_than is None or max(bag.created_unix_s, bag.ended_unix_s) <= ended_by)
    ]
    chosen = {bag.bag: bag for bag in (own(ended) if finder.is_on_mesh and not all_users else ended)}
    if others := len(ended) - len(chosen):
        finder.tell(f"leaving {counted(others, 'bag')} that you did not submit from this machine; see --all-users")
    if needed := _ancestors((bag for bag in everything if bag.bag not in chosen), everything) & chosen.keys():
        shown = listing([label(chosen.pop(bag)) for bag in sorted(needed)])
        finder.tell(f"leaving {counted(len(needed), 'bag')} that later steps need: {shown}")
    return await _delete(finder, chosen.values(), only_if_ended=True)


def _ancestors(bags: Iterable[BagStatus], everything: Sequence[BagStatus]) -> set[str]:
    parents = {bag.bag: [parent.bag for parent in bag.spec.after] for bag in everything}
    return _reach((bag.bag for bag in bags), parents)


def _children(bags: Sequence[BagStatus]) -> dict[str, list[str]]:
    children: dict[str, list[str]] = {}
    for bag in bags:
        for parent in bag.spec.after:
            children.setdefault(parent.bag, []).append(bag.bag)
    return children


def _reach(starts: Iterable[str], edges: dict[str, list[str]]) -> set[str]:
    found, unvisited = set[str](), list(starts)
    while unvisited:
        new = set(edges.get(unvisited.pop(), ())) - found
        found |= new
        unvisited += new
    return found


async def _provide_for_later_steps(
    finder: BagFinder, chosen: dict[str, BagStatus], everything: Sequence[BagStatus]
) -> None:
    from bagflow.inheriting.ancestry import note_files_at_home

    _check_later_steps(finder, chosen, everything)
    staying = _reach(chosen, _children(everything)) - chosen.keys()
    if finder.is_on_mesh and (later := [bag for bag in everything if bag.bag in staying]):
        await note_files_at_home(await finder.session_of(later[0]), [*chosen.values()], [bag.spec for bag in later])


def _check_later_steps(finder: BagFinder, chosen: dict[str, BagStatus], everything: Sequence[BagStatus]) -> None:
    """A step reads the files of all the steps before it from their bags, while it runs."""
    unfinished = [bag for bag in everything if is_running(bag) and bag.bag not in chosen and bag.spec.after]
    if not (needed := [chosen[bag] for bag in sorted(_ancestors(unfinished, everything) & chosen.keys())]):
        return
    later = _reach((bag.bag for bag in needed), _children(everything))
    steps = listing([label(bag) for bag in unfinished if bag.bag in later])
    if with_results := [label(bag) for bag in needed if bag.succeeded]:
        raise InputError(
            f"unfinished steps need the results of {listing(with_results)}: {steps}; "
            "cancel those first, or forget them together"
        )
    finder.tell(f"warning: steps that come after what is forgotten will be skipped: {steps}")


async def _delete(finder: BagFinder, bags: Iterable[BagStatus], only_if_ended: bool = False) -> Forgotten:
    # With no mesh each name has agents of its own, and they run for one name at a time.
    groups: dict[str, list[BagStatus]] = {}
    for bag in bags:
        groups.setdefault("" if finder.is_on_mesh else bag.spec.name, []).append(bag)
    forgotten: Forgotten = []
    for group in groups.values():
        kept = await _ask_to_forget(await finder.session_of(group[0]), [bag.bag for bag in group], only_if_ended)
        for bag in group:
            if bag.bag not in kept:
                await forget_files(bag.spec)
                forgotten.append((bag.bag, bag.spec.name or None))
    return forgotten


async def _ask_to_forget(session: Session, ids: Sequence[str], only_if_ended: bool = False) -> set[str]:
    """Returns the bags that stay, because somebody has retried them since they were listed."""
    kept = set[str]()
    for first in range(0, len(ids), MAX_FORGOTTEN_AT_ONCE):
        some = BagIds(ids=ids[first : first + MAX_FORGOTTEN_AT_ONCE])
        reply = await session.ask(Request(forget_bags=some, only_if_ended=only_if_ended))
        kept.update(bag.bag for bag in reply.bags.bags)
    return kept
