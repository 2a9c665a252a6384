"""Reads the input of a `map`.

The standard pool reads all of it before `map` returns, so what the script does afterwards cannot change
it. So does this, but for an input that may never end. That is read lazily, and watched for such changes.
"""

import asyncio
import contextlib
import gc
import io
import itertools
import operator
import os
import pickle
import queue
import random
import re
import stat
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence, Sized
from types import BuiltinMethodType, FunctionType, GeneratorType, MethodType
from typing import Any

from bagflow.errors import InputError
from bagflow.pickling.modules import namespace_of
from bagflow.pickling.references import is_random_generator
from bagflow.pickling.state.code import UserCode
from bagflow_proto.limits import GIB

MAX_EAGER_ITEMS = 10_000
_MAX_EAGER_BYTES = GIB
_ITEM_OVERHEAD_BYTES = 64
_WATCH_DRAWS_FROM_ITEMS = MAX_EAGER_ITEMS // 2
_MAX_WATCHED_ITEMS = 1000  # of one list or dictionary
_MAX_WRAPPERS = 8  # such as `islice` and `zip`, around a generator
# An input that waits for one of these is fed by the script, which may need results first.
_CHANNELS = (threading.Event, threading.Condition, threading.Semaphore, queue.Queue, queue.SimpleQueue, asyncio.Queue)
_SEEDING = re.compile(r"seed\(|(?:default_rng|Random|RandomState|Generator)\([^)]")

Arguments = tuple[Any, ...]
_Variables = dict[tuple[int, str], list[object]]  # by the reader and the name: the value and its items


class MapInput:
    """`peek` and `read_ahead` are for the thread that calls `map`, and the rest is for the one that feeds the calls."""

    def __init__(self, iterables: Sequence[Iterable[Any]], is_lazy: bool) -> None:
        sources = [tuple(each) if type(each) is list else each for each in iterables]
        self._items: Iterator[Arguments] = zip(*sources, strict=False)
        self._first: list[Arguments] = []
        self._readers = _readers_in(self._items, _MAX_WRAPPERS)
        self._is_constant = all(type(each) in (tuple, range) for each in sources)
        values = (held[0] for held in _variables(self._readers).values())
        self._is_lazy = is_lazy or any(isinstance(each, _CHANNELS) for each in (*values, *self._readers))
        self._is_finite = any(type(each) is not range and isinstance(each, Sized) for each in sources)
        self._read: queue.SimpleQueue[Arguments | None] = queue.SimpleQueue()
        self._has_rest = False
        self._before: _Variables | None = None  # while the input stands still
        self._files: list[Any] = []  # that the input reads
        self._generators: list[object] = []  # of random numbers, from which it draws
        self._states: dict[str, object] = {}  # of both, while it stands still

    def peek(self) -> Arguments | None:
        """The first call's arguments, unless they must not be read yet."""
        if self._is_constant or not self._is_lazy:
            self._first = list(itertools.islice(self._items, 1))
        return self._first[0] if self._first else None

    def read_ahead(self) -> None:
        """Raises what the input raises."""
        if self._is_constant or self._is_lazy:
            return
        size_bytes = 0
        offsets: dict[object, int] = {}
        drawn: dict[object, bytes] = {}
        try:
            for count, arguments in enumerate(self._items if self._first else (), 2):
                self._read.put(arguments)
                if not self._is_finite:
                    size_bytes += sum(map(sys.getsizeof, arguments), _ITEM_OVERHEAD_BYTES)
                    if count == _WATCH_DRAWS_FROM_ITEMS:
                        drawn = {each: pickle.dumps(each) for each in _generators_of(_variables(self._readers))}
                    if count % MAX_EAGER_ITEMS == 0 or size_bytes >= _MAX_EAGER_BYTES:
                        # An input that is getting on in a file will end, and the script may close the file soon.
                        earlier, offsets = offsets, _offsets_in_files(_readers_in(self._items, _MAX_WRAPPERS))
                        if offsets in ({}, earlier) or size_bytes >= _MAX_EAGER_BYTES:
                            self._watch_rest(list(offsets), drawn)
                            break
        finally:
            self._read.put(None)

    def arguments(self) -> Iterator[Arguments]:
        if self._is_constant or self._is_lazy:
            return itertools.chain(self._first, self._items)
        return itertools.chain(self._first, iter(self._read.get, None), self._rest())

    def note_pause(self) -> None:
        """The input will not be read for a while, so whatever changes meanwhile is the script's doing."""
        if self._has_rest and self._before is None:
            self._before, self._states = _variables(self._readers), self._states_now()

    def _watch_rest(self, files: list[Any], drawn: dict[object, bytes]) -> None:
        """`drawn` has the earlier states of the generators. With no seed, the order of draws does not matter."""
        self._files = files
        self._generators = [each for each, state in drawn.items() if pickle.dumps(each) != state]
        if self._generators and not any(_SEEDING.search(text) for _, text in UserCode().texts()):
            self._generators = []
        self._before, self._states, self._has_rest = _variables(self._readers), self._states_now(), True

    def _states_now(self) -> dict[str, object]:
        states: dict[str, object] = {"the state of a random generator": [*map(pickle.dumps, self._generators)]}
        for file in self._files:
            with contextlib.suppress(ValueError):  # it is closed
                status = os.fstat(file.fileno())
                states[f"the file {file.name}"] = status.st_size, status.st_mtime_ns
        return states

    def _rest(self) -> Iterator[Arguments]:
        while self._has_rest:
            before = self._before
            changed = [] if before is None else self._changed_since(before)
            if (arguments := next(self._items, None)) is None:
                return
            self._before = None
            if changed:
                raise InputError(
                    f"{changed[0]} has changed since `map` was called, and the input uses it. Items after the first"
                    f" {MAX_EAGER_ITEMS:,} are read late; pass a list, or `buffersize` if that is what you want"
                )
            yield arguments

    def _changed_since(self, before: _Variables) -> list[str]:
        now = _variables(self._readers)
        return [
            f"`{key[1]}`"
            for key, held in before.items()
            if len(now.get(key, ())) != len(held) or not all(map(operator.is_, now[key], held))
        ] + [name for name, state in self._states_now().items() if self._states.get(name) != state]


