"""Runs in a worker of a named Executor, and notes the modules, variables and files that its calls use."""

import functools
import importlib
import itertools
import marshal
import os
import re
import sys
from collections.abc import Mapping
from types import FrameType, ModuleType
from typing import Any

from bagflow_agent.execution.footprints.calls.state import (
    OWN_PACKAGES,
    LibraryCaches,
    is_library_file,
    is_users_frame,
    package_of,
    state_digest,
)
from bagflow_agent.execution.footprints.calls.variables import watch_variables
from bagflow_agent.execution.footprints.messages import EXCHANGE_FILE, Fields
from bagflow_common.call_usage import ALL_VARIABLES, KEEPS_ALL, KEEPS_NOTHING, KEEPS_UNOPENED, Usage, encode_trailer

_CACHED_FUNCTION = type(functools.cache(len))
_OPENING_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})
_STARTING_EVENTS = frozenset({"subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "os.fork"})
_EVENTS = _OPENING_EVENTS | _STARTING_EVENTS | {"exec", "ctypes.dlopen", "pickle.find_class"}
_WORD = re.compile(r"""[^\s'",;&|<>()=\[\]]+""")
_PACKAGE = re.compile(r".*/(?:site|dist)-packages/(?:[^/]+\.egg/)?(\w+)")
# These start the worker, its threads and its calls, or only pass a file on.
_NEVER_CACHING = (*OWN_PACKAGES, "__main__", "runpy", "threading", "concurrent", "contextlib", "os", "pathlib", "glob")


class CallObserver:
    """Call `begin` once a call is loaded, and `end` once it has returned or raised.

    The kernel's record says which files a call used. Python's audit events only help to tell which of those files
    the worker may remember in later calls.
    """

    def __init__(
        self, folder: str, mirror_root: str | None, definitions: Mapping[bytes, object], has_initializer: bool
    ) -> None:
        """`mirror_root` is None without a mirror. `definitions` are the functions and classes that the worker keeps."""
        self._id = int.from_bytes(os.urandom(8), signed=True)
        self._position = 0
        self._plain_trailer = b""
        self._directory = os.getcwd()
        self._mirror_root = mirror_root or ""
        self._exchange = _Exchange(folder) if mirror_root is None else None
        self._definitions = definitions
        self._definition_keys: set[bytes] = set()
        self._module_names = set(sys.modules)
        self._module_count = len(sys.modules)
        self._user_namespaces: list[dict[str, Any]] = []
        self._state: int | None = None
        self._known_variables: set[tuple[str, bool]] = set()
        self._known_lookups: set[str] = set()
        self._libraries = LibraryCaches()
        self._is_in_call = False
        self._keeps = KEEPS_NOTHING
        self._is_first_call = True
        self._has_initializer = has_initializer
        self._forget_usage()
        watch_variables(self._note_variable)
        self._watch_import_module()
        sys.addaudithook(self._audit_hook())

    def begin(self) -> None:
        has_loaded = self._is_first_call or len(sys.modules) != self._module_count
        if has_loaded:
            has_run_user_code = self._note_imports() or (self._is_first_call and self._has_initializer)
            self._is_first_call, self._is_eventful = False, True
            if self._exchange:
                self._keep_for_later(self._exchange.take())
            elif has_run_user_code:
                self._keeps = max(self._keeps, KEEPS_UNOPENED)
        if has_loaded or self._definitions.keys() != self._definition_keys:
            self._definition_keys = set(self._definitions)
            self._state = self._state_now()
        self._is_in_call = True

    def end(self, has_succeeded: bool) -> bytes:
        """Returns the trailer for the value of a success."""
        was_in_call, self._is_in_call = self._is_in_call, False
        own = self._exchange.take() if self._exchange else {}
        if len(sys.modules) != self._module_count and self._note_imports():
            self._keeps = KEEPS_ALL  # what the new modules held before the call used them is not known
        if own != {} or not self._exchange:
            before, self._state = self._state, self._state_now()
            if before is None or before != self._state or not was_in_call:
                self._keeps = KEEPS_ALL
        if not (own != {} or self._keeps or self._is_eventful):
            return self._plain_trailer
        self._retained |= self._libraries.take_kept()
        if has_succeeded:
            return self._trailer(own)
        if self._exchange:  # in a mirror, the agent adds this call's reads to those of the next
            if own and not self._keeps:
                retained = self._as_in_footprint(self._retained | self._executed)
                opened = self._as_in_footprint(self._opened)  # compiled code may keep what else it read
                own["read"] = [
                    file
                    for file in own["read"]
                    if file["path"] in retained or (file.get("size_bytes") and file["path"] not in opened)
                ]
            if own or self._keeps or self._retained:
                self._keep_for_later(own)
            self._keeps = KEEPS_NOTHING
        return b""

    def _trailer(self, own: Fields | None) -> bytes:
        self._retained |= self._executed.difference(self._modules.values())
        has_names = bool(self._modules or self._variables or self._found_by_name)
        is_lasting = has_names or bool(self._keeps or self._earlier or self._retained)
        is_lasting |= not self._is_lasting_complete
        self._position += is_lasting
        usage = Usage(
            is_lasting,
            own or None,
            self._earlier,
            own is not None,
            self._is_lasting_complete and (own is not None or not (self._keeps or self._retained)),
            self._keeps,
            self._as_in_footprint(self._opened),
            self._as_in_footprint(self._retained),
            self._has_started_process,
            {name: self._as_in_footprint({path}).pop() for name, path in self._modules.items()},
            self._found_by_name,
            self._variables,
        )
        self._forget_usage()
        self._plain_trailer = encode_trailer(self._id, self._position, None)
        return encode_trailer(self._id, self._position, usage)

    def _forget_usage(self) -> None:
        self._is_eventful = False
        self._earlier: list[tuple[Fields, bool]] = []
        self._is_lasting_complete = True
        self._keeps = KEEPS_NOTHING
        self._opened: set[str] = set()
        self._retained: set[str] = set()
        self._executed: set[str] = set()
        self._has_started_process = False
        self._modules: dict[str, str] = {}
        self._found_by_name: set[str] = set()
        self._variables: dict[str, bool] = {}

    def _keep_for_later(self, footprint: Fields | None) -> None:
        self._is_eventful = True
        if footprint is None:
            self._is_lasting_complete = False
        elif footprint:
            self._earlier.append((footprint, self._has_started_process))
        self._has_started_process = False

    def _state_now(self) -> int | None:
        definitions = (definition for _, definition in sorted(self._definitions.items()))
        return state_digest([*definitions, *self._user_namespaces])

    def _note_imports(self) -> bool:
        """Returns whether one of the new modules is the user's."""
        modules, count_before = sys.modules.copy(), len(self._user_namespaces)
        for name in modules.keys() - self._module_names:
            package = name.partition(".")[0]
            try:
                namespace = object.__getattribute__(modules[name], "__dict__")  # plain access would load a lazy module
            except AttributeError:
                continue
            if package in OWN_PACKAGES or not isinstance(path := namespace.get("__file__"), str):
                self._executed.discard(namespace.get("__file__"))
            elif not is_library_file(path):
                self._modules[name] = path
                self._user_namespaces.append(namespace)
                if path.endswith(".so"):
                    self._note_variable(ALL_VARIABLES, False)
            elif ".popen_" in name:  # `multiprocessing` and loky spawn processes with no audit event
                self._note_variable(ALL_VARIABLES, False)
            elif (name == package or package not in self._module_names) and (place := _PACKAGE.match(path)):
                self._modules[place[1]] = ""  # a package may load a part of itself under a top-level name
        self._module_names, self._module_count, self._is_eventful = set(modules), len(modules), True
        return len(self._user_namespaces) > count_before

    def _as_in_footprint(self, paths: set[str]) -> set[bytes]:
        inside = os.path.join(self._directory, "")
        return {
            os.fsencode("." if path == self._directory else path.removeprefix(inside).removeprefix(self._mirror_root))
            for path in paths
        }

    def _audit_hook(self) -> Any:
        hear = self._hear

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _EVENTS:
                try:  # noqa: SIM105, as the hook runs for every event
                    hear(event, arguments)
                except (OSError, ValueError, RecursionError):  # an error here would be raised in the user's code
                    pass

        return hook

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        first = arguments[0] if arguments else None
        if event in _OPENING_EVENTS:
            if isinstance(first, str | bytes | os.PathLike):
                self._note_open(os.fsdecode(first), sys._getframe(1).f_back)
        elif event in _STARTING_EVENTS:
            self._has_started_process = self._is_eventful = True
            self._opened.update(map(os.path.abspath, _WORD.findall(repr(arguments[:2]))))
            self._note_unseen_reader(sys._getframe(1).f_back)
        elif event == "exec":
            path = getattr(first, "co_filename", "<")
            if not (path.startswith("<") or is_library_file(path)):
                self._executed.add(path)
                self._is_eventful = True
        elif event == "ctypes.dlopen":  # a library that is loaded again is not opened again
            if first and not is_library_file(os.fsdecode(first)) and os.path.exists(first):
                self._keeps = max(self._keeps, KEEPS_UNOPENED)
                self._note_variable(ALL_VARIABLES, False)
        elif isinstance(first, str):
            self._note_lookup(first)

    def _note_open(self, path: str, innermost: FrameType | None) -> None:
        if is_library_file(os.path.dirname(path)):
            return
        frames = _stack(innermost)
        if frames and frames[0].f_code.co_filename.startswith("<frozen import"):
            return
        if path.endswith(".py") and any(package_of(frame.f_globals) == "linecache" for frame in frames):
            return  # for a warning or a traceback
        paths = {os.path.abspath(path)}
        if not self._exchange or ".." in path:  # a footprint then has the path with its links resolved
            paths.add(os.path.realpath(path))
        self._is_eventful = True
        if not self._is_in_call or any(_is_import(frame) or _is_cached(frame) for frame in frames):
            self._retained |= paths
            return
        self._opened |= paths
        for frame in frames:
            if is_library_file(frame.f_code.co_filename) and package_of(frame.f_globals) not in _NEVER_CACHING:
                self._libraries.watch(frame, paths)

    def _note_unseen_reader(self, innermost: FrameType | None) -> None:
        """Of variables. What a library starts as it is imported, such as `ldconfig`, only asks about the machine."""
        if not any(map(_is_import, itertools.takewhile(lambda frame: not is_users_frame(frame), _stack(innermost)))):
            self._note_variable(ALL_VARIABLES, False)

    def _note_variable(self, name: str, is_named_by_user: bool) -> None:
        if (name, is_named_by_user) not in self._known_variables:
            self._known_variables.add((name, is_named_by_user))
            self._variables[name] = is_named_by_user or self._variables.get(name, False)
            self._is_eventful = True

    def _note_lookup(self, module: str) -> None:
        path = getattr(sys.modules.get(module), "__file__", None)
        is_users = isinstance(path, str) and not is_library_file(path) and module.partition(".")[0] not in OWN_PACKAGES
        if self._is_in_call and is_users and module not in self._known_lookups:
            self._known_lookups.add(module)
            self._found_by_name.add(module)
            self._is_eventful = True

    def _watch_import_module(self) -> None:
        """A library may be given a function's name as text. No audit event tells of a module that is loaded already."""
        plain = importlib.import_module

        @functools.wraps(plain)
        def import_module(name: str, package: str | None = None) -> ModuleType:
            module = plain(name, package)
            self._note_lookup(getattr(module, "__name__", name))
            return module

        importlib.import_module = import_module


def _stack(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _is_import(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__"


def _is_cached(frame: FrameType) -> bool:
    return type(frame.f_globals.get(frame.f_code.co_name)) is _CACHED_FUNCTION


class _Exchange:
    """The worker's end of the exchange that `traced` describes."""

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(os.fsencode(folder), EXCHANGE_FILE)
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        self._pid = os.getpid()
        os.write(self._descriptor, b"+")
        self.take()

    def take(self) -> Fields | None:
        """The footprint since the last one: empty if no file was touched, and None if it is not known."""
        if os.pread(self._descriptor, 1, 0) == b"-" or os.getpid() != self._pid:  # a call's child may return too
            return {}
        os.access(self._path, os.F_OK)
        answer = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 1)
        os.ftruncate(self._descriptor, 1)
        try:
            footprint: Fields | None = marshal.loads(answer)
        except EOFError:  # there is no supervisor, or the disk is full
            return None
        return footprint
