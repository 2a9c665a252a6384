"""The `vector` policy, reconstructed from Peterson et al. (2018) and Mithila (2022).

Each measurement is normalized to [-1, 1] across the neighbourhood and weighed by the phase's flow vector.
The best neighbour, if it outscores this agent, gets part of its surplus.
"""

from collections.abc import Sequence

from bagflow_agent.core.balancing.measurements import Outlook
from bagflow_agent.core.balancing.phases import Phase
from bagflow_proto.v1.bag_pb2 import Flow, Policy

DEFAULT_FLOW = Flow(queue=-0.7, speed=0.3, load=-0.1, latency=-0.3)
# Normalizing makes the least difference look large. In the steady phase, a unit is at least this share of the queue.
MIN_UNIT = 0.1


def flow_of(policy: Policy, phase: Phase) -> Flow:
    flow: Flow = getattr(policy, phase.value)
    return flow if policy.HasField(phase.value) else DEFAULT_FLOW


def scores(outlooks: Sequence[Outlook], flow: Flow) -> list[float]:
    totals = [0.0] * len(outlooks)
    for weight, values in (
        (flow.queue, [-outlook.free / outlook.offer.slots for outlook in outlooks]),
        (flow.speed, [1 / outlook.task_s for outlook in outlooks]),
        (flow.load, [outlook.offer.load for outlook in outlooks]),
        (flow.latency, [outlook.offer.away_s for outlook in outlooks]),
    ):
        low, high = min(values), max(values)
        if weight and high > low:
            for index, value in enumerate(values):
                totals[index] += weight * (2 * (value - low) / (high - low) - 1)
    return totals


def place(own: Outlook | None, others: Sequence[Outlook], queued: int, phase: Phase, flow: Flow) -> list[int]:
    """How many of the queued tasks go to each of the others. With no outlook of its own, all go."""
    if own is None:
        return _pass_on(others, queued, flow)
    own_score, *theirs = scores([own, *others], flow)
    best = theirs.index(max(theirs))
    other = others[best]

    def size(outlook: Outlook) -> float:
        # The end game evens out time, not tasks, which draws the last ones to the fastest agents.
        return outlook.offer.slots / (outlook.task_s if phase is Phase.ENDGAME else 1)

    even = (_held(own) * size(other) - _held(other) * size(own)) / (size(own) + size(other))
    count = int(min(queued, even))
    counts = [0] * len(others)
    if theirs[best] > own_score and count >= (MIN_UNIT * queued if phase is Phase.STEADY else 1):
        counts[best] = count
    return counts


def _held(outlook: Outlook) -> float:
    return outlook.offer.slots - outlook.free


def _pass_on(others: Sequence[Outlook], queued: int, flow: Flow) -> list[int]:
    """A relay deals its queue out in small units, each to the best score of the moment."""
    dealt = [Outlook(other.offer, other.fixed_s, other.gap_s, other.free) for other in others]
    counts = [0] * len(others)
    while queued:
        marks = scores(dealt, flow)
        best = marks.index(max(marks))
        count = max(1, queued // (2 * len(others)))
        counts[best] += count
        dealt[best].free -= count
        queued -= count
    return counts