def _offsets_in_files(readers: Sequence[object]) -> dict[object, int]:
    """Of the regular files that are being read."""
    offsets: dict[object, int] = {}
    for file in readers:
        if isinstance(file, io.IOBase):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                if stat.S_ISREG(os.fstat(file.fileno()).st_mode) and file.readable() and hasattr(file, "name"):
                    offsets[file] = os.lseek(file.fileno(), 0, os.SEEK_CUR)
    return offsets


def _generators_of(variables: _Variables) -> list[object]:
    """The random generators that an input may draw from: those that it names, and the libraries' own."""
    values: list[Any] = [random.random, getattr(sys.modules.get("numpy.random"), "random", None)]
    values += itertools.chain.from_iterable(variables.values())
    owners = (each.__self__ if type(each) in (BuiltinMethodType, MethodType) else each for each in values)
    return [each for each in owners if is_random_generator(each) and not isinstance(each, random.SystemRandom)]


def _readers_in(iterator: object, depth: int) -> list[object]:
    """The generators, functions and objects whose code produces an iterator's items."""
    found = [iterator.__self__] if isinstance(iterator, BuiltinMethodType | MethodType) else [iterator]
    if depth and (isinstance(iterator, Iterator) or (type(iterator) is tuple and len(iterator) <= _MAX_WRAPPERS)):
        for inner in gc.get_referents(iterator):
            is_own_function = isinstance(iterator, GeneratorType) and isinstance(inner, FunctionType)
            if (
                isinstance(inner, Iterator | tuple | FunctionType | BuiltinMethodType | MethodType)
                and not is_own_function
            ):
                found += _readers_in(inner, depth - 1)
    return found


def _variables(readers: Sequence[object]) -> _Variables:
    variables: _Variables = {}
    for reader in readers:
        if isinstance(reader, GeneratorType) and (frame := reader.gi_frame):
            names, code, named = frame.f_globals, frame.f_code, dict(frame.f_locals)
        elif isinstance(reader, FunctionType):
            names, code = reader.__globals__, reader.__code__
            cells = zip(code.co_freevars, map(gc.get_referents, reader.__closure__ or ()), strict=True)
            named = {name: contents[0] for name, contents in cells if contents}
        else:
            continue
        named |= {name: names[name] for name in code.co_names if name in names}
        variables |= {(id(reader), name): [value, *_items_of(value, code.co_names)] for name, value in named.items()}
    return variables


def _items_of(value: Any, used_names: Sequence[str]) -> Iterable[object]:
    if isinstance(value, dict | list):
        return list(itertools.islice(value.values() if isinstance(value, dict) else value, _MAX_WATCHED_ITEMS))
    attributes = namespace_of(value)
    return [attributes[name] for name in used_names if name in attributes]
