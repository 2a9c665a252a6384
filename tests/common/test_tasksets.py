import pytest
from pyroaring import BitMap

from bagflow_common.tasksets import pack, span, unpack


@pytest.mark.parametrize("tasks", [BitMap(), BitMap([7]), span(1, 1_000_000) - BitMap([5, 70_000])])
def test_a_set_survives_packing_and_stays_small(tasks):
    assert unpack(pack(tasks)) == tasks
    assert len(pack(tasks)) < 300


def test_bytes_that_are_no_set_are_refused():
    with pytest.raises(ValueError):
        unpack(b"not a set")
