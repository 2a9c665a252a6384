"""Dask's collections give on a mesh what they give with the synchronous scheduler."""

import io
import logging
import operator
import os
import pkgutil
import threading
import warnings

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import partd
import pytest
from dask.callbacks import Callback
from dask.diagnostics import ProgressBar
from dask.graph_manipulation import bind

import bagflow
from bagflow.executor.dask import scheduler, shuffles, steps
from bagflow.executor.graph.downloads import Downloads
from support.harness import is_running, wait_until

pytestmark = pytest.mark.usefixtures("on_the_mesh")


def frame(partitions=12):
    numbers = np.arange(3000)
    table = pd.DataFrame({"key": numbers * 7 % 31, "x": np.sin(numbers), "name": (numbers % 13).astype(str)})
    return dd.from_pandas(table, npartitions=partitions)


def array():
    return da.random.default_rng(1).random((600, 600), chunks=150)


def words():
    return db.from_sequence([f"w{number * number % 97}" for number in range(2000)], npartitions=20)


COLLECTIONS = {
    "array": lambda: (x := array()) - x.T.mean(axis=0),
    "two reductions": lambda: (x := array()).mean(axis=0) + x.max(axis=1),
    "stencil": lambda: array().map_overlap(lambda block: block + np.roll(block, 1, 0), depth=1).rechunk((600, 100)),
    "groupby": lambda: frame().groupby("name").x.agg(["mean", "std"]),
    "disk shuffle": lambda: frame().shuffle("key"),
    "disk shuffle to more partitions": lambda: frame(3).shuffle("x", npartitions=70),
    "part of a disk shuffle": lambda: frame().shuffle("key").partitions[[5, 2]],
    "disk shuffle into an array": lambda: frame(1).shuffle("key", npartitions=3).x.to_dask_array() + 1,
    "task shuffle": lambda: frame().shuffle("key", shuffle_method="tasks"),
    "bag": lambda: words().map(str.upper).filter(lambda word: "1" in word).frequencies(),
    "bag groupby": lambda: words().groupby(len).map(lambda pair: (pair[0], sorted(pair[1]))),
    "bag groupby of one partition": lambda: words().repartition(1).groupby(len),
    "bag of generators": lambda: words().map_partitions(lambda part: (word * 2 for word in part)).repartition(3),
    "delayed": lambda: dask.delayed(dict)(a=dask.delayed(sum)([dask.delayed(abs)(-n) for n in range(200)])),
}


@pytest.mark.parametrize("make", COLLECTIONS.values(), ids=COLLECTIONS)
def test_results_equal_those_of_the_synchronous_scheduler(make):
    collection = make()
    result, expected = collection.compute(), collection.compute(scheduler="sync")
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(result.sort_index(), expected.sort_index())
    else:
        np.testing.assert_equal(result, expected)


def test_a_disk_shuffle_keeps_the_order_of_each_key_s_rows():
    rows = frame(20).shuffle("key").map_partitions(lambda part: part.assign(rising=part.index.is_monotonic_increasing))
    result = rows.compute()
    assert (len(result), result.rising.all()) == (3000, True)


def test_a_plain_graph_and_its_errors(pool):
    graph = {"x": 1, "y": (operator.add, "x", 10), "z": "y", "unused": (operator.truediv, 1, 0)}
    assert pool.get(graph, "z") == 11
    assert pool.get(graph, [["x", "y"], [], "y"]) == ((1, 11), (), 11)
    with pytest.raises(KeyError, match="absent"):
        pool.get(graph, "absent")
    with pytest.raises(RuntimeError, match="Cycle"):
        pool.get({"a": (abs, "b"), "b": (abs, "a")}, "a")


def test_a_deep_graph_needs_no_recursion(pool):
    graph = {("n", 0): 0} | {("n", number + 1): (operator.add, ("n", number), 1) for number in range(5000)}
    assert pool.get(graph, ("n", 5000)) == 5000


def test_only_the_result_comes_to_the_client_also_after_persist(monkeypatch):
    sizes_bytes, download = [], Downloads.to_memory
    monkeypatch.setattr(
        Downloads, "to_memory", lambda self, blob: sizes_bytes.append(blob.size_bytes) or download(self, blob)
    )
    noise = array().map_blocks(lambda block: np.random.default_rng().random(block.shape)).persist()
    spread = abs(noise - noise.mean()).max().compute()
    assert not sizes_bytes
    values = noise.compute(scheduler="sync")
    assert len(sizes_bytes) == noise.npartitions
    assert spread == pytest.approx(abs(values - values.mean()).max())


def test_a_failure_is_raised_as_it_is_and_ends_the_other_tasks(pool, gate, tmp_path):
    def fail():
        while not list(tmp_path.glob("gate/*.started")):
            threading.Event().wait(0.02)
        raise KeyError("no such station")

    after = dask.delayed(lambda _: (tmp_path / "after").touch())(dask.delayed(gate.hold)("slow"))
    with pytest.raises(KeyError, match="no such station"):
        dask.compute(after, dask.delayed(fail)())
    ((_, _, pid),) = gate.started()
    wait_until(lambda: not is_running(int(pid)), "the end of the other task")
    assert dask.delayed(abs)(-1).compute() == 1
    assert not (tmp_path / "after").exists()


def test_store_fills_an_array_of_the_script():
    source, target = array().map_blocks(lambda block: np.full_like(block, os.getpid())), np.zeros((600, 600))
    stored = da.store(source + 1, target, return_stored=True)
    assert target.all()
    assert os.getpid() + 1 not in target
    np.testing.assert_equal(stored.compute(), target)


