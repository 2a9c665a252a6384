"""Gives the tasks of a piped bag their blocks: stored with the bag, or streamed while a `run` lasts."""

from collections.abc import Iterator, Sequence

from bagflow.planning.piping.blocks import Blocks
from bagflow.planning.plan import BagPlan
from bagflow.submit.piping.stream import BlockStream
from bagflow.submit.piping.throttle import Throttle
from bagflow.transport.uploads import Upload
from bagflow_common.failure_limit import is_halted
from bagflow_common.tasksets import unpack
from bagflow_proto.limits import INLINE_FILE_BYTES
from bagflow_proto.v1.bag_pb2 import Result, Task
from bagflow_proto.v1.client_pb2 import News

_Tasks = Iterator[tuple[Task, Sequence[Upload]]]


def stored_tasks(plan: BagPlan) -> _Tasks:
    """The tasks of any plan. Those of a piped one have their blocks, which the mesh will store."""
    if not isinstance(blocks := plan.values, Blocks):
        return plan.tasks()
    return ((task, [*uploads, *_store(task, blocks.take())]) for task, uploads in plan.tasks())


def _store(task: Task, block: bytes) -> list[Upload]:
    if len(block) <= INLINE_FILE_BYTES:
        task.stdin.inline = block
        return []
    upload = Upload.of_bytes(block)
    task.stdin.blob.CopyFrom(upload.blob)
    return [upload]


class BlockFeed:
    """Reads a `run`'s blocks as fast as their tasks finish. Without a name, nobody can resume it, so it is streamed."""

    def __init__(self, plan: BagPlan, blocks: Blocks, *, is_on_mesh: bool) -> None:
        self.stream = None if plan.spec.name else BlockStream(may_be_retried=is_on_mesh)
        # A named bag may first have to be compared, as a whole, with one that is running.
        self.throttle = Throttle(is_engaged=self.stream is not None)
        self._plan = plan
        self._blocks = blocks
        plan.command.is_streamed = self.stream is not None

    def tasks(self) -> _Tasks:
        """A streamed bag is sealed only once its tasks have finished, so that its keeper notices if the client dies."""
        for task, uploads in self._plan.tasks():
            yield task, [*uploads, *self._attach(task, self._blocks.take())]
        if self.stream is not None:
            self.throttle.await_all()

    def note(self, results: Sequence[Result], news: News) -> None:
        """Call it before the results' output is passed on."""
        finished = [result.task for result in results]
        if without_result := unpack(news.cancelled) | unpack(news.skipped):
            finished += (task for task in self.throttle.unfinished() if task in without_result)
        if self.stream is not None:
            self.stream.finished(finished, results)
            for result in results:
                size_bytes = result.stdout.with_client.size_bytes + result.stderr.with_client.size_bytes
                self.throttle.output_waits(result.task, size_bytes + result.ByteSize())
        self.throttle.finished(finished, is_halted=is_halted(news.status, self._plan.spec))

    def passed_on(self, result: Result) -> None:
        if self.stream is not None:
            self.stream.passed_on(result)
            self.throttle.output_waits(result.task, 0)

    def close(self) -> None:
        self.throttle.close()
        if self.stream is not None:
            self.stream.close()

    def _attach(self, task: Task, block: bytes) -> list[Upload]:
        self.throttle.admit(task.number, len(block))
        if self.stream is None:
            return _store(task, block)
        self.stream.lend(task, block)
        return []
