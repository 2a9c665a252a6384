"""The table's shape, and the record that follows it."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
from pyroaring import BitMap

from bagflow_agent.core.lifecycle.invariants import InvariantError
from bagflow_agent.core.lifecycle.stories import Stories
from bagflow_agent.core.lifecycle.table import BEGUN, HELD, TRANSITIONS, Event, State
from bagflow_agent.core.lifecycle.task_states import TaskStates


def reachable(*starts):
    """Paths end at ABSENT, where a holder's and a keeper's both begin."""
    found, frontier = set(), list(starts)
    while frontier:
        if (state := frontier.pop()) not in found:
            found.add(state)
            frontier += TRANSITIONS[state].values() if state is not State.ABSENT else ()
    return found


@pytest.fixture
def states():
    context = SimpleNamespace(me=SimpleNamespace(name="a"), now=1.5, stories=Stories(), illegal_transitions=[])
    return TaskStates(context, "bag")


def test_every_state_and_event_is_in_use():
    assert reachable(State.ABSENT, *TRANSITIONS[State.ABSENT].values()) == set(State) == set(TRANSITIONS)
    assert {event for row in TRANSITIONS.values() for event in row} == set(Event)


def test_a_holder_claims_a_task_in_every_state_and_can_be_rid_of_it():
    holders = reachable(State.QUEUED, State.STARTING) - {State.ABSENT}
    assert sorted(holders) == sorted([*BEGUN, *HELD])
    assert all(State.ABSENT in reachable(state) for state in holders)


def test_a_task_that_was_given_away_or_has_finished_cannot_start():
    assert State.RUNNING not in reachable(State.IN_TRANSIT, State.FINISHED)


def test_an_illegal_event_fails_with_the_story(states):
    states.apply(State.ABSENT, Event.ARRIVE, [1, 2])
    states.apply(State.QUEUED, Event.HAND_OVER, [2])
    with pytest.raises(InvariantError) as caught:
        states.apply(State.IN_TRANSIT, Event.START, [2])
    assert str(caught.value).splitlines() == [
        "agent a, bag bag, task 2: the event start is illegal in the state in_transit; it is in_transit",
        "     1.500 s  a  arrive: absent -> queued",
        "     1.500 s  a  hand_over: queued -> in_transit",
    ]


@pytest.mark.parametrize("numbers", [[3], [1, 3], BitMap([2, 3]), [3, 3]])
def test_an_event_needs_all_its_tasks_in_the_state_that_they_leave(states, numbers):
    states.apply(State.ABSENT, Event.ARRIVE, [1, 2])
    with pytest.raises(InvariantError, match="task 3: the event start expects the state queued; it is absent"):
        states.apply(State.QUEUED, Event.START, numbers)


def test_tasks_that_are_here_several_times_are_counted_like_a_multiset(states):
    rng, model = random.Random(1), {state: Counter() for state in State}
    for _ in range(1000):
        source = rng.choice([State.ABSENT, State.QUEUED, State.RUNNING])
        event = rng.choice(
            {State.ABSENT: [Event.ARRIVE], State.QUEUED: [Event.START, Event.DROP]}.get(
                source, [Event.REQUEUE, Event.DROP]
            )
        )
        pool = [*range(1, 6)] * 2 if source is State.ABSENT else list(model[source].elements())
        numbers = rng.sample(pool, min(len(pool), rng.randrange(5)))
        model[states.apply(source, event, numbers)].update(numbers)
        model[source].subtract(numbers)
        for state in (State.QUEUED, State.RUNNING):
            assert states.count(state) == model[state].total()
            assert Counter({task: states.of(task).count(state) for task in states.tasks_in(state)}) == model[state]
            states.check_against([(state, list(model[state].elements()))])
