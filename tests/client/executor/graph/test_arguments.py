"""A future among a call's arguments stands for its result."""

import asyncio
import concurrent.futures
import functools
import operator
import os
import pickle
import time

import pytest

import bagflow
from support.harness import PATIENCE_S, wait_until

LARGE = 200_000


@pytest.mark.parametrize("size", [3, 10_000, LARGE])
@pytest.mark.parametrize("is_done", [False, True])
def test_a_future_stands_for_its_result_wherever_it_is(pool, size, is_done):
    one, other = pool.submit(bytes, size), pool.submit(str, 7)
    if is_done:
        concurrent.futures.wait([one, other])
    plain = pool.submit(lambda *args, **kwargs: (args, kwargs), other, 1, one, key=other, last=None)
    nested = pool.submit(lambda value: value, [one, (other, {"key": [one], other: 1})])
    assert plain.result() == (("7", 1, bytes(size)), {"key": "7", "last": None})
    assert nested.result() == [bytes(size), ("7", {"key": [bytes(size)], "7": 1})]
    assert list(pool.map(len, [one, other])) == [size, 1]
    assert list(pool.map(functools.partial(operator.add, other), "ab")) == ["7a", "7b"]


@pytest.mark.parametrize("size", [3, LARGE, 5_000_000])
def test_each_child_has_a_copy_of_its_own(pool, size):
    import numpy as np

    def spoil(array):
        total = array.sum()
        array[:] = 0
        return total

    parent = pool.submit(np.ones, size, "u1")
    children = [pool.submit(spoil, parent) for _ in range(8)]
    assert parent.result() is parent.result()
    parent.result()[:] = 2
    assert [child.result() for child in (*children, pool.submit(spoil, parent))] == [size] * 9


def test_descendants_fail_with_the_same_exception_and_never_run(pool, tmp_path):
    parent = pool.submit(operator.truediv, 1, 0)
    child = pool.submit(lambda *_: (tmp_path / "ran").touch(), pool.submit(abs, 1), parent)
    grandchild = pool.submit(len, [child])
    assert isinstance(grandchild.exception(), ZeroDivisionError)
    assert parent.exception() is child.exception() is grandchild.exception() is pool.submit(abs, child).exception()
    assert not (tmp_path / "ran").exists()


def test_cancelling_a_call_cancels_its_descendants_and_spares_its_parent(pool, gate):
    parent = pool.submit(gate.hold, "parent")
    child = pool.submit(len, parent)
    sibling, grandchild = pool.submit(len, parent), pool.submit(abs, child)
    wait_until(gate.started)
    assert not child.running()
    assert child.cancel()
    wait_until(grandchild.cancelled)
    wait_until(pool.submit(abs, child).cancelled)
    gate.open()
    assert sibling.result() == 6


def test_shutdown_cancels_the_calls_that_wait_for_a_parent(connect, gate):
    pool = connect()
    parent = pool.submit(gate.hold, "parent")
    children = [pool.submit(len, parent), pool.submit(len, concurrent.futures.Future())]
    wait_until(gate.started)
    pool.shutdown(wait=False, cancel_futures=True)
    wait_until(lambda: all(child.cancelled() for child in children))
    gate.open()
    assert parent.result() == "parent"


def test_other_futures_stand_for_their_results_too(pool, connect):
    later, failing, cancelled = (concurrent.futures.Future() for _ in range(3))
    with connect() as other:
        total = pool.submit(lambda *parts: sum(map(len, parts)), later, other.submit(bytes, LARGE))
    failed, dropped = pool.submit(abs, failing), pool.submit(abs, cancelled)
    later.set_result("abc")
    failing.set_exception(error := KeyError("gone"))
    cancelled.cancel()
    assert total.result() == LARGE + 3
    assert failed.exception() is error
    wait_until(dropped.cancelled)


def test_a_future_in_a_closure_is_refused_with_advice(pool):
    parent = pool.submit(abs, 1)
    with pytest.raises(pickle.PicklingError, match="only among a call's arguments"):
        pool.submit(lambda: parent.result()).result()


def test_long_chains_and_wide_joins(pool):
    last = start = concurrent.futures.Future()
    failed = pool.submit(abs, "no number")
    for _ in range(1500):
        last, failed = pool.submit(operator.add, last, 1), pool.submit(abs, failed)
    start.set_result(0)
    parts = [pool.submit(bytes, 30_000) for _ in range(200)]
    assert pool.submit(lambda parts: sum(map(len, parts)), parts).result() == 200 * 30_000
    assert last.result() == 1500
    assert isinstance(failed.exception(), TypeError)


