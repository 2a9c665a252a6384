from pyroaring import BitMap

from bagflow_agent.core.log.reads import LedgerReads
from bagflow_agent.core.log.state import BagState
from bagflow_proto.v1.bag_pb2 import Head, Stamp


def test_a_read_that_found_nothing_waits_for_the_log_to_grow():
    reads, tasks = LedgerReads(state := BagState()), BitMap([4, 5, 6])
    assert reads.begin(tasks, 2) == [4, 5]
    assert reads.begin(BitMap([7]), 2) == []
    reads.end(has_found=False)
    assert reads.begin(tasks, 2) == []
    state.apply(Head(stamp=Stamp(term=1, keeper=1, number=1)))
    assert reads.begin(tasks, 2) == [4, 5]
    reads.end(has_found=True)
    assert reads.begin(tasks, 2) == [4, 5]
