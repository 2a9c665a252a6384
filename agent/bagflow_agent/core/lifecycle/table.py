"""Every state that a task can be in on one agent, and every event that moves it to another."""

from enum import StrEnum, auto

# Levels of `Task.suspicion`. A suspect starts only on a permit. From the second level, an agent runs one at a time.
SUSPECT, SUSPECT_ALONE = 1, 2


class State(StrEnum):
    """Where a task stands with a holder, or with its keeper. One agent can be both."""

    ABSENT = auto()
    # With a holder.
    QUEUED = auto()
    FOLLOWING = auto()  # it waits for parents, all of which are on this agent
    STARTING = auto()  # it has its slots, on all agents if it has ranks
    AWAITING_PERMIT = auto()  # it keeps its slots meanwhile
    AWAITING_PERMIT_ALONE = auto()  # the same, for a task that is suspected of killing agents
    SHARING_PERMIT = auto()  # another task's request names it too, and it has no slot yet
    RUNNING = auto()
    STOPPING = auto()
    WITHHELD = auto()  # it has failed, perhaps through this agent's fault
    FINISHED = auto()  # its result waits to be sent
    REPORTED = auto()  # its result is retained until the keeper has made it safe
    IN_TRANSIT = auto()  # the receiver has not acknowledged it
    DELIVERED = auto()  # the giver claims it once more, since the receiver may not have done so yet
    # With the keeper.
    BLOCKED = auto()  # it waits for a parent, or for something outside the bag
    UNRELEASED = auto()
    OUT = auto()
    UNCLAIMED = auto()  # nobody has claimed it for a lease, and it waits to be released again
    SETTLED = auto()


class Event(StrEnum):
    """What happens to a task on one agent."""

    # With a holder.
    ARRIVE = auto()
    FOLLOW = auto()
    SEAT = auto()
    LEAD = auto()
    ASK = auto()
    ASK_ALONE = auto()
    PERMIT = auto()
    START = auto()
    STOP = auto()
    WITHHOLD = auto()
    REQUEUE = auto()
    FINISH = auto()
    REPORT = auto()
    HAND_OVER = auto()
    DELIVER = auto()
    DROP = auto()
    # With the keeper.
    SUBMIT = auto()
    INHERIT = auto()
    BLOCK = auto()
    UNBLOCK = auto()
    RELEASE = auto()
    TAKE_BACK = auto()
    EXPIRE = auto()
    CLAIM = auto()
    REOPEN = auto()
    # With both.
    SETTLE = auto()


_S, _E = State, Event
_GIVE_UP = {_E.REQUEUE: _S.QUEUED, _E.DROP: _S.ABSENT}
_KEPT_BACK = {_E.RELEASE: _S.OUT, _E.INHERIT: _S.OUT, _E.SETTLE: _S.SETTLED}

TRANSITIONS: dict[State, dict[Event, State]] = {
    _S.ABSENT: {_E.ARRIVE: _S.QUEUED, _E.LEAD: _S.STARTING, _E.SUBMIT: _S.UNRELEASED, _E.INHERIT: _S.OUT},
    _S.QUEUED: {
        _E.START: _S.RUNNING,
        _E.FOLLOW: _S.FOLLOWING,
        _E.SEAT: _S.STARTING,
        _E.ASK: _S.SHARING_PERMIT,
        _E.HAND_OVER: _S.IN_TRANSIT,
        _E.FINISH: _S.FINISHED,
        _E.DROP: _S.ABSENT,
    },
    _S.FOLLOWING: _GIVE_UP,
    _S.STARTING: {_E.ASK: _S.AWAITING_PERMIT, _E.ASK_ALONE: _S.AWAITING_PERMIT_ALONE, _E.START: _S.RUNNING, **_GIVE_UP},
    _S.AWAITING_PERMIT: {_E.PERMIT: _S.STARTING, **_GIVE_UP},
    _S.AWAITING_PERMIT_ALONE: {_E.PERMIT: _S.STARTING, **_GIVE_UP},
    _S.SHARING_PERMIT: _GIVE_UP,
    _S.RUNNING: {_E.FINISH: _S.FINISHED, _E.WITHHOLD: _S.WITHHELD, _E.STOP: _S.STOPPING, **_GIVE_UP},
    _S.STOPPING: {_E.FINISH: _S.FINISHED, _E.WITHHOLD: _S.WITHHELD, **_GIVE_UP},
    _S.WITHHELD: {_E.FINISH: _S.FINISHED, **_GIVE_UP},
    _S.FINISHED: {_E.REPORT: _S.REPORTED, _E.DROP: _S.ABSENT},
    _S.REPORTED: {_E.SETTLE: _S.ABSENT, _E.DROP: _S.ABSENT},
    # A giver never takes a task back. If the task is lost on the way, the keeper reissues it.
    _S.IN_TRANSIT: {_E.DELIVER: _S.DELIVERED, _E.DROP: _S.ABSENT},
    _S.DELIVERED: {_E.DROP: _S.ABSENT},
    # A permit for an unreleased task goes to a holder that has it from another keeper, or from before a retry.
    # It is inherited when a merged log shows that another keeper may have released it.
    _S.UNRELEASED: {**_KEPT_BACK, _E.BLOCK: _S.BLOCKED, _E.PERMIT: _S.UNRELEASED},
    # A blocked task is released only as a follower of its parents.
    _S.BLOCKED: {**_KEPT_BACK, _E.UNBLOCK: _S.UNRELEASED, _E.PERMIT: _S.BLOCKED},
    # A task is taken back once it is certain that no agent can start it.
    _S.OUT: {
        _E.PERMIT: _S.OUT,
        _E.EXPIRE: _S.UNCLAIMED,
        _E.TAKE_BACK: _S.UNRELEASED,
        _E.REOPEN: _S.UNRELEASED,
        _E.SETTLE: _S.SETTLED,
    },
    _S.UNCLAIMED: {
        _E.TAKE_BACK: _S.UNRELEASED,
        _E.RELEASE: _S.OUT,
        _E.CLAIM: _S.OUT,
        _E.PERMIT: _S.OUT,
        _E.REOPEN: _S.UNRELEASED,
        _E.SETTLE: _S.SETTLED,
    },
    # A reopened task is inherited if an agent may still hold it.
    _S.SETTLED: {_E.REOPEN: _S.UNRELEASED, _E.INHERIT: _S.OUT},
}

# A holder announces these tasks to the keeper. A lone suspect counts early, since it may kill the agent as it starts.
UNDER_WAY = (_S.AWAITING_PERMIT_ALONE, _S.RUNNING)
# A holder claims its tasks in both groups. In the second, a reissued task gets no lease until it has had its permit.
BEGUN = (*UNDER_WAY, _S.WITHHELD, _S.FINISHED, _S.REPORTED)
HELD = (
    _S.QUEUED,
    _S.FOLLOWING,
    _S.STARTING,
    _S.AWAITING_PERMIT,
    _S.SHARING_PERMIT,
    _S.STOPPING,
    _S.IN_TRANSIT,
    _S.DELIVERED,
)
# A task in one of these states may yet succeed on this agent, so its followers wait for it.
BEFORE_RESULT = (_S.QUEUED, _S.FOLLOWING, _S.STARTING, _S.RUNNING)
