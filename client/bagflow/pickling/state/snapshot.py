"""Pickles the variables that a definition can reach. `bagflow_common.calls.loading.module_state` sets them."""

import contextvars
import functools
import hashlib
import operator
import pickle
import re
import sys
from collections.abc import Callable, Container, Sequence, Sized
from types import FunctionType, ModuleType
from typing import Any

from bagflow.pickling.bindings import is_constant
from bagflow.pickling.checksums import checksum
from bagflow.pickling.modules import namespace_of
from bagflow.pickling.pickler import CallPickler, is_of_the_script
from bagflow.pickling.references import is_random_generator
from bagflow.pickling.state.code import UserCode, uses_of
from bagflow.pickling.state.libraries import is_assigned_from_outside, library_use
from bagflow.pickling.state.search import ABSENT, Getter, VariableSearch, wrapped_by
from bagflow_common.calls.loading.contents import contents_of, has_contents
from bagflow_common.calls.loading.module_state import (
    Address,
    PartlyBound,
    ProcessBound,
    Variable,
    fingerprint,
    type_name,
)

_MAX_SPLIT_DEPTH = 3

GlobalName = tuple[str, str]  # a module, and a global in it
Path = tuple[Address, ...]  # variables of which each refers to the next
Place = Callable[[Sequence[bytes], Sequence[memoryview]], object]


class GlobalIndex:
    """Tells which global of the user's modules an object is, so that a worker too has only one such object."""

    def __init__(self, user_code: UserCode) -> None:
        self._user_code = user_code

    @functools.cached_property
    def _by_id(self) -> dict[int, GlobalName]:
        """An object counts as the first global that has it."""
        index: dict[int, GlobalName] = {}
        for module, imported in self._user_code.modules().items():
            for name, value in namespace_of(imported).copy().items():
                if id(value) not in index and not name.startswith("__"):
                    index[id(value)] = module, name
        return index

    def find(self, value: object, other_than: Container[Address] = ()) -> GlobalName | None:
        if (
            (found := self._by_id.get(id(value))) is None
            or (found[0], "", found[1]) in other_than
            or is_constant(value)
        ):
            return None
        return found if namespace_of(sys.modules.get(found[0])).get(found[1]) is value else None


