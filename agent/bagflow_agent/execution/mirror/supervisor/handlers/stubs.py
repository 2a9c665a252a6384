"""Answers `stat` for a stub, whose hole would otherwise make `du` count nothing."""

import ctypes
import os
import struct

from bagflow_agent.execution.libc import call, libc
from bagflow_agent.execution.trapping.syscalls import AT_FDCWD

_BLOCK_BYTES, _SECTOR_BYTES = 4096, 512
_STATX_BASIC_STATS, _STATX_BTIME = 0x7FF, 0x800
# The numbers of the calls, the sizes of their structs, and the offsets of the blocks in them.
_FSTATAT, _STATX, _STAT_BYTES = (262, 332, 144) if os.uname().machine == "x86_64" else (79, 291, 128)
_STATX_BYTES, _STAT_BLOCKS_AT, _STATX_BLOCKS_AT = 256, 64, 48


def status_bytes(location: bytes, size_bytes: int, is_statx: bool) -> bytes:
    buffer = ctypes.create_string_buffer(_STATX_BYTES if is_statx else _STAT_BYTES)
    address = ctypes.addressof(buffer)
    if is_statx:
        call(libc.syscall, _STATX, AT_FDCWD, location, 0, _STATX_BASIC_STATS | _STATX_BTIME, address)
    else:
        call(libc.syscall, _FSTATAT, AT_FDCWD, location, address, 0)
    sectors = -(-size_bytes // _BLOCK_BYTES) * (_BLOCK_BYTES // _SECTOR_BYTES)
    struct.pack_into("Q", buffer, _STATX_BLOCKS_AT if is_statx else _STAT_BLOCKS_AT, sectors)
    return buffer.raw
