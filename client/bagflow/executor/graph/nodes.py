"""A call in an Executor's graph, and the task that carries it with its parents' values."""

import asyncio
import marshal
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from bagflow.executor.bags.sender import BagSender
from bagflow.executor.calls import Call, Cancelled
from bagflow.pickling.packer import Packed, Packer, SharedBlob
from bagflow_common.calls.loading import parents
from bagflow_common.calls.values import Memory
from bagflow_common.lineage import DONE, Node
from bagflow_proto.limits import KIB, MAX_INLINE_BYTES
from bagflow_proto.v1.bag_pb2 import Data, Result

# A value of middling size that so many calls wait for travels once to each agent.
_SHARE_FROM_BYTES = 4 * KIB
_SHARE_FROM_CHILDREN = 16


class CallNode(Node):
    """What the client knows of one call beyond its lineage. The parts of `CallGraph` change it, on the loop."""

    bag: BagSender | None
    parents: Sequence["CallNode"]

    call: Call | None = None  # that stands for it until it is settled, or while it runs again
    is_claimed = False  # that call can no longer be cancelled without the mesh
    # Its place among the calls with parents, and how many without had been added to its bag's backlog.
    position = backlog_before = 0
    is_in_bag = is_follower = False
    is_showing = False  # its call is settled once the value has been shown
    # With which to send it again.
    payload = b""
    blobs: Sequence[SharedBlob] = ()
    generation = 0
    paths: Sequence[bytes] = ()  # outside the working directory, that it or its ancestors name
    futures: Sequence[object] = ()  # in a named Executor: those of its parents
    early_result: Result | None = None  # that came before its parents'

    agent = ""  # that made the value
    digest = b""  # of the value, in a named Executor that could save it
    loaded: tuple[object] | None = None  # the value itself
    content: Memory | None = None  # of a large value that has come, and is not loaded yet
    spooled_at: int | None = None  # or its offset in the spool
    trouble: BaseException | None = None  # or why it could not be brought before the Executor ended
    # A value that no agent has goes to each child as an argument would.
    reload: Callable[[], object] | None = None
    packed: Packed | None = None

    future: "weakref.ref[Any] | None" = None  # once that is done
    change: asyncio.Future[None] | None = None

    def forget_value(self) -> None:
        self.loaded = self.content = self.spooled_at = None

    def announce(self) -> None:
        if self.change is not None:
            self.change.set_result(None)
            self.change = None

    async def wait(self) -> None:
        """Until `announce`."""
        self.change = self.change or asyncio.get_running_loop().create_future()
        await asyncio.shield(self.change)


class Repeat:
    """Stands for a call that runs again, although its future is done. What it prints was shown the first time."""

    number = 0
    origin: Any = None
    has_callbacks = False
    context: Any = None
    ticket: Any = None
    outcome: Any = None
    digest = b""

    def __init__(self, node: CallNode, note_end: Callable[[Call], None]) -> None:
        self.node: Any = node
        self.payload, self.blobs, self.generation = node.payload, node.blobs, node.generation
        self._note_end = note_end

    def claim(self) -> bool:
        return True

    def settle(self, value: object, error: BaseException | None, size_bytes: int) -> None:
        """Its future reads the node."""

    def defer(self, value: object) -> bool:
        return True

    def fail(self, error: BaseException) -> None:
        self.outcome = error
        self._note_end(self)

    def abandon(self) -> None:
        self.fail(Cancelled())


def with_sources(node: CallNode, after: Sequence[CallNode], packer: Packer) -> tuple[Packed, list[Data]]:
    """The payload that `parents` describes, its blobs, and the task's `input_values`."""
    blobs = list(node.blobs)
    remote: list[Data] = []
    sources: list[parents.Source] = []
    for parent in node.parents:
        value = parent.value
        if parent.state is not DONE:
            sources.append((parents.DELIVERED, after.index(parent)))
        elif parent.packed or parent.reload or value is None:
            payload, its_blobs = _packed(parent, packer)
            blobs += its_blobs
            sources.append((parents.CALL, payload))
        elif parent.is_large:
            sources.append((parents.DELIVERED, len(after) + len(remote)))
            remote.append(value)
        elif not (inline := value.inline):
            blobs.append(SharedBlob(b"", value.blob.digest, value.blob.size_bytes, None))
            sources.append((parents.BLOB, value.blob.digest.hex()))
        elif len(inline) >= _SHARE_FROM_BYTES and parent.unfinished_children >= _SHARE_FROM_CHILDREN:
            sources.append((parents.BLOB, packer.share(packer.cipher.decrypt(inline), blobs)))
        else:
            sources.append((parents.PICKLE, packer.cipher.decrypt(inline)))
    payload = marshal.dumps((node.payload, sources))
    if len(payload) > len(node.payload) + MAX_INLINE_BYTES:
        payload = marshal.dumps((node.payload, packer.share(marshal.dumps(sources), blobs)))
    return (payload, blobs), remote


def _packed(node: CallNode, packer: Packer) -> Packed:
    if node.packed is None:
        assert node.reload is not None
        node.packed = packer.pack(parents.same, (node.reload(),), {})
    return node.packed