def test_a_chain_that_waits_holds_up_no_other_call(pool, gate):
    last = pool.submit(gate.hold, "first")
    for _ in range(500):
        last = pool.submit(str, last)
    assert pool.submit(abs, pool.submit(int, "-2")).result(PATIENCE_S) == 2
    gate.open()
    assert last.result() == "first"


async def test_callbacks_and_asyncio_get_large_values(pool):
    parent = pool.submit(os.urandom, LARGE)
    size, value = await asyncio.gather(*map(asyncio.wrap_future, (pool.submit(len, parent), parent)))
    assert size == len(value) == LARGE


def test_views_have_their_own_options_and_share_bags_and_workers(connect):
    def where(*_):
        return os.environ["BAGFLOW_BAG"], os.environ["OMP_NUM_THREADS"]

    with connect() as pool:
        first = pool.submit(where)
        wide = [pool.options(cores=2).submit(where, pool.submit(bytes, LARGE)) for _ in range(3)]
        assert {future.result()[:2] for future in wide} == {(wide[0].result()[0], "2")}
        assert pool.options(cores=1).submit(where).result()[0] == first.result()[0] != wide[0].result()[0]
        urgent = pool.options(priority=5).submit(where, first).result()
        assert urgent[0] != first.result()[0]
        with pytest.raises(TimeoutError):
            list(pool.options(priority=5).options(timeout=0.1).map(time.sleep, [60]))
        with pytest.raises(bagflow.InputError, match="memory"):
            pool.options(memory="lots")
        with pytest.raises(TypeError, match="not 'name'"):
            pool.options(name="other")


def test_max_workers_spans_the_views(connect, tmp_path):
    def alone(_):
        (tmp_path / "running").mkdir()
        time.sleep(0.02)
        (tmp_path / "running").rmdir()

    with connect(max_workers=1) as pool:
        futures = [pool.options(attempts=1, priority=n % 3).submit(alone, n) for n in range(12)]
    assert [future.exception() for future in futures] == [None] * 12


def test_a_script_on_temporary_agents(mesh, scripts):
    source = """
        import dataclasses, os, bagflow

        @dataclasses.dataclass
        class Point:
            x: int
            padding: bytes = b""

            def twice(self):
                return Point(2 * self.x, self.padding)

        def local_class():
            class Local:
                x = 5
            return Local()

        # No worker runs two calls, so each meets the classes first in its parent's value.
        with bagflow.Executor(2, max_tasks_per_child=1) as pool:
            large = pool.submit(lambda point: point.twice(), pool.submit(Point, 1, bytes(100_000)))
            local = pool.submit(lambda value: value, pool.submit(local_class))
            threads = pool.options(cores=64).submit(os.getenv, "OMP_NUM_THREADS")
        assert large.result() == Point(2, bytes(100_000))
        assert (local.result().x, threads.result()) == (5, "2")

        with bagflow.Executor(1) as pool:
            first = pool.submit(os.getpid).result()
            assert pool.options(timeout=60, memory="1M").submit(os.getpid).result() == first
    """
    scripts.run(mesh, source)


def test_a_named_call_is_reused_while_its_parents_give_the_same(standing_mesh, scripts, tmp_path):
    source = """
        import logging, os, bagflow
        logging.disable()

        def step(label, *parents):
            print(f"{label}:{os.urandom(8).hex()}")  # a reused call shows what it printed when it ran
            return label.encode() * 40_000 + b"".join(parents)

        def read():
            return open("input", "rb").read()

        with bagflow.Executor(name="graph") as pool:
            left = pool.submit(step, "left", pool.submit(read))
            right = pool.options(priority=1).submit(step, "right")
            both = pool.submit(len, pool.submit(bytes.__add__, left, right))
            print(both.result(), pool.submit(lambda parts: parts[0][-3:], [left]).result())
    """
    state = {"XDG_STATE_HOME": str(tmp_path / "state")}

    def run(text):
        scripts.write("input", text)
        *ran, size, end = scripts.run(standing_mesh, source, env=state).split()
        return dict(each.split(":") for each in ran), size, end

    first = run("one")
    assert first[1:] == ("360003", "b'one'")
    assert run("one") == first
    changed = run("other")
    assert changed[1:] == ("360005", "b'her'")
    assert changed[0]["right"] == first[0]["right"]
    assert changed[0]["left"] != first[0]["left"]
