"""Hands a worker the values of its calls' parents, and says which calls cannot have them."""

from collections.abc import Iterable, Sequence

from bagflow_agent.storage.blobs import BlobStore
from bagflow_common.calls.encryption import Cipher
from bagflow_common.calls.loading import parents
from bagflow_proto.v1.bag_pb2 import Blob, Data, Task


class BatchParents:
    """The values that the calls of one batch take from others."""

    def __init__(self, tasks: Iterable[Task], store: BlobStore) -> None:
        self._store = store
        self._values = {
            task.number: [*task.parent_values, *task.input_values] for task in tasks if task.after or task.input_values
        }
        stored = [value for values in self._values.values() for value in values if not (value.inline or value.pending)]
        self._remote = {value.remote.blob.digest: value.remote.blob for value in stored if value.HasField("remote")}
        self.blobs = [value.blob for value in stored if value.HasField("blob")]  # those that ledgers hold

    def __bool__(self) -> bool:
        return bool(self._values)

    def missing(self) -> list[Blob]:
        return [blob for digest, blob in self._remote.items() if not self._store.has(digest)]

    def lacked_by(self, task: Task) -> list[bytes]:
        digests = (value.remote.blob.digest for value in self._values.get(task.number, ()))
        return [digest for digest in digests if digest and not self._store.has(digest)]

    def deliver(self, tasks: Sequence[Task], cipher: Cipher) -> list[list[parents.Source]]:
        """The sources for each call, up to the first that awaits a parent which has left the batch."""
        delivered: list[list[parents.Source]] = []
        positions: dict[int, int] = {}
        for task in tasks:
            sources: list[parents.Source] = []
            for index, value in enumerate(self._values.get(task.number, ())):
                if not value.pending:
                    sources.append(self._source(value, cipher))
                elif (position := positions.get(task.after[index])) is None:
                    return delivered
                else:
                    sources.append((parents.EARLIER, position))
            positions[task.number] = len(delivered)
            delivered.append(sources)
        return delivered

    def _source(self, value: Data, cipher: Cipher) -> parents.Source:
        if inline := value.inline:
            return parents.PICKLE, cipher.decrypt(inline)
        if value.HasField("blob"):
            return parents.BLOB, value.blob.digest.hex()
        blob = value.remote.blob
        return parents.FILE, (str(self._store.path(blob.digest).absolute()), blob.size_bytes)


def would_miss_files(task: Task, is_in_mirror: bool) -> bool:
    """Whether a parent may have written files that this call would not see.

    What a call changes in a mirror has yet to reach the client. What it changes in a shared directory may be newer
    than the listings from which a mirror is made. The client sends such a call again once its parents' files are home.
    """
    return any(
        value.files == Data.FILES_CHANGED or (is_in_mirror and value.files == Data.FILES_UNWATCHED)
        for value in task.parent_values
        if not value.pending
    )


def with_parent_values(payloads: list[bytes], delivered: Sequence[Sequence[parents.Source]]) -> list[bytes]:
    """Each payload with its parents' values, since a call may get a path from those."""
    texts = payloads[:]
    for position, sources in enumerate(delivered):
        for kind, content in sources:
            if kind == parents.PICKLE:
                texts[position] += content
            elif kind == parents.EARLIER:
                texts[position] += payloads[content]
    return texts
