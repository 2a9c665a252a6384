"""Which tasks still wait for which parents. A keeper has this for its bag, and a holder for its followers."""

from collections.abc import Callable, Collection, Iterable
from itertools import islice

from pyroaring import BitMap

# The search for followers looks at this many of a task's children for each follower that it may return.
_TRIED_PER_FOLLOWER = 4


class Dependencies:
    """The edges from parents that have not succeeded. Each edge costs the same, whatever the size of the graph."""

    def __init__(self) -> None:
        self.unmet: dict[int, int] = {}  # for each waiting task, how many parents it waits for
        self._children: dict[int, dict[int, None]] = {}

    def add(self, task: int, parents: Collection[int]) -> None:
        self.unmet[task] = len(parents)
        children = self._children
        for parent in parents:
            if parent in children:
                children[parent][task] = None
            else:
                children[parent] = {task: None}

    def remove(self, task: int, parents: Iterable[int]) -> None:
        if self.unmet.pop(task, 0):
            for parent in parents:
                if (children := self._children.get(parent)) is not None:
                    children.pop(task, None)
                    if not children:
                        del self._children[parent]

    def children(self, parent: int) -> Collection[int]:
        return self._children.get(parent, ())

    def parents(self) -> BitMap:
        return BitMap(self._children.keys())

    def succeed(self, parent: int) -> list[int]:
        """Returns the children that wait no longer."""
        ready, unmet = [], self.unmet
        for child in self._children.pop(parent, ()):
            if (count := unmet[child]) > 1:
                unmet[child] = count - 1
            else:
                del unmet[child]
                ready.append(child)
        return ready

    def descendants(self, tasks: Iterable[int], among: BitMap | None = None) -> BitMap:
        """The waiting tasks that the given ones lead to, perhaps only by way of those in `among`."""
        found, frontier = BitMap(), list(tasks)
        while frontier:
            for child in self.children(frontier.pop()):
                if child not in found and (among is None or child in among):
                    found.add(child)
                    frontier.append(child)
        return found

    def followers(self, tasks: Iterable[int], most: int, take: Callable[[int], bool]) -> list[int]:
        """Tasks that wait only for the given ones and for each other, parents first. `take` may refuse each."""
        order, met, unmet = list(dict.fromkeys(tasks)), dict[int, int](), self.unmet
        given = len(order)
        for parent in order if most > 0 else ():
            for child in islice(self._children.get(parent, ()), _TRIED_PER_FOLLOWER * most):
                met[child] = count = met.get(child, 0) + 1
                if count == unmet[child] and take(child):
                    order.append(child)
                    if len(order) - given == most:
                        return order[given:]
        return order[given:]