class ModuleState:
    """The variables that travel with one definition, and the means to tell whether they have changed since."""

    def __init__(self, user_code: UserCode, index: GlobalIndex, definition: CallPickler, place: Place) -> None:
        """`place` turns a value's pickles and buffers into what a worker loads."""
        self.values: dict[Address, object] = {}  # of the variables that are not as imported
        self.shared: list[object] = []  # must stay alive for as long as calls may use them
        self._user_code, self._globals = user_code, index
        self._version = user_code.version()
        self._variables: dict[Address, Variable] = {}
        self._getters: dict[Address, Getter] = {}
        self._bound: list[object] = []  # what each getter gave
        self._mutable: list[tuple[Path, bytes]] = []  # with the digests of their pickles
        self._roots = _ids_met_by(definition)
        search = VariableSearch(user_code, definition.functions)
        self._note_references(definition, search, place)
        for address, get in library_use(user_code).variables:
            self._read(address, get, search, place)
        for address, get in search.variables():
            self._read(address, get, search, place)
        self._owners: list[Sized] = search.owners
        self._sizes = list(map(len, self._owners))
        self.pickled = pickle.dumps(list(self._variables.values())) if self._variables else b""

    def is_of(self, definition: CallPickler) -> bool:
        return self._roots == _ids_met_by(definition)

    def is_unchanged(self) -> bool:
        if self._version != self._user_code.version():
            return False
        if not (self._getters or self._owners):
            return True
        if not all(map(operator.is_, map(operator.call, self._getters.values()), self._bound)):
            return False
        return list(map(len, self._owners)) == self._sizes and all(
            _digest(*self._pickle(path, self.values[path[-1]])[:2]) == digest for path, digest in self._mutable
        )

    def _read(self, address: Address, get: Getter, search: VariableSearch, place: Place, referrers: Path = ()) -> None:
        if address in self._getters:
            return
        self._getters[address] = get
        self._bound.append(value := get())
        if value is ABSENT:
            return
        if not issubclass(type(value), ModuleType):  # the code that names a module tells what it takes from it
            search.unvisited.append(value)
        if self._is_as_imported(address, value):
            self._variables[address] = address, b"", None, None
            return
        path = (*referrers, address)
        pickled, pickler, sent = self._pickle(path, value)
        self._note_references(pickler, search, place, path)
        digest, described = _digest(pickled, pickler), fingerprint(value) if sent is value else None
        self.values[address] = value
        is_opaque = type(sent) is ProcessBound and not has_contents(value)
        if not is_opaque and (pickler.functions or pickler.classes or not is_constant(value)):
            self._mutable.append((path, digest))
        # The fingerprint also covers the globals that the value refers to.
        version = hashlib.sha256(digest + (described or b"")).digest()[:12]
        self._variables[address] = address, version, described, place([pickled], pickler.buffers)

    def _note_references(self, pickler: CallPickler, search: VariableSearch, place: Place, path: Path = ()) -> None:
        self.shared += (*pickler.shared, *pickler.classes)
        search.unvisited += (*pickler.functions, *pickler.classes, *pickler.imported)
        for module, name in pickler.globals:
            get = functools.partial(vars(sys.modules[module]).get, name, ABSENT)
            self._read((module, "", name), get, search, place, path)

    def _is_as_imported(self, address: Address, value: Any) -> bool:
        module, path, name = address
        if is_random_generator(value):
            return not path and self._is_unseeded(module, name)
        inner = value if type(value) is FunctionType else wrapped_by(value) or value
        if not issubclass(type(inner), FunctionType | type) or is_of_the_script(inner):
            return False
        return (inner.__module__, inner.__qualname__) == (module, f"{path}.{name}" if path else name)

    def _is_unseeded(self, module: str, name: object) -> bool:
        """Copies of a generator that nobody has seeded would draw alike, so each worker keeps its own."""
        texts = [(names.get("__name__"), text) for names, text in self._user_code.texts()]
        made = re.compile(rf"^{name}\b[^=\n]*=[\w. ]+\(\)\s*(#.*)?$", re.MULTILINE)
        seeded = re.compile(rf"\b{name}\.(seed|manual_seed|set_?state|bit_generator)\b|\.{name} *=|global .*\b{name}\b")
        return any(owner == module and made.search(text) for owner, text in texts) and not any(
            seeded.search(text) for _, text in texts
        )

    def _pickle(self, path: Path, value: object) -> tuple[bytes, CallPickler, object]:
        """Also returns what was pickled, in which parts that belong to this process are left out."""
        address = path[-1]
        find_global = functools.partial(self._globals.find, other_than=path)  # so that references form no cycle
        # A library's own variable is what the references to it lead to.
        objects = library_use(self._user_code).objects if self._user_code.owns(address[0]) else {}

        def dump(part: object) -> tuple[bytes, CallPickler]:
            pickler = CallPickler(self._user_code.owns, find_global=find_global, library_objects=objects)
            return pickler.next_pickle(pickler.with_references(part)), pickler

        def split(part: Any, name: object, depth: int) -> object:
            try:
                dump(part)
                return part
            except Exception:
                is_replaced = is_assigned_from_outside(name, self._user_code)
            if type(part) is contextvars.ContextVar:
                value = part.get(ABSENT)
                return PartlyBound(type_name(part), {} if value is ABSENT else {"value": split(value, name, depth + 1)})
            is_users = type(part).__module__ == "__main__" or self._user_code.owns(type(part).__module__)
            items = part if isinstance(part, dict) else namespace_of(part) if is_users else None
            if items and depth < _MAX_SPLIT_DEPTH and all(type(key) in (str, int) for key in items):
                parts = {key: split(item, key, depth + 1) for key, item in items.copy().items()}
                return PartlyBound(type_name(part), parts)
            return ProcessBound(
                type_name(part), is_replaced, bool(depth) or _is_made_on_demand(address), contents_of(part)
            )

        try:
            return *dump(value), value
        except Exception:
            sent = split(value, address[2], 0)
            return *dump(sent), sent


def _is_made_on_demand(address: Address) -> bool:
    """Whether one function both tests and sets the global, as in `if connection is None: connection = ...`."""
    module, path, name = address
    functions = (each for each in namespace_of(sys.modules.get(module)).values() if type(each) is FunctionType)
    uses = (uses_of(function.__code__) for function in functions)
    return not path and any(name in each.assigned and (name,) in each.chains for each in uses)


def _ids_met_by(pickler: CallPickler) -> list[object]:
    return [*map(id, (*pickler.functions, *pickler.classes, *pickler.imported)), *pickler.globals]


def _digest(pickled: bytes, pickler: CallPickler) -> bytes:
    return checksum(pickled, *pickler.buffers)
