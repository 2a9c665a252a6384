"""The Executor does what the standard library documents."""

import asyncio
import concurrent.futures
import gc
import os
import threading
import time
import uuid
import weakref

import pytest

import bagflow
from support.harness import PATIENCE_S, free_port, wait_until


def test_it_is_a_real_executor_with_real_futures(pool):
    future = pool.submit(pow, 2, 10)
    assert isinstance(pool, concurrent.futures.Executor)
    assert isinstance(future, concurrent.futures.Future)
    assert (future.result(), future.exception(), future.done(), future.running()) == (1024, None, True, False)


def test_keywords_named_like_its_own_parameters_reach_the_function(pool):
    assert pool.submit(dict, fn=1, self=[2], timeout=3).result() == {"fn": 1, "self": [2], "timeout": 3}


def test_equal_calls_are_not_merged(pool):
    assert len({future.result() for future in [pool.submit(uuid.uuid4) for _ in range(10)]}) == 10


def test_wait_as_completed_and_time_outs(pool, gate):
    slow, quick = pool.submit(gate.hold, "slow"), pool.submit(abs, -1)
    assert concurrent.futures.wait([slow, quick], return_when="FIRST_COMPLETED") == ({quick}, {slow})
    with pytest.raises(TimeoutError):
        slow.result(timeout=0.01)
    assert slow.running()
    completed = concurrent.futures.as_completed([slow, quick])
    assert next(completed) is quick
    gate.open()
    assert next(completed).result() == "slow"


def test_a_callback_may_block_submit_and_run_a_loop(pool, gate):
    told = concurrent.futures.Future()

    def callback(future):
        told.set_result((asyncio.run(asyncio.sleep(0, future.result())), pool.submit(abs, -2).result()))

    pool.submit(gate.hold, "first").add_done_callback(callback)
    gate.open()
    assert told.result(PATIENCE_S) == ("first", 2)


def test_callbacks_have_run_when_shutdown_returns(connect):
    told = []
    with connect() as pool:
        for number in range(3):
            pool.submit(abs, number).add_done_callback(lambda future: (time.sleep(0.05), told.append(future.result())))
    assert sorted(told) == [0, 1, 2]


def test_several_threads_share_one_executor(pool):
    def work(base):
        futures = [pool.submit(divmod, base + number, 7) for number in range(300)]
        return [future.result() for future in futures], list(pool.map(str, range(base, base + 300)))

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        for base, outcome in zip(range(0, 4000, 1000), threads.map(work, range(0, 4000, 1000)), strict=True):
            numbers = range(base, base + 300)
            assert outcome == ([divmod(number, 7) for number in numbers], [*map(str, numbers)])


async def test_inside_a_running_event_loop(connect):
    loop = asyncio.get_running_loop()
    with connect() as pool:
        assert pool.submit(abs, -1).result() == 1
        assert await asyncio.gather(*(loop.run_in_executor(pool, pow, 2, power) for power in range(4))) == [1, 2, 4, 8]


@pytest.mark.parametrize("options, at_once", [({}, 6), ({"max_workers": 2}, 2)])
def test_exactly_the_calls_that_have_not_started_can_be_cancelled(connect, gate, options, at_once):
    with connect(**options) as pool:
        futures = [pool.submit(gate.hold, number) for number in range(200)]
        try:
            wait_until(lambda: len(gate.started()) == at_once, "every slot to be taken")
            started = sorted(int(name) for name, _, _ in gate.started())
            assert [number for number, future in enumerate(futures) if future.running()] == started
            spared = next(number for number in range(20, 200) if number not in started)
            assert [n for n, future in enumerate(futures) if n != spared and not future.cancel()] == started
            assert len(concurrent.futures.wait(futures, timeout=0).done) == 199 - at_once
        finally:
            gate.open()
    assert sorted(int(name) for name, _, _ in gate.started()) == sorted([*started, spared])
    assert futures[spared].result(0) == spared


def test_a_call_that_races_with_its_cancellation_either_runs_or_is_cancelled(connect, tmp_path):
    def note(number):
        (tmp_path / str(number)).touch()

    kept = set()
    with connect() as pool:
        for first in range(0, 900, 300):
            futures = {number: pool.submit(note, number) for number in range(first, first + 300)}
            futures[first].result()
            kept |= {number for number, future in futures.items() if number % 3 == 0 or not future.cancel()}
            assert {number for number, future in futures.items() if future.cancelled()}.isdisjoint(kept)
    assert {int(path.name) for path in tmp_path.iterdir()} == kept


