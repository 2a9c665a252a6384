"""What calls see of their functions and arguments, and how much of that travels."""

import functools
import hashlib
import pickle
import random

import cloudpickle
import numpy as np
import pytest

import bagflow
from bagflow.pickling.packer import Packer
from bagflow_common.calls.loading.unpacking import load_call


def travelling_bytes(packed_calls):
    blobs = {blob.digest: blob.size_bytes for _, blobs in packed_calls for blob in blobs}
    return sum(blobs.values()) + sum(len(payload) for payload, _ in packed_calls)


def as_in_a_script(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace


@pytest.mark.parametrize(
    "shared", [np.arange(100_000), [*map(str, range(100_000))], "x" * 800_000, bytes(30_000)], ids=type
)
@pytest.mark.parametrize(
    "call",
    [
        lambda shared, n: (max, ([str(k) for k in range(n % 5)], shared, n), {}),
        lambda shared, n: (max, (n,), {"default": shared}),
        lambda shared, n: (functools.partial(max, shared), (n,), {}),
    ],
    ids=["positional", "keyword", "partial"],
)
def test_a_shared_argument_travels_once(shared, call):
    def bytes_with(argument):
        packer = Packer()
        return travelling_bytes([packer.pack(*call(argument, n)) for n in range(20)])

    size_bytes = len(pickle.dumps(shared))
    copies = 1 if size_bytes > 65_536 else 2  # a small one first rides in its task
    # Calls also carry the library settings that any loaded test module names, so compare with calls that share nothing.
    assert bytes_with(shared) - bytes_with(None) < copies * size_bytes + 20 * 500


def test_functions_and_classes_travel_once():
    script = as_in_a_script(
        "import dataclasses, numpy\n"
        "TABLE = numpy.arange(500_000)\n"
        "@dataclasses.dataclass\n"
        "class Point:\n    x: int\n"
        "def look_up(point):\n    return TABLE[point.x]\n"
    )
    packer = Packer()
    calls = [packer.pack(script["look_up"], (script["Point"](n),), {}) for n in range(200)]
    assert travelling_bytes(calls[:10]) < 1.1 * script["TABLE"].nbytes
    bytes_per_call = (travelling_bytes(calls) - travelling_bytes(calls[:10])) / 190
    assert bytes_per_call < 0.75 * len(cloudpickle.dumps(script["Point"]))


@pytest.mark.parametrize("size", [3, 2_000, 1_000_000])
def test_an_argument_is_seen_as_it_was_at_submit(pool, size):
    array, items = np.zeros(size), [0] * size
    futures = []
    for number in range(4):
        array[-1] = items[-1] = number
        futures.append(pool.submit(lambda array, items: (array[-1], items[-1]), array, items))
    assert [future.result() for future in futures] == [(number, number) for number in range(4)]


@pytest.mark.parametrize("size", [2_000, 1_000_000])
def test_what_a_call_does_to_its_arguments_no_other_call_sees(pool, size):
    def spoil(array, _):
        array += 1
        return array[0]

    assert set(pool.map(functools.partial(spoil, np.zeros(size)), range(30))) == {1}


def test_arguments_that_share_objects_still_do(pool):
    nodes = [object() for _ in range(5000)]
    assert pool.submit(lambda node, *, among: among.index(node), nodes[7], among=nodes).result() == 7
    assert list(pool.map(nodes.index, nodes[:3])) == [0, 1, 2]


def test_a_function_is_seen_as_it_was_at_submit(pool):
    script = as_in_a_script(
        "RATE = 0\nOPTIONS = {}\ndef rate(): return RATE\ndef f(): return rate()\ndef g(): return OPTIONS"
    )
    captured = []

    def closure():
        return len(captured)

    for number in (0, 0, 0, 1, 1, 2):
        script["RATE"] = script["OPTIONS"]["n"] = number
        captured[:] = range(number)
        results = [pool.submit(function).result() for function in (script["f"], script["g"], closure)]
        assert results == [number, {"n": number}, number]


@pytest.mark.parametrize("body", ["grid[:1]", "grid[:, 1]", "(lambda: grid[..., ::-1])()", "grid[1 in {1, 2}, 1:]"])
def test_a_function_may_have_constant_slices(pool, body):
    function, grid = as_in_a_script(f"def f(grid): return {body}")["f"], np.arange(6).reshape(2, 3)
    np.testing.assert_array_equal(pool.submit(function, grid).result(), function(grid), strict=True)


def test_a_worker_keeps_a_functions_globals_between_calls(pool):
    count = as_in_a_script("calls = 0\ndef count(_):\n    global calls\n    calls += 1\n    return calls")["count"]
    assert max(pool.map(count, range(60))) >= 10  # there are six slots


def test_a_returned_instance_leaves_its_class_as_it_was(pool):
    script = as_in_a_script("SCALE = 1\nclass Length:\n    made = 0\n    def scale(self): return SCALE")
    length = pool.submit(script["Length"])
    assert type(length.result()) is script["Length"]
    script["SCALE"], script["Length"].made = 2, 5
    assert pool.submit(lambda same: same, length.result()).result().scale() == 2
    assert script["Length"].made == 5


def test_functions_and_classes_made_by_a_call_come_back(pool):
    def make(number):
        class Box:
            content = number

        return Box(), Box(), lambda: number

    box, other, function = pool.submit(make, 3).result()
    assert (box.content, type(other), function()) == (3, type(box), 3)


def test_arrays_of_every_layout(pool):
    grid = np.arange(40_000).reshape(200, 200)
    arrays = [grid, grid.T, grid[::2, ::3], grid.astype("M8[s]"), grid[:0], *(grid + n for n in range(70))]
    for sent, returned in zip(arrays, pool.submit(list, arrays).result(), strict=True):
        np.testing.assert_array_equal(sent, returned, strict=True)


def test_an_array_of_100_megabytes_goes_out_and_comes_back(pool):
    array = np.arange(12_500_000, dtype=np.int64)
    returned = pool.submit(np.negative, array).result()
    assert returned.flags.writeable
    assert hashlib.sha256(returned).digest() == hashlib.sha256(-array).digest()


def test_large_values_reach_temporary_agents_and_come_back():
    values = [b"a" * size_bytes for size_bytes in (1, 5000, 5000, 3_000_000)]
    with bagflow.Executor(local=1, slots=1) as pool:
        assert list(pool.map(bytes.upper, values)) == [value.upper() for value in values]


def test_a_shared_array_reaches_each_agent_once(pool, standing_mesh):
    def fetched_bytes():
        return {peer["name"]: peer["fetched_bytes"] for peer in standing_mesh.json("peers")}

    before, array = fetched_bytes(), np.random.default_rng(1).random(500_000)
    assert list(pool.map(lambda n, array: array[n], range(60), [array] * 60)) == list(array[:60])
    growth = [size_bytes - before[name] for name, size_bytes in fetched_bytes().items()]
    assert array.nbytes <= max(growth) < 1.5 * array.nbytes


@pytest.mark.parametrize("table", ["numpy.zeros(200_000)", "[0.0] * 200_000"])
def test_a_sweep_sees_each_setting_however_large_the_globals(pool, table):
    script = as_in_a_script(f"import numpy\nCFG = {{}}\nTABLE = {table}\ndef f(): return CFG['lr'], TABLE[-1]")
    futures = []
    for setting in [(1, 0), (2, 0), (3, 0), (3, 7), (1, 0)]:
        script["CFG"]["lr"], script["TABLE"][-1] = setting
        futures.append((pool.submit(script["f"]), setting))
    assert [future.result() for future, _ in futures] == [setting for _, setting in futures]


def test_a_class_is_seen_as_it_was_at_submit(pool):
    script = as_in_a_script(
        "RATE = 0\nclass Base:\n    options = {}\nclass Plain:\n    size = 0\n    def rate(self): return RATE\n"
        "class Model(Base): pass\n"
        "def look(plain, model): return plain.size, plain.rate(), model.options['n'], hasattr(plain, 'odd')\n"
        "def by_name(): return look(Plain(), Model())"
    )
    plain, futures, expected = script["Plain"], [], []
    for number in [0, 1, 1, 2, 0, 1, 2] * 6:
        plain.size = script["RATE"] = script["Base"].options["n"] = number
        if number == 1:
            plain.odd = True
        elif hasattr(plain, "odd"):
            del plain.odd
        futures += [pool.submit(script["look"], plain(), script["Model"]()), pool.submit(script["by_name"])]
        expected += [(number, number, number, number == 1)] * 2
    assert [future.result() for future in futures] == expected


def test_a_worker_keeps_what_a_call_stored_in_a_class(pool):
    script = as_in_a_script(
        "class Model:\n    uses = 0\ndef use(model):\n    Model.uses += 1\n    return model.uses",
    )
    assert max(pool.map(script["use"], [script["Model"]()] * 60)) >= 10  # there are six slots


@pytest.mark.parametrize(
    "source",
    [
        "import dataclasses\n@dataclasses.dataclass(frozen=True)\n"
        "class C:\n    x: list[int] = dataclasses.field(default_factory=list)",
        "import typing\nclass C(typing.NamedTuple):\n    x: int = 1",
        "import enum\nclass C(enum.Enum):\n    RED = 1",
        "import abc\nclass C(abc.ABC):\n    @property\n    def x(self): return super().x",
    ],
    ids=["dataclass", "named tuple", "enum", "abstract"],
)
def test_an_ordinary_class_is_not_pickled_again_for_each_call(source):
    packer, cls = Packer(), as_in_a_script(source)["C"]
    definitions = [packer.define(cls) for _ in range(4)]
    assert definitions[-1] is definitions[-2]


@pytest.mark.parametrize(
    ("source", "draw"),
    [
        ("from random import gauss", "gauss(0, 1)"),
        ("from random import random", "random()"),
        ("from numpy.random import normal", "normal()"),
        ("import numpy\nclass Law: pass\nlaw = Law()\nlaw.state = numpy.random.mtrand._rand", "law.state.rand()"),
    ],
    ids=["method", "built-in method", "numpy", "held as SciPy's distributions hold it"],
)
def test_a_librarys_random_generator_is_the_workers_own(pool, source, draw):
    script = as_in_a_script(f"{source}\ndef f(): return {draw}\ndef g(): return f()")
    assert len({future.result() for future in [pool.submit(script[name]) for name in "fg" * 20]}) == 40


def test_a_generator_of_the_users_is_copied_and_the_environment_is_not(pool):
    assert pool.submit(random.Random(1).random).result() == random.Random(1).random()
    assert pool.submit(np.random.RandomState(1).rand).result() == np.random.RandomState(1).rand()
    assert pool.submit(as_in_a_script("from os import environ\nf = lambda: environ['BAGFLOW_AGENT']")["f"]).result()


def test_calls_fill_a_writable_memmap(pool, tmp_path):
    def fill(part, value):
        part[...] = value
        getattr(part, "flush", int)()

    grid = np.memmap(tmp_path / "grid", "f8", "w+", offset=24, shape=(4, 1000))
    parts = [grid[0], np.asarray(grid)[1], grid[2, ::-2], grid.T[::2, 2]]
    list(pool.map(fill, parts, [1, 2, 3, 4]))
    assert grid[:, -2:].tolist() == [[1, 1], [2, 2], [4, 3], [0, 0]]
    assert pool.submit(fill, grid[3] + 1, 9).result() is None and not grid[3].any()
    assert pool.submit(np.sum, np.memmap(tmp_path / "grid", "f8", "r")).result() == grid.sum()


def test_a_writable_memmap_that_no_agent_sees_is_refused(tmp_path):
    grid = np.memmap(tmp_path / "grid", "f8", "w+", shape=4)
    payload, _ = Packer().pack(len, [grid], {})
    (tmp_path / "grid").rename(tmp_path / "moved")
    (tmp_path / "grid").write_bytes(bytes(32))
    with pytest.raises(OSError, match=r"writable memmap .*grid"):
        load_call(payload)
    (tmp_path / "grid").unlink()
    with pytest.raises(pickle.PicklingError, match="would be lost"):
        Packer().pack(len, [grid], {})


@pytest.mark.parametrize(
    "source",
    [
        "LOG = []\nclass Model:\n    def fit(self, n): LOG.append(n)\ndef f(model, n): model.fit(n); return LOG[-1]",
        "N = None\nclass Model:\n    def fit(self): return N\n"
        "def f(model, n):\n    global N\n    N = n\n    return model.fit()",
        "LOG = []\ndef Model(): return lambda n: LOG.append(n)\ndef f(note, n): note(n); return LOG[-1]",
    ],
    ids=["changed in place", "assigned", "a function as the argument"],
)
def test_a_function_and_its_arguments_have_the_same_globals(pool, source):
    script = as_in_a_script(source)
    function, models = script["f"], [script["Model"]() for _ in range(3)]
    assert [pool.submit(function, model, n).result() for n, model in enumerate(models)] == [0, 1, 2]
    assert list(pool.map(function, models, range(3))) == list(pool.map(function, iter(models), range(3))) == [0, 1, 2]


def test_a_map_sees_its_arguments_classes_as_they_were_when_it_began(pool):
    script = as_in_a_script("CFG = {}\nclass Model: pass\ndef f(model): return model.size, CFG['n']")
    maps = []
    for number in range(3):
        script["Model"].size = script["CFG"]["n"] = number
        maps.append(pool.map(script["f"], [script["Model"]()] * 300))
    assert [set(results) for results in maps] == [{(0, 0)}, {(1, 1)}, {(2, 2)}]
