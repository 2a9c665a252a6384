"""What a call of a named Executor used. The worker appends it to the call's pickled value, so it travels encrypted.

A worker keeps modules and caches from call to call, so a call may depend on what an earlier call read. A worker
therefore counts its *lasting* uses, and each result tells how many of them came before it ended.
"""

import marshal
import struct
from typing import Any, NamedTuple

# The worker's id, its count of lasting uses, the size of the Usage before this, and 0 for no mirror's footprint.
_TRAILER = struct.Struct(">qIII")
_SIZE_BYTES = 4

# Which of a call's reads may have stayed in the worker, beside `Usage.retained`.
KEEPS_NOTHING, KEEPS_UNOPENED, KEEPS_ALL = range(3)
# Stands for the whole environment, which a child process or the user's compiled code may read unseen.
ALL_VARIABLES = "="


class Usage(NamedTuple):
    """Paths are as in a footprint, and footprints are the fields of that message."""

    is_lasting: bool
    own: dict[str, Any] | None  # None if the call touched no file, or a mirror has the footprint
    # The footprints of loading and of failed calls since the last result, and whether each started a process.
    earlier: list[tuple[dict[str, Any], bool]]
    is_own_complete: bool
    is_lasting_complete: bool
    keeps: int
    opened: set[bytes]  # by the call's Python code
    retained: set[bytes]  # opened by an import, the initializer, or a function or library that has a cache
    has_started_process: bool
    modules: dict[str, bytes]  # the paths of those that the worker has newly imported, empty for a package
    found_by_name: set[str]  # the user's modules that unpickling or `import_module` looked up
    variables: dict[str, bool]  # of the environment, newly read, and whether the user's own code named each


class Trailer(NamedTuple):
    """A value as the client receives it, taken apart."""

    pickle_bytes: int
    worker: int
    position: int
    usage: Usage | None
    mirror_footprint: bytes


def encode_trailer(worker: int, position: int, usage: Usage | None) -> bytes:
    body = marshal.dumps(tuple(usage)) if usage else b""
    return body + _TRAILER.pack(worker, position, len(body), 0)


def encode_mirror_footprint(footprint: bytes) -> bytes:
    """What an agent appends after the worker's trailer."""
    return footprint and footprint + len(footprint).to_bytes(_SIZE_BYTES)


def decode_trailer(value: bytes) -> Trailer:
    end, footprint = len(value), b""
    if size_bytes := int.from_bytes(value[-_SIZE_BYTES:]):
        end -= size_bytes + _SIZE_BYTES
        footprint = value[end:-_SIZE_BYTES]
    end -= _TRAILER.size
    worker, position, size_bytes, _ = _TRAILER.unpack_from(value, end)
    usage = Usage(*marshal.loads(value[end - size_bytes : end])) if size_bytes else None
    return Trailer(end - size_bytes, worker, position, usage, footprint)
