"""The promises of docs/pipelines.md, about bags that come after other bags."""

from collections.abc import Mapping

from pyroaring import BitMap

from bagflow_agent.core.effects import Start
from bagflow_agent.core.log.state import BagState
from bagflow_agent.sim.faults.plans import SimulatedBag, expect
from bagflow_common.tasksets import span


def check_may_start(start: Start, bags: Mapping[str, SimulatedBag]) -> None:
    """Only a success that a keeper has shown is sure to count."""
    for parent in start.spec.after:
        earlier = bags[parent.bag]
        shown = earlier.record.shown_successes
        is_whole = earlier.record.was_shown_sealed and len(shown) == len(earlier.tasks)
        for task in start.tasks:
            is_allowed = task.number in shown if parent.each else is_whole
            expect(is_allowed, f"a task started before {parent.bag} had succeeded", start.spec.id, task.number)


def check_skips(states: Mapping[str, BagState]) -> None:
    """Once all bags have ended, each skipped task still has a parent in its way. `states` lacks the forgotten."""
    for bag, state in states.items():
        if not state.spec.after or state.stopped:
            continue
        unexplained = state.skipped
        for parent in state.spec.after:
            unexplained &= _allowed_by(states.get(parent.bag), state, parent.each)
        expect(not unexplained, "a task stays skipped although its parents succeeded", bag, next(iter(unexplained), 0))


def _allowed_by(parent: BagState | None, child: BagState, each: bool) -> BitMap:
    if parent is None:
        return BitMap()
    if not each:
        is_whole = parent.seal is not None and len(parent.succeeded) == parent.total
        return span(1, child.total * is_whole)
    if child.seal is None:
        return BitMap()
    if parent.seal is None:
        return parent.succeeded & span(1, child.total - 1)
    return parent.succeeded if parent.total == child.total else BitMap()
