"""A holder's part in `--max-fails`."""

from agent.core.holder import Holder
from bagflow_proto.v1.bag_pb2 import TASK_STATE_CANCELLED, TASK_STATE_FAILED


def test_a_holder_stops_by_its_own_count_and_cancels_only_on_the_keepers_word():
    holder = Holder(max_fails=2)
    holder.beacon(fails_left=2)
    holder.release(1, 2, 3)
    for _ in range(2):
        holder.end(*holder.take(), TASK_STATE_FAILED)
    holder.release(4, is_rival=True)
    holder.release(5, round=1)
    assert not holder.take() and holder.state(3) == "queued"
    holder.beacon(fails_left=0)
    assert [result.task for result in holder.results() if result.state == TASK_STATE_CANCELLED] == [3]
    assert (holder.state(4), holder.state(5)) == ("absent", "queued")
