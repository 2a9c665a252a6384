from types import SimpleNamespace

from pyroaring import BitMap

from bagflow_agent.core.log.reads import LedgerReads
from bagflow_agent.core.versions import Keepership


def test_what_a_read_has_not_found_waits_for_the_ledger_to_grow():
    reads, tasks = LedgerReads(replica := SimpleNamespace(stored={})), BitMap([4, 5, 6])
    assert reads.begin(tasks, 2) == [4, 5]
    assert reads.begin(BitMap([7]), 2) == []
    reads.end(has_found=False)
    assert reads.begin(tasks, 2) == [6]
    reads.end(has_found=False)
    assert reads.begin(tasks, 2) == []
    replica.stored = {Keepership(1, 1): 1}
    assert reads.begin(tasks, 2) == [4, 5]
    reads.end(has_found=True)
    assert reads.begin(tasks, 2) == [4, 5]
