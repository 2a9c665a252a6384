"""Carries what the script has done to an object that cannot be pickled, to the like object that a worker has made."""

import contextlib
import io
import marshal
import sys
from types import GeneratorType
from typing import Any


def has_contents(value: object) -> bool:
    connection_type = getattr(sys.modules.get("sqlite3"), "Connection", ())
    return issubclass(type(value), (GeneratorType, io.BufferedReader, connection_type))


def contents_of(value: Any) -> object:
    """A generator's progress, a file's position, or a database that is only in memory. Otherwise None."""
    if type(value) is GeneratorType:
        return value.gi_frame and (value.gi_frame.f_lasti, [*map(_plain_form, value.gi_frame.f_locals.values())])
    if has_contents(value):
        with contextlib.suppress(Exception):  # it is closed, empty, a pipe or another thread's
            if isinstance(value, io.BufferedReader):
                return value.tell()
            cursor = value.cursor()
            cursor.row_factory = None
            if not cursor.execute("pragma database_list").fetchall()[0][2]:  # the main database has no file
                return value.serialize()
    return None


def restore(own: Any, contents: object) -> bool:
    """Returns whether the worker's object now has the client's contents."""
    if type(own) is GeneratorType:
        return contents_of(own) == contents
    if contents is not None and has_contents(own) and contents_of(own) != contents:
        if isinstance(own, io.BufferedReader):
            own.seek(contents)  # type: ignore[arg-type]
        else:
            own.commit()
            own.deserialize(contents)
    return True


def _plain_form(value: Any) -> bytes:
    try:
        return marshal.dumps(value, 2)  # later formats vary with reference counts
    except ValueError:
        return b""
