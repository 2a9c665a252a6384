"""Finds, in a pickle, the strings that may be paths outside the working directory."""

import itertools
import re
from collections.abc import Sequence

# The opcode and length of a short string, and how such a path begins.
_START = re.compile(rb"\x8c(.)(?=/[\w.\x80-\xff]|\.\./)", re.DOTALL)
_MAX_PATHS = 256  # the first paths of a longer list stand for the rest


def paths_in(pickled: bytes) -> Sequence[bytes]:
    if not _START.search(pickled):
        return ()
    starts = itertools.islice(_START.finditer(pickled), _MAX_PATHS)
    found = (pickled[start.end() : start.end() + start[1][0]] for start in starts)
    return [path for path in dict.fromkeys(found) if b"\0" not in path]
