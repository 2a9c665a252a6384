"""What belongs to a process or to a machine, and so is referred to rather than copied."""

import ctypes
import functools
import io
import mmap
import os
import pickle
import random
import sys
import threading
from typing import Any

from bagflow_common.calls.loading.module_state import LOCK_TYPES
from bagflow_common.calls.loading.references import connect_proxy, find_in_module, identify_file, local_with, map_file
from bagflow_common.calls.surroundings import is_installed

# A module, and a class of random generators in it. A copy of a library's generator would draw alike in every worker.
_GENERATORS = (("numpy.random", "RandomState"), ("numpy.random", "Generator"), ("torch", "Generator"))


class References:
    """Knows the types of such objects in the libraries that have been imported."""

    def __init__(self) -> None:
        self._modules_seen = 0
        self._array_type: Any = ()
        self._proxy_type: Any = ()
        self._generator_types: tuple[type, ...] = ()
        self._owners: dict[int, tuple[str, str, object]] | None = None

    def reduce(self, value: object) -> object:
        """What `__reduce__` would give, or None for a value that is copied."""
        if len(sys.modules) != self._modules_seen:
            self._note_imports()
        if isinstance(value, self._array_type):
            return _reduce_mapped(value)
        if isinstance(value, self._generator_types):
            owners = self._owners = self._owners or self._find_owners()
            return (find_in_module, owners[id(value)][:2]) if id(value) in owners else None
        if isinstance(value, self._proxy_type):
            return _reduce_proxy(value)
        if _is_of_multiprocessing(type(value)):  # type: ignore[arg-type]
            from bagflow.pickling import sharing

            return sharing.reduce(value)
        if value is os.environ or value is os.environb:
            return find_in_module, ("os", "environ" if value is os.environ else "environb")
        return None

    def reduce_inherited(self, value: Any) -> object:
        """As `reduce`, for what a standard pool's workers can only inherit: a global, or an initializer's argument."""
        if isinstance(value, LOCK_TYPES):
            return (threading.Lock if isinstance(value, LOCK_TYPES[0]) else threading.RLock), ()
        if type(value) is threading.local:
            return local_with, (vars(value),)
        if type(value).__name__ == "TqdmDefaultWriteLock":  # it only guards the terminal
            return type(value), ()
        if type(value) is io.TextIOWrapper and getattr(value, "mode", "") == "a" and _is_at_its_name(value):
            return functools.partial(open, encoding=value.encoding, errors=value.errors), (value.name, "a", 1)
        if isinstance(value, self._array_type) and value.flags.writeable and _may_be_shared(value):
            from bagflow.pickling import sharing

            return sharing.reduce_view(value)
        return None

    def is_generator(self, value: object) -> bool:
        if len(sys.modules) != self._modules_seen:
            self._note_imports()
        return issubclass(type(value), self._generator_types)

    def _note_imports(self) -> None:
        count = len(sys.modules)
        found = (getattr(sys.modules.get(module), name, None) for module, name in _GENERATORS)
        self._generator_types = (random.Random, *filter(None, found))
        self._array_type = getattr(sys.modules.get("numpy"), "ndarray", ())
        self._proxy_type = getattr(sys.modules.get("multiprocessing.managers"), "BaseProxy", ())
        self._owners, self._modules_seen = None, count

    def _find_owners(self) -> dict[int, tuple[str, str, object]]:
        """The generators that are globals of installed modules, each with the best module to import it from."""
        owners: dict[int, tuple[str, str, object]] = {}
        for name, module in sys.modules.copy().items():
            try:
                names = object.__getattribute__(module, "__dict__")  # plain access would make a lazy module load
            except AttributeError:
                continue
            path = names.get("__file__")
            if name not in ("__main__", "__mp_main__") and isinstance(path, str) and is_of_a_library(path):
                for attribute, value in names.copy().items():
                    kind = type(value)
                    if issubclass(kind, self._generator_types) and (id(value) not in owners or name == kind.__module__):
                        owners[id(value)] = name, attribute, value
        return owners


references = References()
is_random_generator = references.is_generator


@functools.lru_cache(1024)
def _is_of_multiprocessing(kind: type) -> bool:
    is_memory = issubclass(kind, ctypes._SimpleCData | ctypes.Array | ctypes.Structure)
    return is_memory or any(str(base.__module__).startswith("multiprocessing.") for base in kind.__mro__)


def _may_be_shared(array: Any) -> bool:
    while (base := getattr(array, "base", None)) is not None:
        array = base
    owner = array.obj if isinstance(array, memoryview) else array
    return isinstance(owner, mmap.mmap | ctypes.Array)


def _is_at_its_name(file: Any) -> bool:
    try:
        return not isinstance(file.name, int) and os.path.samestat(os.stat(file.name), os.fstat(file.fileno()))
    except (OSError, ValueError):
        return False


def is_of_a_library(path: str) -> bool:
    return "/site-packages/" in path or is_installed(path)  # it may be of an environment that this one extends


def _reduce_proxy(proxy: Any) -> object:
    """A manager's proxy leaves its key out, since a child of the client would have inherited it."""
    rebuild, (*arguments, keywords) = proxy.__reduce__()
    return connect_proxy, (rebuild, *arguments, keywords | {"authkey": bytes(proxy._authkey)})


def _reduce_mapped(array: Any) -> object:
    """An array whose writes go to a file. Writes to a copy would be lost."""
    whole = array
    while getattr(whole, "base", None) is not None and not isinstance(whole.base, mmap.mmap):
        whole = whole.base
    if getattr(whole, "mode", None) not in ("r+", "w+") or not array.flags.writeable or not array.size:
        return None
    try:
        path = os.fspath(whole.filename)
        identity = identify_file(path)
    except (TypeError, OSError):
        raise pickle.PicklingError(
            "the file of a writable memmap has no name or is gone, so what a call wrote to it would be lost;"
            " map a named file, or pass a copy"
        ) from None
    start_bytes = array.ctypes.data - whole.ctypes.data
    span = (whole.offset, whole.nbytes, start_bytes)
    return map_file, (path, identity, span, type(array), array.dtype, array.shape, array.strides)
