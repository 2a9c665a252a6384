"""Decides whether a step may attach to the running bag of its name, whose parents may be older bags."""

from bagflow.planning.plan import BagPlan
from bagflow.transport.remote import RemoteBag, is_running
from bagflow.transport.session import Session
from bagflow_proto.v1.bag_pb2 import BagSpec


async def has_same_parents(session: Session, plan: BagPlan, running: BagSpec) -> bool:
    """A parent that was submitted again counts as the same if it has only reused its earlier results."""
    theirs = {(parent.name or parent.bag, parent.each): parent.bag for parent in running.after}
    ours = {(parent.name or parent.bag, parent.each): parent for parent in plan.spec.after}
    if ours.keys() != theirs.keys():
        return False
    for key, parent in ours.items():
        is_new = parent.bag != theirs[key] and not parent.is_elsewhere
        if is_new and not await _has_only_reused(RemoteBag(session, BagSpec(id=parent.bag))):
            return False
    return True


async def _has_only_reused(bag: RemoteBag) -> bool:
    if is_running(await bag.status()):
        return False
    async for page in bag.pages(with_output=False):
        if not all(row.result.reused for row in page):
            return False
    return True
