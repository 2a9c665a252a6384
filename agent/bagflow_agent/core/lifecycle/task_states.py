"""Which of one bag's tasks are in which state on this agent."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NoReturn, Protocol, TypeAlias

from pyroaring import BitMap

from bagflow_agent.core.lifecycle.invariants import InvariantError
from bagflow_agent.core.lifecycle.stories import Stories
from bagflow_agent.core.lifecycle.table import TRANSITIONS, Event, State
from bagflow_proto.v1.agent_pb2 import AgentInfo

Numbers: TypeAlias = BitMap | Collection[int]

_ABSENT = State.ABSENT


class StatesContext(Protocol):
    """The part of a node's context that `TaskStates` needs."""

    me: AgentInfo
    now: float
    stories: Stories | None
    illegal_transitions: list[InvariantError]


class _Multiset:
    """Task numbers that may repeat. Layer n has those that occur more than n times, and is nearly always the last."""

    def __init__(self) -> None:
        self.layers = [BitMap()]

    def add(self, tasks: Numbers) -> None:
        layers = self.layers
        for numbers in _without_repeats(tasks):
            for layer in layers:
                if not layer.intersect(numbers):
                    layer |= numbers
                    break
                repeated = layer & numbers
                layer |= numbers
                numbers = repeated
            else:
                layers.append(numbers)

    def remove(self, tasks: Numbers) -> int | None:
        """Returns a task that was missing, if any was."""
        layers = self.layers
        for numbers in _without_repeats(tasks):
            if not numbers <= layers[0]:
                return (numbers - layers[0]).min()
            for layer in layers[:0:-1]:
                removed = layer & numbers
                layer -= removed
                numbers = numbers - removed
            layers[0] -= numbers
            if len(layers) > 1 and not layers[-1]:
                layers.pop()
        return None


def _without_repeats(tasks: Numbers) -> list[BitMap]:
    numbers = tasks if isinstance(tasks, BitMap) else BitMap(tasks)
    return [numbers] if len(numbers) == len(tasks) else [BitMap([task]) for task in tasks]


class TaskStates:
    """The only way to change a task's state, which it does by the table and for whole sets of tasks.

    A task can be here more than once: queued again while an older run is being stopped, say, or handed back before
    its hand-over was acknowledged. So each event names the state that its tasks leave.
    """

    def __init__(self, context: StatesContext, bag: str) -> None:
        self.revision = 0  # counts the transitions
        self._context = context
        self._bag = bag
        self._tasks: defaultdict[State, _Multiset] = defaultdict(_Multiset)

    def apply(self, source: State, event: Event, tasks: Numbers) -> State:
        """Returns the tasks' new state. Raises InvariantError unless they are in `source`, and it allows the event."""
        target = TRANSITIONS[source].get(event)
        if target is None:
            self._refuse(f"the event {event} is illegal in the state {source}", min(tasks, default=0))
        if not (count := len(tasks)):
            return target
        left, entered = self._tasks[source].layers, self._tasks[target].layers[0]
        (task,) = tasks if count == 1 else (0,)
        if task and task in left[0] and task not in entered and len(left) == 1 and target is not _ABSENT:
            # The usual case, of one task that is here once, needs no bitmap of its own.
            left[0].remove(task)
            entered.add(task)
        else:
            if source is not _ABSENT and (missing := self._tasks[source].remove(tasks)) is not None:
                self._refuse(f"the event {event} expects the state {source}", missing)
            if target is not _ABSENT:
                self._tasks[target].add(tasks)
        self.revision += 1
        context = self._context
        if context.stories is not None:
            context.stories.record(context.now, context.me.name, self._bag, tasks, event, source, target)
        return target

    def of(self, task: int) -> list[State]:
        """One state for each time that the task is here."""
        return [state for state, tasks in self._tasks.items() for layer in tasks.layers if task in layer]

    def tasks_in(self, *states: State) -> BitMap:
        return BitMap.union(BitMap(), BitMap(), *(self._tasks[state].layers[0] for state in states))

    def count(self, state: State, among: BitMap | None = None) -> int:
        """A task counts as often as it is in the state."""
        layers = self._tasks[state].layers
        return sum(map(len if among is None else among.intersection_cardinality, layers))

    def drop_all(self, state: State) -> None:
        for layer in [layer.copy() for layer in self._tasks[state].layers]:
            self.apply(state, Event.DROP, layer)

    def check_against(self, found: Iterable[tuple[State, Numbers]], states: Iterable[State] = ()) -> None:
        """`found` is what the containers hold. It must be all the tasks in the states that it or `states` names."""
        contents: defaultdict[State, list[int]] = defaultdict(list)
        for state, tasks in found:
            contents[state] += tasks
        for state in (*contents, *(it for it in states if it not in contents and self._tasks[it].layers[0])):
            held, layers = contents[state], self._tasks[state].layers
            if len(layers) > 1 or len(held) != len(layers[0]) or BitMap(held) != layers[0]:
                actual, expected = Counter(held), Counter(task for layer in layers for task in layer)
                for task in (actual - expected) + (expected - actual):
                    raise self._error(f"containers hold it as {state} {actual[task]} times, not {expected[task]}", task)

    def _refuse(self, problem: str, task: int) -> NoReturn:
        self._context.illegal_transitions.append(error := self._error(problem, task))
        raise error

    def _error(self, problem: str, task: int) -> InvariantError:
        error = InvariantError(f"{problem}; it is {' and '.join(self.of(task)) or _ABSENT}", self._bag, task)
        stories = self._context.stories
        error.locate(self._context.me.name, stories.tell(self._bag, task) if stories else [])
        return error
