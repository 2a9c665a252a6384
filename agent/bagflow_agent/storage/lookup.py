"""Reading a bag from the ledger by task number."""

from collections.abc import Iterator, Mapping, Sequence

from pyroaring import BitMap

from bagflow_agent.core.versions import Version, keepership_of
from bagflow_agent.storage.ledger import RESULTS, TASKS, Ledger
from bagflow_common.tasksets import unpack
from bagflow_proto.limits import BATCH_BYTES
from bagflow_proto.v1 import bag_pb2
from bagflow_proto.v1.bag_pb2 import Body, Result, Task, TaskState
from bagflow_proto.v1.client_pb2 import Rows

# A page's results may be scattered over many large entries.
_MAX_DECODED_BYTES = 16 * BATCH_BYTES


def read_tasks(ledger: Ledger, bag: str, numbers: Sequence[int]) -> list[Task]:
    """These tasks, or the first BATCH_BYTES or so of them."""
    tasks: list[Task] = []
    size_bytes = 0
    for task in _tasks(ledger, bag, BitMap(numbers)):
        tasks.append(task)
        size_bytes += task.ByteSize()
        if size_bytes >= BATCH_BYTES:
            break
    return tasks


def _tasks(ledger: Ledger, bag: str, wanted: BitMap) -> Iterator[Task]:
    """In task order, decoding one entry at a time."""
    held: Sequence[Task] = ()
    start = 0
    places = iter(sorted(ledger.locate(bag, TASKS, wanted), key=lambda place: place[1]))
    for number in wanted:
        if not start <= number < start + len(held):
            entry_id = next((entry_id for entry_id, _, last in places if last >= number), None)
            if entry_id is None:
                return
            held = Body.FromString(ledger.packed_body(entry_id)).tasks
            start = held[0].number
            if number < start:
                return
        yield held[number - start]


def read_rows(ledger: Ledger, bag: str, states: Mapping[int, TaskState], safe: Version, with_output: bool) -> Rows:
    """A row for each of the tasks in `states`, or for the first page of them."""
    wanted = BitMap(states)
    counting = _counting_entries(ledger, bag, wanted, states, safe)
    decoded: dict[int, dict[int, Result]] = {}
    page = Rows()
    page_bytes = decoded_bytes = 0
    for task in _tasks(ledger, bag, wanted):
        number = task.number
        if page_bytes >= BATCH_BYTES or decoded_bytes >= _MAX_DECODED_BYTES:
            page.next = number
            break
        row = page.rows.add(task=task)
        if number in counting:
            entry_id, row.recorded_unix_s = counting[number]
            if entry_id not in decoded:
                packed = ledger.packed_body(entry_id)
                decoded_bytes += len(packed)
                decoded[entry_id] = {result.task: result for result in Body.FromString(packed).results}
            result = decoded[entry_id][number]
            if not with_output:
                result.ClearField("stdout")
                result.ClearField("stderr")
                result.ClearField("value")
                for rank in result.ranks:
                    rank.ClearField("stdout")
                    rank.ClearField("stderr")
            row.result.CopyFrom(result)
        else:
            row.result.task, row.result.state = number, states[number]
        page_bytes += row.ByteSize()
    return page


def _counting_entries(
    ledger: Ledger, bag: str, wanted: BitMap, states: Mapping[int, TaskState], safe: Version
) -> dict[int, tuple[int, float]]:
    """For each task, the entry with the result that counts and when that was recorded."""
    candidates = []
    for entry_id in {entry_id for entry_id, _, _ in ledger.locate(bag, RESULTS, wanted)}:
        head = ledger.head(entry_id)
        keepership = keepership_of(head.stamp)
        if head.stamp.number <= safe.get(keepership, 0):
            candidates.append(((-head.round, keepership, head.stamp.number), entry_id, head))
    counting: dict[int, tuple[int, float]] = {}
    for _, entry_id, head in sorted(candidates, key=lambda candidate: candidate[0]):
        place = (entry_id, head.recorded_unix_s)
        for state, tasks in (
            (bag_pb2.TASK_STATE_SUCCEEDED, head.succeeded),
            (bag_pb2.TASK_STATE_FAILED, head.failed),
            (bag_pb2.TASK_STATE_LOST, head.lost),
        ):
            for number in unpack(tasks) & wanted:
                if states[number] == state:
                    counting.setdefault(number, place)
    return counting
