"""The `adaptive` policy: the last queued tasks go to whoever would get their results home first."""

import heapq
from collections.abc import Mapping, Sequence

from bagflow_agent.core.balancing.measurements import HERE, Outlook
from bagflow_agent.core.balancing.phases import Phase

# A move must save this share of the wait here, so that units are large and estimates may be a little off.
MIN_GAIN = 0.3
ENDGAME_GAIN = 0.1
# A busy neighbour gets at least this share of the queue, or nothing.
MIN_UNIT = 0.05
# Takers count as equally near within this ratio, plus this time.
NEAR_RATIO = 4
NEAR_S = 0.002
# What a hand-over costs its two agents: a frame each way, at 0.3 ms a frame.
MOVE_COST_S = 0.0006


def place(own: Outlook | None, others: Sequence[Outlook], queued: int, phase: Phase) -> list[int]:
    """How many of the queued tasks go to each of the others. With no outlook of its own, all go."""
    if own is None:
        return level(others, queued)
    wait_s = -own.free * own.gap_s
    worthwhile_s = (
        own.finish_s(0) - (ENDGAME_GAIN if phase is Phase.ENDGAME else MIN_GAIN) * max(wait_s, 0.0) - MOVE_COST_S
    )
    if phase is Phase.FLOOD:
        # Against the fastest in sight, or a slow relay would send back what a fast agent meant for an idle slot.
        fastest_s = min(outlook.task_s for outlook in (own, *others))
        others = [_hopeful(other, fastest_s) for other in others]
    takers = [index for index, other in enumerate(others) if other.finish_s(1) < worthwhile_s]
    counts = [0] * len(others)
    if takers:
        # Near agents go first. Word of what they could pass on is back long before a far move would arrive.
        reach_s = NEAR_RATIO * min(others[index].offer.away_s for index in takers) + NEAR_S
        takers = [index for index in takers if others[index].offer.away_s <= reach_s]
        emptied = Outlook(own.offer, own.fixed_s - MOVE_COST_S, own.gap_s, own.free + queued)
        _, *shares = level([emptied, *(others[index] for index in takers)], queued)
        for index, share in zip(takers, shares, strict=True):
            if share >= MIN_UNIT * queued or others[index].free >= 1:
                counts[index] = share
    return counts


def toward_inputs(outlooks: Mapping[int, Outlook], prices_s: Mapping[int, Mapping[int, float]]) -> dict[int, list[int]]:
    """The tasks for each agent, HERE too. One leaves only for an agent that gets its inputs much sooner."""
    chosen: dict[int, list[int]] = {agent: [] for agent in outlooks}
    for task, fetch_s in prices_s.items():
        nearer = [it for it in outlooks if it == HERE or fetch_s[it] < (1 - MIN_GAIN) * fetch_s[HERE]]
        chosen[min(nearer, key=lambda it: outlooks[it].finish_s(len(chosen[it]) + 1) + fetch_s[it])].append(task)
    return chosen


def _hopeful(other: Outlook, fastest_s: float) -> Outlook:
    """Until a task has finished, a benchmark is no reason to leave a slot idle: the tasks may only sleep."""
    slower_s = other.task_s - fastest_s
    if other.free < 1 or slower_s <= 0:
        return other
    return Outlook(other.offer, other.fixed_s - slower_s, other.gap_s, other.free)


def level(outlooks: Sequence[Outlook], tasks: int) -> list[int]:
    """Share the tasks so that the last result comes as early as it can."""
    counts = [0] * len(outlooks)
    early_s, late_s = 0.0, min(outlook.finish_s(tasks) for outlook in outlooks)
    # Bisection places nearly all of a long queue. It stalls where many idle slots tie, hence the bound.
    for _ in range(20):
        if tasks - sum(counts) <= 2 * len(outlooks):
            break
        middle_s = (early_s + late_s) / 2
        rooms = [outlook.room(middle_s) for outlook in outlooks]
        if sum(rooms) <= tasks:
            early_s, counts = middle_s, rooms
        else:
            late_s = middle_s
    heap = [(outlook.finish_s(counts[index] + 1), index) for index, outlook in enumerate(outlooks)]
    heapq.heapify(heap)
    for _ in range(tasks - sum(counts)):
        index = heap[0][1]
        counts[index] += 1
        heapq.heapreplace(heap, (outlooks[index].finish_s(counts[index] + 1), index))
    return counts