def test_calls_on_every_slot_may_wait_for_calls_of_their_own(connect, standing_mesh, gate):
    address, key_file, hold = standing_mesh.address, standing_mesh.key_file, gate.hold

    def outer(number):
        hold(number)
        with bagflow.Executor(address, key_file=key_file) as inner:
            return inner.submit(abs, -number).result()

    with connect(cores=2) as pool:
        futures = [pool.submit(outer, number) for number in range(3)]
        wait_until(lambda: len(gate.started()) == 3, "every slot to be taken")
        gate.open()
        assert [future.result(PATIENCE_S) for future in futures] == [0, 1, 2]


def test_shutdown_cancels_every_call_that_has_not_started(connect, gate):
    pool = connect()
    futures = [pool.submit(gate.hold, number) for number in range(300)]
    try:
        wait_until(lambda: len(gate.started()) == 6, "every slot to be taken")
        pool.shutdown(wait=False, cancel_futures=True)
        wait_until(lambda: sum(future.cancelled() for future in futures) == 294, "the rest to be cancelled")
    finally:
        gate.open()
    pool.shutdown()
    finished = [future.result(0) for future in futures if not future.cancelled()]
    assert finished == sorted(int(name) for name, _, _ in gate.started())
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.map(abs, [1])


def test_calls_go_on_after_a_shutdown_that_does_not_wait(connect, gate):
    pool = connect()
    future = pool.submit(gate.hold, "late")
    pool.shutdown(wait=False)
    assert not future.done()
    gate.open()
    assert future.result(PATIENCE_S) == "late"


def test_a_forgotten_executor_finishes_its_calls_and_its_bag(connect, standing_mesh):
    bag = connect().submit(os.getenv, "BAGFLOW_BAG").result(PATIENCE_S)
    wait_until(lambda: standing_mesh.json("status", bag)[0]["state"] == "finished")
    (row,) = standing_mesh.json("results", bag)
    assert row["state"] == "succeeded"


def test_cancelling_the_bag_from_outside_ends_every_future(connect, standing_mesh, gate):
    with connect() as pool:
        bag = pool.submit(os.getenv, "BAGFLOW_BAG").result()
        futures = [pool.submit(gate.hold, number) for number in range(200)]
        wait_until(gate.started)
        standing_mesh.run("cancel", bag)
        assert not concurrent.futures.wait(futures, PATIENCE_S).not_done
        with pytest.raises(concurrent.futures.BrokenExecutor, match="cancel"):
            pool.submit(abs, 1)


@pytest.mark.parametrize(
    "options",
    [{"cores": 0}, {"gpus": -1}, {"attempts": 1.5}, {"memory": "lots"}, {"timeout": -1}, {"require": ["site"]}],
)
def test_a_bad_option_is_named(connect, options):
    with pytest.raises(bagflow.InputError, match=f"^{next(iter(options))}"):
        connect(**options)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"local": 1, "slots": 0}, bagflow.InputError, "^slots must"),
        ({"local": 0}, bagflow.InputError, "^local takes"),
        ({"max_workers": 0}, ValueError, "^max_workers must"),
        ({"max_tasks_per_child": "1"}, TypeError, "^max_tasks_per_child must"),
        ({"initializer": 1}, TypeError, "^initializer must"),
    ],
)
def test_a_bad_keyword_is_named_as_a_keyword(options, kind, message):
    with pytest.raises(kind, match=message):
        bagflow.Executor(**options)


def test_an_unreachable_mesh_is_reported_at_once_and_leaves_no_thread(standing_mesh):
    before = {thread for thread in threading.enumerate() if thread.name.startswith("bagflow")}
    with pytest.raises(bagflow.UnreachableError):
        bagflow.Executor(f"127.0.0.1:{free_port()}", key_file=standing_mesh.key_file)
    assert {thread for thread in threading.enumerate() if thread.name.startswith("bagflow")} <= before


def test_an_executor_that_has_ended_is_freed(connect):
    with connect() as pool:
        assert pool.submit(abs, -1).result() == 1
    packer = weakref.ref(pool._manager.packer)  # it holds the key, and the classes that calls used
    del pool
    wait_until(lambda: (gc.collect(), packer() is None)[1])
