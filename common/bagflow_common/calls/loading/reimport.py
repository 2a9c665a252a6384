"""Keeps a worker's import of a module from repeating the writes that the client's import has made."""

import builtins
import contextlib
import io
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def sparing_files() -> Iterator[None]:
    """What this thread writes meanwhile to existing files is dropped. A file that stays open is appended to later."""
    real_open, thread = builtins.open, threading.get_ident()
    diverted: list[tuple[weakref.ref[Any], Any]] = []
    is_active = True  # a module may keep the function below

    def open_sparingly(file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
        overwrites = mode.strip("bt") in ("w", "a") and keywords.get("opener") is None
        if not (is_active and overwrites and threading.get_ident() == thread and _was_there_before(file)):
            return real_open(file, mode, *arguments, **keywords)
        keywords["opener"] = _open_null
        stream = real_open(file, mode, *arguments, **keywords)
        diverted.append((weakref.ref(stream), os.path.abspath(file)))
        return stream

    builtins.open = io.open = open_sparingly
    try:
        yield
    finally:
        builtins.open = io.open = real_open
        is_active = False
        for reference, path in diverted:
            if (stream := reference()) is not None and not stream.closed:
                stream.flush()
                descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
                os.dup2(descriptor, stream.fileno(), inheritable=False)
                os.close(descriptor)


def _open_null(path: object, flags: int) -> int:
    return os.open(os.devnull, os.O_WRONLY)


def _was_there_before(file: Any) -> bool:
    """An empty file in the temporary directory is one that this import has just made."""
    import tempfile

    if isinstance(file, int) or not os.path.isfile(file):
        return False
    return bool(os.path.getsize(file)) or os.path.dirname(os.fsdecode(file)) != tempfile.gettempdir()
