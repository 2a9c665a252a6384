"""Finds tasks that were shown a parent's files which another run's have replaced since."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator

from bagflow_common.files.inherited.fingerprints import changes_fingerprint
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, Result


class ReplacedParents:
    """Compares what the tasks of a pipeline inherited with the results that reach this client."""

    def __init__(self) -> None:
        self._fingerprints: defaultdict[str, dict[int, int]] = defaultdict(dict)  # by bag and task
        self._heirs: dict[tuple[str, str, bytes, int], int] = {}  # one task for each distinct claim

    def add(self, bag: str, results: Iterable[Result], *, is_parent: bool) -> None:
        for result in results:
            if result.state != TASK_STATE_SUCCEEDED:
                continue
            if is_parent:
                self._fingerprints[bag][result.task] = changes_fingerprint(result)
            for part in () if result.reused else (result, *result.ranks):
                for used in part.inherited:
                    self._heirs.setdefault((bag, used.bag, used.tasks, used.fingerprint), result.task)

    def find(self) -> Iterator[tuple[str, int, str]]:
        """Each bag that has such a task, with the task and the parent."""
        told: set[str] = set()
        for (bag, parent, tasks, fingerprint), task in self._heirs.items():
            found = [self._fingerprints[parent].get(number) for number in unpack(tasks)]
            known = [each for each in found if each is not None]
            if bag not in told and len(known) == len(found) and functools.reduce(operator.xor, known, fingerprint):
                told.add(bag)
                yield bag, task, parent
