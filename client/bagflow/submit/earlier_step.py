"""What becomes of a step's earlier bag when its name is submitted again."""

import contextlib
from collections.abc import Sequence

from pyroaring import BitMap

from bagflow.errors import NotFoundError
from bagflow.transport.relatives import steps_after
from bagflow.transport.remote import RemoteBag, finished_count, is_running, list_bags
from bagflow.transport.session import Session
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, BagSpec, Needs, Retry
from bagflow_proto.v1.client_pb2 import BAG_STATE_CANCELLED, BagStatus


async def has_same_parents(session: Session, spec: BagSpec, earlier: BagSpec) -> bool:
    """A parent that was submitted again counts as the same if it has only reused its earlier results."""
    theirs, ours = _parents_by_name(earlier), _parents_by_name(spec)
    if ours.keys() != theirs.keys():
        return False
    elsewhere = {parent.bag for parent in spec.after if parent.is_elsewhere}
    for (name, each), new in ours.items():
        if new not in elsewhere and not await _has_run_nothing_since(session, name, theirs[name, each], new):
            return False
    return True


async def is_outdated(session: Session, spec: BagSpec, running: BagStatus) -> bool:
    """Whether the bag only waits, and would then build on a parent that has run again since."""
    return (
        finished_count(running) + running.blocked == running.total
        and _is_same_step(spec, running.spec)
        and _parents_by_name(spec).keys() == _parents_by_name(running.spec).keys()
        and not await has_same_parents(session, spec, running.spec)
    )


async def may_continue(session: Session, spec: BagSpec, ended: BagStatus) -> bool:
    """Whether a retry of the bag would serve better than a new one, since the steps after it are still running."""
    earlier = ended.spec
    return (
        bool(ended.children)
        and ended.HasField("seal")
        and ended.succeeded < ended.total
        and not (spec.at_most_once or earlier.at_most_once)
        and (_without_memory(spec.needs), spec.attempts) == (_without_memory(earlier.needs), earlier.attempts)
        and await has_same_parents(session, spec, earlier)
        and any(map(is_running, steps_after(ended.bag, await list_bags(session))))
    )


async def successes_of(bag: RemoteBag) -> BitMap:
    succeeded = BitMap()
    async for page in bag.pages(with_output=False):
        succeeded.update([row.result.task for row in page if row.result.state == TASK_STATE_SUCCEEDED])
    return succeeded


def implied_retry(spec: BagSpec, attached: BagStatus) -> Retry | None:
    """The steps of a pipeline end at different times, so a resubmission cannot be left until a step has ended."""
    is_step = attached.children or attached.spec.after
    if is_step and (attached.failed or attached.lost or attached.cancelled) and not attached.spec.at_most_once:
        return Retry(timeout_s=spec.timeout_s, memory_bytes=spec.needs.memory_bytes, is_implied=True)
    return None


async def stop_replaced(session: Session, spec: BagSpec, earlier: Sequence[BagStatus]) -> None:
    """A parent's retry would otherwise revive the same tasks in both the old bag and the new."""
    parents = {parent.bag for parent in spec.after}
    for status in earlier:
        shares_parent = any(parent.bag in parents for parent in status.spec.after)
        is_revivable = status.skipped and status.state != BAG_STATE_CANCELLED
        if is_revivable and shares_parent and _is_same_step(spec, status.spec):
            with contextlib.suppress(NotFoundError):
                await RemoteBag(session, status.spec).cancel()


def _is_same_step(spec: BagSpec, other: BagSpec) -> bool:
    """Somebody else's pipeline may use the same names."""
    return spec.submitter == other.submitter and spec.command.directory.path == other.command.directory.path


def _parents_by_name(spec: BagSpec) -> dict[tuple[str, bool], str]:
    return {(parent.name or parent.bag, parent.each): parent.bag for parent in spec.after}


def _without_memory(needs: Needs) -> Needs:
    rest = Needs()
    rest.CopyFrom(needs)
    rest.ClearField("memory_bytes")
    return rest


async def _has_run_nothing_since(session: Session, name: str, old: str, new: str) -> bool:
    """`new` may have reused what a bag between the two has run."""
    if old == new:
        return True
    bags = await list_bags(session, name)
    places = {status.bag: place for place, status in enumerate(bags)}
    if places.get(old, len(bags)) > places.get(new, -1):
        return False
    for status in bags[places[old] + 1 : places[new] + 1]:
        if status.succeeded < status.total or is_running(status):
            return False
        async for page in RemoteBag(session, status.spec).pages(with_output=False):
            if not all(row.result.reused for row in page):
                return False
    return True
