"""Checks a `--setup` line, and packs the files that it names."""

import contextlib
import os
import re
import stat

from bagflow.errors import InputError
from bagflow_proto.limits import KIB
from bagflow_proto.v1.bag_pb2 import SetupLine

MAX_LINE_BYTES = 64 * KIB
MAX_FILES_BYTES = 256 * KIB
_WORD = re.compile(rb"""[^\s;&|<>()'"`]+""")


def plan_setup(line: object) -> SetupLine:
    """Raises InputError."""
    if not isinstance(line, str | bytes) or not line.strip() or b"\0" in os.fsencode(line):
        raise InputError(f"--setup must be a shell line, such as 'module load bwa', not {line!r}")
    setup, left_bytes = SetupLine(line=os.fsencode(line)), MAX_FILES_BYTES
    if len(setup.line) > MAX_LINE_BYTES:
        raise InputError(f"--setup is over the limit of {MAX_LINE_BYTES:,} bytes; put it in a file, and source that")
    for path in dict.fromkeys(map(os.path.normpath, _WORD.findall(setup.line))):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            is_inside = not os.path.isabs(path) and not path.startswith(b"../")
            if is_inside and stat.S_ISREG(status.st_mode) and status.st_size <= left_bytes:
                with open(path, "rb") as file:
                    setup.files.add(path=path, mode=stat.S_IMODE(status.st_mode), inline=file.read())
                left_bytes -= status.st_size
    return setup
