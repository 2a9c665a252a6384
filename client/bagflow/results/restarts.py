"""Counts the tasks that started more than once, since whatever they do outside their files happened twice."""

from collections.abc import Iterable

from pyroaring import BitMap

from bagflow_proto.v1.bag_pb2 import Result

_SHOWN = 5


class Restarts:
    """The tasks of one bag that started more than once."""

    def __init__(self) -> None:
        self._tasks = BitMap()

    def add(self, results: Iterable[Result]) -> None:
        self._tasks.update([result.task for result in results if result.starts > 1 and not result.reused])

    def notes(self) -> list[str]:
        count = len(self._tasks)
        if not count:
            return []
        numbers = ", ".join(map(str, self._tasks[:_SHOWN])) + ", ..." * (count > _SHOWN)
        who = f"task {numbers}" if count == 1 else f"{count:,} tasks ({numbers})"
        return [f"{who} started more than once"]