WRAPPINGS = {
    "as an argument of delayed": dask.delayed(lambda value: value),
    "bound to another task": lambda collection: bind(collection, dask.delayed(abs)(1)),
}


@pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS)
def test_a_store_that_dask_has_wrapped_fills_the_array_too(wrap):
    target = np.zeros(8)
    wrap(da.store(da.ones(8, chunks=4), target, compute=False)).compute()
    assert target.all()


@pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS)
def test_a_disk_shuffle_of_a_bag_that_dask_has_wrapped_loses_nothing(wrap):
    groups = wrap(words().groupby(len)).compute()
    assert sum(len(group) for _, group in groups) == 2000


@pytest.mark.parametrize("make", [lambda: frame().shuffle("key"), lambda: words().groupby(len)], ids=["frame", "bag"])
def test_a_disk_shuffle_in_an_argument_of_delayed_needs_no_shared_disk(make):
    collection, ran = make(), []
    with Callback(posttask=lambda key, value, *_: ran.append(value)):
        assert dask.delayed(len)(collection).compute() == len(collection.compute(scheduler="sync", callbacks=[]))
    assert ran
    assert not [value for value in ran if isinstance(value, partd.core.Interface)]


@pytest.mark.parametrize(
    "name", [*scheduler._STORES, *scheduler._JOINS, *shuffles._WRITERS, *shuffles._READERS, steps._IDENTITY]
)
def test_dask_still_has_the_functions_that_are_known_by_name(name):
    assert steps.full_name(pkgutil.resolve_name(name)) == name


def test_a_task_that_cannot_be_pickled_runs_in_the_script(pool, caplog):
    here = dask.delayed(lambda: dask.delayed(os.getpid)().compute(scheduler=pool.get) and os.getpid())()
    with caplog.at_level(logging.WARNING, "bagflow"):
        pids = dask.compute(here, dask.delayed(lambda _: os.getpid())(here))
    assert pids[0] == os.getpid() != pids[1]
    assert "cannot be pickled" in caplog.text


def test_a_value_that_many_tasks_read_is_pickled_once(pool):
    class Counted(list):
        def __reduce__(self):
            pickled.append(1)
            return list, (self[:],)

    pickled = []
    graph = {"table": dask.task_spec.DataNode("table", Counted(range(50)))}
    graph |= {("item", n): (operator.getitem, "table", n) for n in range(50)}
    assert pool.get(graph, [("item", n) for n in range(50)]) == tuple(range(50))
    assert len(pickled) == 1


def test_tasks_have_the_settings_of_each_compute_and_may_compute_themselves():
    def look():
        inner = db.range(4, npartitions=2).map(lambda _: os.getpid()).compute()
        return dask.config.get("array.chunk-size"), dask.config.get("mine.n", None), set(inner) == {os.getpid()}

    with dask.config.set({"array.chunk-size": "3MiB", "mine.n": 4, "mine.lock": threading.Lock()}):
        assert dask.delayed(look)().compute() == ("3MiB", 4, True)
    assert dask.delayed(look)().compute() == (dask.config.get("array.chunk-size"), None, True)
    infinite = 1 / da.zeros(4, chunks=2)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        infinite.compute()
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        infinite.compute()


def test_annotations_become_options(tmp_path):
    def flaky():
        with (tmp_path / "tries").open("a") as file:
            file.write("x")
        assert (tmp_path / "tries").read_text() == "xxx"
        return os.environ["OMP_NUM_THREADS"]

    with dask.annotate(retries=2, resources={"CPU": 2, "memory": 1e6}):
        threads = dask.delayed(flaky)()
    assert dask.delayed(lambda first: (first, os.environ["OMP_NUM_THREADS"]))(threads).compute() == ("2", "1")


def test_annotations_of_arrays_and_bags_outlast_dask_s_fusion():
    def threads():
        return int(os.environ["OMP_NUM_THREADS"])

    ones, numbers = da.ones(4, chunks=2), db.range(4, npartitions=2)
    with dask.annotate(resources={"CPU": 2, "GPU": 0}):
        ones = ones.map_blocks(lambda block: block * threads(), meta=ones)
        numbers = numbers.map(lambda _: threads())
    assert dask.compute((ones + 1).sum(), numbers.sum()) == (12, 8)
    assert ones[1:].persist().compute(scheduler="sync").tolist() == [2, 2, 2]


def test_a_resource_that_is_no_number_is_named():
    with dask.annotate(resources={"GPU": "one"}), pytest.raises(bagflow.InputError, match="'GPU' must be a number"):
        dask.delayed(abs)(1).compute()


def test_a_progress_bar_moves_while_tasks_run(gate):
    class Screen(io.StringIO):
        def write(self, text):
            if " 50%" in text:
                gate.open()
            return super().write(text)

    with ProgressBar(out=(screen := Screen()), dt=0.01):
        assert dask.compute(dask.delayed(gate.hold)("slow"), dask.delayed(abs)(-1)) == ("slow", 1)
    assert "100%" in screen.getvalue()


def test_other_callbacks_get_each_value_in_order(pool):
    events = []
    graph = {"a": (bytes, 100_000), "b": (len, "a"), "c": (operator.neg, "b")}
    with Callback(pretask=lambda key, *_: events.append(key), posttask=lambda key, value, *_: events.append(value)):
        pool.get(graph, "c")
    assert events == ["a", bytes(100_000), "b", 100_000, "c", -100_000]
