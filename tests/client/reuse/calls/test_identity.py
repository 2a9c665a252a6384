"""Digests of values and of modules' text."""

import collections
import os
import pickle
import subprocess
import sys
import threading
import time

import numpy
import pytest

from bagflow.executor.resuming.identity.modules import UserModules
from bagflow.executor.resuming.identity.packages import Packages
from bagflow.executor.resuming.identity.values import Unidentifiable, ValueHasher

AWKWARD_VALUES = """
import abc, collections, dataclasses, datetime, decimal, enum, fractions, functools, logging, pathlib, re, typing
import numpy
from bagflow.executor.resuming.identity.values import ValueHasher
T = typing.TypeVar("T")
class Mode(enum.Flag):
    A = 1
    B = 2
class Pair(typing.NamedTuple):
    left: str
    right: frozenset = frozenset("abcdef")
class Base(abc.ABC, typing.Generic[T]):
    __slots__ = ("slot",)
    @abc.abstractmethod
    def must(self) -> "list[T]": ...
    @property
    def size(self): return 1
    @classmethod
    def make(cls): return cls()
@dataclasses.dataclass
class Node(Base[int]):
    tags: set = dataclasses.field(default_factory=set)
    action: typing.Callable = lambda: None
    def must(self): return super().must()
    @functools.cached_property
    def slow(self): return 2
class Tags(set): ...
@functools.cache
def fib(n): return n if n in {"x", "y", "z", 0, 1} else fib(n - 1) + fib(n - 2)
ring = Node({"p", "q", "r"})
ring.next = ring
values = [
    Mode.A | Mode.B, Pair("l"), ring, Tags("uvwxyz"), fib, {Pair("a"), Pair("b"), Pair("c")}, {("k", "l"), ("m", "n")},
    collections.defaultdict(set, a=set("abc")), datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), re.compile("a+"),
    decimal.Decimal("1.5"), fractions.Fraction(1, 3), pathlib.Path("a/b"), logging.getLogger("x"), range(3), ring.must,
    numpy.arange(12).reshape(3, 4)[:, ::2], numpy.array([{"a", "b", "c"}, None]), numpy.random.default_rng(1),
    numpy.float32(2), numpy.zeros(2, "M8[s]"), numpy.array(3.0), numpy.sin, functools.partial(max, key=len), type(None),
]
for value in values:
    print(ValueHasher().digest(value).hex(), type(value))
"""


def digest(value):
    return ValueHasher().digest(value)


def test_digests_are_the_same_in_every_process(mesh):
    def digests(seed, text):
        command = [sys.executable, "-c", text]
        return subprocess.check_output(command, env=mesh.env | {"PYTHONHASHSEED": seed}, text=True).splitlines()

    first = digests("1", AWKWARD_VALUES)
    assert digests("2", AWKWARD_VALUES.replace("\nclass", "\n\n# A comment.\nclass")) == first
    assert len({line.split()[0] for line in first}) == len(first) == 25


def test_values_that_a_call_can_tell_apart_have_different_digests():
    row, array = [1], numpy.arange(6)
    values = [
        *(1, 1.0, True, "1", b"1", bytearray(b"1"), 0.0, -0.0, None, "None", ..., "Ellipsis", (), [], {}, set()),
        *((1,), [1], {1}, frozenset([1]), [[1]], [[], [1]], [[1], []], ["ab", "c"], ["a", "bc"]),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, collections.OrderedDict(a=1, b=2), [row, row], [row, [1]]),
        *(array, array + 1, array.reshape(2, 3), array.reshape(3, 2), array.view("f8"), array[::-1]),
        *(numpy.ma.array(array), numpy.ma.array(array, mask=array > 2), lambda: 1, lambda: 2, lambda x: 1),
    ]
    assert len(set(map(digest, values))) == len(values)


def test_accidents_of_identity_and_layout_do_not_count():
    text, array = "some text", numpy.arange(12.0).reshape(3, 4)[:, 1:3]
    assert digest([text, text, (text, [])]) == digest([text, " ".join(text.split()), (text, [])])
    assert digest(array) == digest(array.copy()) == digest(pickle.loads(pickle.dumps(array)))


def test_a_writable_memmap_has_no_digest_and_a_lock_has_one(tmp_path):
    with pytest.raises(Unidentifiable, match="memmap"):
        digest([numpy.memmap(tmp_path / "shared", "u1", "w+", shape=4)])
    assert digest(threading.Lock()) == digest(threading.Lock())


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("def f(): return 0\ndef g(): return EDIT", False),
        ("def f(): return 0\nX = EDIT", False),
        ("def f(): return 0\nif __name__ == '__main__': print(EDIT)", False),
        ("def f(): return A()\nclass A: ...\nclass B(A): x = EDIT", False),
        ("from .other import used, unused\ndef f(): return unused()", False),
        ("def f():\n import pkg.other\n return pkg.other.unused()", False),
        ("import numpy.partEDIT\ndef f(): return 0\ndef g(): return numpy.partEDIT", False),
        ("import numpy.partEDIT\ndef f(): return numpy.pi", True),
        ("from numpy import partEDIT\ndef f(): return 0", True),
        ("def f(): return g()\ndef g(): return EDIT", True),
        ("T = {}\ndef f(): return T\nT['k'] = EDIT", True),
        ("import random\nrandom.seed(EDIT)\ndef f(): return random.random()", True),
        ("def f(): return 0\n@register\ndef g(): return EDIT", True),
        ("def f(): return A.__subclasses__()\nclass A: ...\nclass B(A): x = EDIT", True),
        ("def f(): return globals()['g']()\ndef g(): return EDIT", True),
        ("def f(): return [X for _ in ()]\ntry: X = EDIT\nexcept OSError: pass", True),
        ("from .other import *\ndef f(): return used()", True),
        ("from .other import used as f", True),
        ("from . import other\ndef f(name): return getattr(other, name)", True),
        ("def f():\n from .other import used\n return used()", True),
        ("def f():\n import pkg.other as o\n return o.used()", True),
        ("def f():\n import pkg.other\n return pkg.other.used()", True),
    ],
)
def test_an_edit_of_a_module_counts_if_the_function_can_reach_it(text, counts):
    def reach(edit):
        texts = {"pkg": "", "pkg.main": text, "pkg.other": "def used(): return EDIT\ndef unused(): return 0"}
        files = {
            name: ("/pkg/__init__.py" if name == "pkg" else f"/{name}.py", each.replace("EDIT", edit).encode())
            for name, each in texts.items()
        }
        return UserModules(files.get, Packages()).reach(frozenset([("pkg", "main", "f")]), frozenset()).digest

    assert (reach("1") != reach("2")) == counts


def test_an_editable_module_that_changes_during_the_run_is_in_doubt(tmp_path, monkeypatch):
    (tmp_path / "editable.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    modules = UserModules({}.get, Packages())
    assert not modules.doubt("editable")
    os.utime(tmp_path / "editable.py", (0, time.time()))
    assert "was edited while they ran" in modules.doubt("editable")
