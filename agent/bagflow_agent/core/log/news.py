"""What a bag has to tell its children, and what its log shows to be left to do for a pipeline."""

import hashlib
from collections.abc import Iterator

from pyroaring import BitMap

from bagflow_agent.core.log.state import BagState
from bagflow_common.tasksets import pack
from bagflow_proto.v1.steps_pb2 import Parent, ParentNews, Receipt


def news_of(state: BagState, each: bool) -> ParentNews:
    news = ParentNews(parent=state.spec.id, edition=edition_of(state, each), verdict=_verdict(state), round=state.round)
    news.missing = _missing(state)
    if each:
        news.succeeded, news.unsuccessful = pack(state.succeeded), pack(state.finished - state.succeeded)
        if state.seal is not None:
            news.total = state.total
    return news


def edition_of(state: BagState, each: bool) -> int:
    """Changes when the news does, and is the same for all keepers of one log. Never 0."""
    counts = (state.seal is not None, len(state.succeeded), len(state.finished)) if each else (0, 0, 0)
    said = b"%d %d %d %d %d" % (_verdict(state), state.round, *counts) + _missing(state).encode()
    return int.from_bytes(hashlib.blake2b(said, digest_size=8).digest()) | 1


def receipt_of(state: BagState, parent: Parent) -> Receipt:
    known = state.relatives.parents.get(parent.bag)
    edition = known.news.edition if known and not known.is_missing else 0
    return Receipt(parent=parent.bag, child=state.spec.id, each=parent.each, edition=edition)


def is_current(receipt: Receipt, parent: BagState) -> bool:
    """Whether the parent knows the child, and has nothing new for it."""
    return receipt.child in parent.relatives.children and receipt.edition == edition_of(parent, receipt.each)


def open_parents(state: BagState) -> Iterator[Parent]:
    """The parents on this mesh from which news may still come."""
    for parent in state.spec.after:
        known = state.relatives.parents.get(parent.bag)
        if not parent.is_elsewhere and not (known and known.is_final):
            yield parent


def revivable(state: BagState, doomed: BitMap) -> BitMap:
    """The skipped tasks that no parent keeps from running any more. A cancelled bag stays as it is."""
    return BitMap() if state.stopped else state.skipped - doomed


def is_blocked(state: BagState) -> bool:
    """Whether the bag has unfinished tasks, and all of them wait for other bags."""
    if not state.spec.after or not (unfinished := state.unfinished):
        return False
    conditions = state.conditions
    return not unfinished.intersect(conditions.ready() | conditions.doomed())


def needs_keeper(state: BagState) -> bool:
    """Whether the bag must yet register with a parent, act on a parent's news, or tell a child."""
    if children := state.relatives.children:
        editions = {each: edition_of(state, each) for each in (False, True)}
        if any(child.edition != editions[child.each] for child in children.values()):
            return True
    if not state.spec.after:
        return False
    if any(parent.bag not in state.relatives.parents for parent in open_parents(state)):
        return True
    doomed = state.conditions.doomed()
    return bool(doomed - state.finished or revivable(state, doomed))


def _missing(state: BagState) -> str:
    return min(state.relatives.missing.values()) if state.relatives.missing and state.active else ""


def _verdict(state: BagState) -> ParentNews.Verdict:
    if state.seal is not None and len(state.succeeded) >= state.total:
        return ParentNews.VERDICT_SUCCEEDED
    if state.stopped or state.died_with_client:
        return ParentNews.VERDICT_CANCELLED
    if state.seal is None and not state.active:
        return ParentNews.VERDICT_INCOMPLETE
    return ParentNews.VERDICT_FAILED if len(state.finished) > len(state.succeeded) else ParentNews.VERDICT_OPEN
