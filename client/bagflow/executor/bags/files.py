"""Brings back the files that calls changed on agents which do not see the client's directory."""

import os
from collections.abc import Sequence

from pyroaring import BitMap

from bagflow.errors import StorageError
from bagflow.results import journal
from bagflow.results.applier import Applier
from bagflow.results.outcomes import Applied, Summary
from bagflow.transport.remote import RemoteBag
from bagflow_common.files.paths import is_system
from bagflow_common.tasksets import pack
from bagflow_proto.v1.bag_pb2 import Result


class CallFiles:
    """Applies calls' changes to the client's files, and remembers which calls that is done for."""

    def __init__(self, bag: RemoteBag, *, durable: bool) -> None:
        self._spec = bag.spec
        self._is_durable = durable
        # A function names its paths in code, where they cannot be told in advance. Nor would a narrower
        # scope protect the client, which unpickles whatever the same agents return.
        named = [path for name in os.listdir(b"/") if not is_system(path := b"/" + name)]
        self._applier = Applier(bag, bag.spec.calls.directory.path, durable=durable, named=named)
        self._applied = BitMap()

    def applied(self) -> bytes:
        """The calls whose changes are on the disk, or never will be."""
        return pack(self._applied)

    async def apply(self, results: Sequence[Result]) -> dict[int, StorageError]:
        """Returns once the files are in place, with an error for each call whose files are not."""
        try:
            outcomes = await self._applier.apply(results)
            errors = {outcome.task: error for outcome in outcomes if (error := _error_of(outcome))}
        except StorageError as failure:
            errors = {result.task: StorageError(*failure.args) for result in results}
        self._applied.update(result.task for result in results)
        return errors

    def close(self) -> None:
        self._applier.close()
        if self._is_durable:
            journal.expire(self._spec)


def _error_of(outcome: Applied) -> StorageError | None:
    """What a failed call would have replaced is set aside, and the user must hear where."""
    summary = Summary()
    summary.add([outcome])
    return outcome.error() or (StorageError("\n".join(notes)) if (notes := summary.notes()) else None)
