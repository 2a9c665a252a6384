"""Ledgers may learn a bag's entries in any order, and more than once."""

import copy

from hypothesis import given, settings
from hypothesis import strategies as st
from pyroaring import BitMap

from bagflow_agent.core.log.state import ROUND_MARKS, BagState
from bagflow_common.tasksets import pack
from bagflow_proto.v1 import bag_pb2, client_pb2
from bagflow_proto.v1.bag_pb2 import BagSpec, Blob, Grantor, Head, Retry, Seal, Stamp

TASKS = 6
quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)

task_sets = st.sets(st.integers(1, TASKS), max_size=3).map(lambda tasks: pack(BitMap(tasks)))
small = st.integers(0, 2)
snapshots = st.lists(st.builds(Blob, digest=st.binary(max_size=1)), max_size=1)
heads = st.builds(
    Head,
    stamp=st.builds(Stamp, term=small, keeper=small, number=small),
    round=small,
    total=st.integers(0, TASKS),
    succeeded=task_sets,
    seal=st.none() | st.builds(Seal, fingerprint=st.binary(max_size=1), snapshot=snapshots),
    abandoned=st.booleans(),
    stopped=st.booleans(),
    retry=st.none()
    | st.builds(
        Retry, round=st.integers(1, 2), tasks=task_sets, timeout_s=small, memory_bytes=small, snapshot=snapshots
    ),
    grantor=st.none() | st.builds(Grantor, generation=small, ledger=small),
    **dict.fromkeys(ROUND_MARKS, task_sets),
)
ledgers = st.lists(heads, max_size=3)


def fold(*lists, onto=None):
    state = copy.deepcopy(onto) or BagState()
    for some in lists:
        for head in some:
            state.apply(head)
    return state


def seen(state):
    outcomes = [state.state_of(task) for task in range(1, TASKS + 1)]
    return state.status(), outcomes, state.marks, state.finished, state.spec, state.grantor, state.version


@quick
@given(ledgers, ledgers)
def test_merging_is_commutative(one, other):
    assert seen(fold(one, other)) == seen(fold(other, one))


@quick
@given(ledgers, ledgers, ledgers)
def test_merging_is_associative(first, second, third):
    assert seen(fold(third, onto=fold(first, second))) == seen(fold(first, onto=fold(second, third)))


@quick
@given(ledgers)
def test_merging_is_idempotent(one):
    assert seen(fold(one, one)) == seen(fold(one))


def only(*tasks):
    return pack(BitMap(tasks))


def test_a_success_wins_over_every_other_ending():
    state = fold([Head(total=1, succeeded=only(1)), Head(failed=only(1), lost=only(1), cancelled=only(1), round=5)])
    assert state.state_of(1) == bag_pb2.TASK_STATE_SUCCEEDED
    assert (state.status().succeeded, state.status().failed, state.status().cancelled) == (1, 0, 0)


def test_a_failure_counts_only_until_a_retry_reopens_its_task():
    start = Head(spec=BagSpec(id="b", timeout_s=1), total=3, seal=Seal(), succeeded=only(1), failed=only(2))
    retry = Head(round=1, retry=Retry(round=1, tasks=only(2), timeout_s=9))
    late = Head(failed=only(2, 3))
    state = fold([start, retry, late])
    assert list(state.unfinished) == [2]
    assert state.state_of(3) == bag_pb2.TASK_STATE_FAILED
    assert state.spec.timeout_s == 9
    assert state.status().state == client_pb2.BAG_STATE_RUNNING
    assert fold([Head(round=1, failed=only(2))], onto=state).status().state == client_pb2.BAG_STATE_FINISHED


def test_the_status_has_the_snapshot_of_the_latest_retry_that_had_one():
    old, new = [Blob(digest=b"old")], [Blob(digest=b"new")]
    state = fold([Head(seal=Seal(fingerprint=b"f", snapshot=old))])
    assert state.status().seal == Seal(fingerprint=b"f", snapshot=old)
    retries = [Retry(round=2, snapshot=new), Retry(round=1, snapshot=old), Retry(round=3)]
    state = fold([Head(retry=retry) for retry in retries], onto=state)
    assert state.status().seal == Seal(fingerprint=b"f", snapshot=new)
