"""The files that the kernel opens by itself to start a program, unseen by the trap."""

import os
import struct

_HEAD_BYTES = 4096
_ELF_64 = b"\x7fELF\x02"
_PT_INTERP = 3
# See elf(5). Of the file's header: e_phoff, e_phentsize and e_phnum. Of a segment's: p_type, p_offset and p_filesz.
_FILE_HEADER = struct.Struct("=32xQ14xHH")
_SEGMENT_HEADER = struct.Struct("=I4xQ16xQ")


def interpreter_of(location: bytes) -> bytes:
    """The program on a script's first line, a binary's loader, or nothing."""
    try:
        with open(location, "rb", buffering=0) as file:
            head = file.read(_HEAD_BYTES)
            if head.startswith(b"#!"):
                return b"".join(head[2:].partition(b"\n")[0].split()[:1]).partition(b"\0")[0]
            if head.startswith(_ELF_64):
                start, header_bytes, count = _FILE_HEADER.unpack_from(head)
                headers = os.pread(file.fileno(), header_bytes * count, start)
                for index in range(count):
                    kind, offset, size_bytes = _SEGMENT_HEADER.unpack_from(headers, index * header_bytes)
                    if kind == _PT_INTERP:
                        return os.pread(file.fileno(), min(size_bytes, _HEAD_BYTES), offset).partition(b"\0")[0]
    except (OSError, struct.error, OverflowError):  # the kernel will say what is wrong with it
        pass
    return b""
