"""ATCS, the adaptive threshold control system, reconstructed after Qin and Bauer.

Fuzzy rules set MBAS's thresholds from the load on the links and from how long tasks wait.

The rules and their constants are ours. Between the rules, the thresholds blend linearly.
"""

import math
from collections.abc import Sequence

from bagflow_agent.core.gangs.placement import mbas
from bagflow_agent.core.gangs.placement.mbas import Thresholds
from bagflow_agent.core.gangs.placement.shares import Shares, Space, loads
from bagflow_agent.core.gangs.placement.terms import Request

OPEN = Thresholds(link=math.inf, split=0.0)
# Where "low", "middling" and "high" are wholly true. Tuned on the first half of the KTH log.
LOADS = (0.5, 1.0, 2.0)  # of the busiest uplink that the task would use, with its own traffic
WAITS = (0.0, 0.1, 10.0)  # in units of the task's run time
# A row for each load and a column for each wait. Overloading a link slows every task on it, and so lengthens
# the queue: rules that allowed it sooner made the slowdown up to four times worse.
RULES = (
    (Thresholds(1.0, 0.6), Thresholds(1.0, 0.0), Thresholds(1.0, 0.0)),
    (Thresholds(1.0, 0.8), Thresholds(1.0, 0.3), Thresholds(1.0, 0.0)),
    (Thresholds(1.0, 0.8), Thresholds(1.0, 0.3), Thresholds(1.5, 0.0)),
)
UNKNOWN_RUN_S = 600.0  # a guess
# A task that is refused waits for others to end, so its wait is counted this far ahead. Tuned like the rules.
WAIT_AHEAD_S = 1800.0


def thresholds_for(load: float, wait: float) -> Thresholds:
    """The mean of the rules' outputs, each weighted by how true its conditions are."""
    link = split = 0.0
    for row, load_truth in _memberships(load, LOADS):
        for column, wait_truth in _memberships(wait, WAITS):
            link += load_truth * wait_truth * RULES[row][column].link
            split += load_truth * wait_truth * RULES[row][column].split
    return Thresholds(link, split)


def _memberships(value: float, peaks: tuple[float, float, float]) -> tuple[tuple[int, float], ...]:
    """Triangular sets, of which two neighbours at most are true at once."""
    lower = int(value > peaks[1])
    upper_truth = min(1.0, max(0.0, (value - peaks[lower]) / (peaks[lower + 1] - peaks[lower])))
    return (lower, 1 - upper_truth), (lower + 1, upper_truth)


def split(request: Request, spaces: Sequence[Space]) -> Shares | None:
    """MBAS with the request's thresholds, and with the rules' for those that it leaves open."""
    link, least = request.link_threshold, request.split_threshold
    if link is None or least is None:
        trial = mbas.split(request, spaces, OPEN)
        if trial is None or len(trial) == 1:
            return trial
        load = max(loads(request, trial, spaces))[0]
        run_s = request.run_s if math.isfinite(request.run_s) else UNKNOWN_RUN_S
        wait = (request.waited_s + WAIT_AHEAD_S) / max(run_s, 1.0)
        auto = thresholds_for(load, wait) if request.communicates else OPEN
        link, least = auto.link if link is None else link, auto.split if least is None else least
    return mbas.split(request, spaces, Thresholds(link, least))
