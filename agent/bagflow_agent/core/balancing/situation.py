"""What the balancer is told about its own agent."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from bagflow_agent.core.balancing.measurements import Fetching


@dataclass(slots=True)
class Situation:
    """This agent, now, for this bag."""

    queued: int  # unstarted tasks here; moves take from the end of the queue
    running: int  # slots that the bag occupies here
    oldest_running_s: float
    slots: int  # how many of the bag's tasks can run here at once; 0 if unfit, paused, leaving or a pure relay
    blame: str  # set if this agent tried and cannot run the bag
    other_work_s: float  # how long other bags of equal or higher priority would keep its slots busy
    speed: float
    load: float
    home_s: float  # one way to the keeper
    unreleased: int  # tasks that the keeper still holds back
    leaving: bool  # give everything away to anyone who can take it
    fetching: Callable[[], Mapping[int, Fetching]] | None = None  # by neighbour; None without large inputs
    is_keeper: bool = False
    known_agents: int = 0  # the others that it knows of, linked or not
    followers: int | None = None  # the tasks that wait here for a parent; None if no task has had parents
