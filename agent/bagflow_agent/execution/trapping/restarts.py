"""Keeps SIGCHLD from failing a trapped call.

A signal interrupts a call that waits for the supervisor, and unless its handler has SA_RESTART, the call fails with
EINTR. No program expects that of `stat`: dash takes the file for missing whenever a background job ends just then.
So each handler of SIGCHLD gets that flag as it is installed. `select`, `poll` and sleeps are interrupted as before.
"""

import contextlib
import os
import struct

from bagflow_agent.execution.trapping import tracee

_RT_SIGACTION = {"x86_64": 13, "aarch64": 134}
_HANDLER_AND_FLAGS = struct.Struct("QQ")  # how the kernel's struct sigaction begins
_SIG_IGN = 1
_SA_RESTART = 0x10000000


def sigaction_number() -> int:
    return _RT_SIGACTION[os.uname().machine]


def add_restart_flag(pid: int, address: int) -> None:
    """`address` is that of the new action, or 0 if the caller only asks for the old one."""
    if not address:
        return
    with contextlib.suppress(OSError, struct.error):
        handler, flags = _HANDLER_AND_FLAGS.unpack(tracee.read_bytes(pid, address, _HANDLER_AND_FLAGS.size))
        if handler > _SIG_IGN and not flags & _SA_RESTART:
            tracee.write_bytes(pid, address, _HANDLER_AND_FLAGS.pack(handler, flags | _SA_RESTART))
