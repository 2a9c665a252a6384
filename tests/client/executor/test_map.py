import concurrent.futures
import contextlib
import itertools
import operator
import random
import sqlite3
import threading
import weakref

import pytest

import bagflow
from support.harness import PATIENCE_S, wait_until


def test_results_come_in_order_and_stop_with_the_shortest_input(pool):
    assert list(pool.map(pow, range(3000), itertools.repeat(2), chunksize=10)) == [n**2 for n in range(3000)]
    assert list(pool.map(abs, [])) == []


def test_an_exception_is_raised_in_its_place(pool):
    results = pool.map(lambda x: 1 / x, [1, 2, 0, 4])
    assert [next(results), next(results)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_generator_is_read_before_map_returns(pool):
    sweep = []
    for scale in (1, 2, 3):
        sweep.append(pool.map(abs, (scale * number for number in range(1000))))
    assert [sum(results) for results in sweep] == [499_500, 999_000, 1_498_500]
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        results = pool.map(sum, database.execute("select 1, 2"))
    assert list(results) == [3]
    with pytest.raises(ZeroDivisionError):
        pool.map(abs, (1 / x for x in (1, 0)))


@pytest.mark.parametrize("name", ["scale", "options"])
def test_a_long_generator_is_refused_once_the_script_has_changed_what_it_reads(pool, name):
    scale, options = 1, {"offset": 0}
    results = pool.map(abs, itertools.islice((scale * n + options["offset"] for n in itertools.count()), 50_000))
    if name == "scale":
        scale = 2
    else:
        options["offset"] = 1
    with pytest.raises(bagflow.InputError, match=f"`{name}`"):
        for number, result in enumerate(results):
            assert result == number


def test_a_long_generator_is_refused_once_the_script_has_drawn_from_its_seeded_generator(pool):
    generator = random.Random(1)
    results = pool.map(abs, (generator.random() for _ in range(10_001)))
    generator.random()
    with pytest.raises(bagflow.InputError, match="random generator"):
        list(results)


def test_a_long_file_is_read_before_map_returns(pool, tmp_path):
    (tmp_path / "lines").write_text("1\n" * 21_000)
    with open(tmp_path / "lines") as lines:
        results = pool.map(int, (line.strip() for line in lines))
    assert sum(results) == 21_000


def test_an_unpicklable_item_or_failing_lazy_input_is_raised_in_its_place(pool):
    def failing():
        yield -1
        raise KeyError("no more")

    for items, error in ((failing(), KeyError), ([-1, threading.Lock()], TypeError)):
        results = pool.map(abs, items, buffersize=5)
        assert next(results) == 1
        with pytest.raises(error):
            next(results)


def test_an_input_that_fails_unheard_is_logged(connect, caplog):
    with connect() as pool:
        pool.map(abs, (1 / x for x in (1, 0)), buffersize=5)
    wait_until(lambda: "ZeroDivisionError" in caplog.text)


def test_a_result_does_not_wait_for_later_input(pool):
    first_was_read = threading.Event()

    def items():
        yield -1
        assert first_was_read.wait(PATIENCE_S)
        yield -2

    results = pool.map(abs, items())
    assert next(results) == 1
    first_was_read.set()
    assert list(results) == [2]


def test_a_million_items_are_read_only_a_little_ahead_of_the_results(pool):
    items = iter(range(1_000_000))
    results = pool.map(abs, (item for item in items))
    for number in range(40_000):
        assert next(results) == number
        assert 1_000_000 - operator.length_hint(items) < number + 20_000
    assert pool.submit(abs, -1).result() == 1
    assert operator.length_hint(items) > 940_000
    results.close()


def test_buffersize_bounds_the_lead(pool):
    pulled = []
    for number, _ in enumerate(pool.map(abs, (pulled.append(n) or n for n in range(20)), buffersize=3), 1):
        assert len(pulled) <= number + 3
    assert len(pulled) == 20


@pytest.mark.parametrize("read", [0, 1])
def test_all_of_it_runs_even_if_nobody_reads_on(connect, tmp_path, read):
    def note(number):
        with open(tmp_path / "ran", "a") as file:
            file.write(f"{number}\n")

    with connect() as pool:
        results = pool.map(note, iter(range(2000)))
        list(itertools.islice(results, read))
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == list(range(2000))
    assert len(list(results)) == 2000 - read


def test_leaving_an_endless_map_early_cancels_the_rest(connect):
    with connect() as pool:
        assert next(square for square in pool.map(lambda x: x * x, itertools.count()) if square > 50) == 64


def test_its_time_out_counts_from_the_call_to_map(pool, gate):
    with pytest.raises(TimeoutError):
        next(pool.map(gate.hold, ["a"], timeout=0.05))


def test_a_cancelling_shutdown_reaches_the_reader(connect, gate):
    pool = connect()
    results = pool.map(gate.hold, itertools.count())
    wait_until(gate.started)
    pool.shutdown(wait=False, cancel_futures=True)
    gate.open()
    with pytest.raises(concurrent.futures.CancelledError):
        list(results)
    pool.shutdown()


def test_a_result_that_the_reader_has_dropped_is_freed(pool):
    results = pool.map(set, [[1], [2]])
    first = weakref.ref(next(results))
    wait_until(lambda: first() is None, timeout_s=10)
    assert list(results) == [{2}]
