"""The kernel's side: the filter, and the listener on which its notifications come. See seccomp_unotify(2)."""

import contextlib
import ctypes
import errno
import fcntl
import os
import signal
import struct
import sys
from collections.abc import Container
from typing import NamedTuple

from bagflow_agent.execution.libc import call, libc
from bagflow_agent.execution.trapping import restarts, syscalls, tracee
from bagflow_agent.execution.trapping.syscalls import Arguments, Syscall

# For each machine: its AUDIT_ARCH, and the number of the seccomp call.
_MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
# linux/prctl.h and linux/seccomp.h
_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = 1
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 4, 8, 32
_ALLOW, _NOTIFY, _NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.ENOSYS
_RECEIVE, _SEND, _ID_VALID, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40082104
_CONTINUE = _SYNC_WAKE_UP = 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_NOTIFICATION_BYTES = _NOTIFICATION.size
_FIRST_REGISTER = 6  # among its fields
_NO_LOOKUP = 0, 0
_RESPONSE = struct.Struct("QqiI")
# linux/bpf_common.h, and the offsets in struct seccomp_data
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16

Instruction = tuple[int, int, int, int]  # code, jump if true, jump if false, operand


class Trap(NamedTuple):
    """A system call that waits for an answer."""

    id: int
    pid: int  # of the thread
    operation: str  # ESCAPE too for a program of another architecture, whose calls cannot be read
    arguments: Arguments


def _numbered() -> dict[int, Syscall]:
    machine = os.uname().machine
    if sys.platform != "linux" or machine not in _MACHINES:
        raise OSError(errno.ENOSYS, f"it takes Linux on {' or '.join(_MACHINES)}")
    return {number: each for each in syscalls.TRAPPED if (number := getattr(each, machine)) is not None}


def _lookups(numbered: dict[int, Syscall]) -> dict[int, tuple[int, int]]:
    """For calls that may only look: which field of a notification has the path, and which an open's flags, or 0."""
    lookups = {}
    for number, syscall in numbered.items():
        _, path_at, flags_at, *_ = syscall.arguments(range(_FIRST_REGISTER, _FIRST_REGISTER + 6))
        if syscall.operation in (syscalls.STAT, syscalls.STATX, syscalls.ACCESS, syscalls.READLINK):
            lookups[number] = path_at, 0
        elif syscall.name in ("open", "openat"):
            lookups[number] = path_at, flags_at
    return lookups


def _program(numbered: dict[int, Syscall], architecture: int) -> list[Instruction]:
    notify, allow, refuse = ((_RETURN, 0, 0, action) for action in (_NOTIFY, _ALLOW, _NO_SUCH_CALL))
    program = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_IF_EQUAL, 1, 0, architecture), notify]
    program += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_AT_LEAST, 0, 1, syscalls.FIRST_UNKNOWN), refuse]
    for number in syscalls.REFUSED:
        program += [(_IF_EQUAL, 0, 1, number), refuse]
    if_child_signal = [(_LOAD, 0, 0, _ARGUMENTS_AT), (_IF_EQUAL, 0, 1, signal.SIGCHLD), notify, allow]
    program += [(_IF_EQUAL, 0, len(if_child_signal), restarts.sigaction_number()), *if_child_signal]
    for number, syscall in numbered.items():
        body = [notify]
        if condition := syscall.only_with or syscall.only_without:
            position, bits = condition
            body = [(_LOAD, 0, 0, _ARGUMENTS_AT + 8 * position), (_IF_ANY_BIT, 0, 1, bits)]
            body += [notify, allow] if syscall.only_with else [allow, notify]
        program += [(_IF_EQUAL, 0, len(body), number), *body]
    return [*program, allow]


def install_filter() -> int:
    """Trap this thread and all that it starts, for good. Returns the listener, and raises OSError."""
    numbered = _numbered()
    architecture, seccomp = _MACHINES[os.uname().machine]
    program = _program(numbered, architecture)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    if os.geteuid() != 0:
        call(libc.prctl, _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    # Without SPEC_ALLOW, older kernels slow a filtered process down against side channels.
    flags = _NEW_LISTENER | _SPEC_ALLOW
    try:
        return call(libc.syscall, seccomp, _SET_MODE_FILTER, flags | _WAIT_KILLABLE_RECV, header)
    except OSError:  # before Linux 5.19, or root in a container, who needs NO_NEW_PRIVS like anybody
        call(libc.prctl, _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    with contextlib.suppress(OSError):
        return call(libc.syscall, seccomp, _SET_MODE_FILTER, flags | _WAIT_KILLABLE_RECV, header)
    return call(libc.syscall, seccomp, _SET_MODE_FILTER, flags, header)


class Listener:
    """Receives trapped calls from the kernel, and answers them."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._numbered = _numbered()
        self._architecture = _MACHINES[os.uname().machine][0]
        self._lookups = _lookups(self._numbered)
        self._sigaction = restarts.sigaction_number()
        with contextlib.suppress(OSError):  # from Linux 6.6 on, the two sides take turns on one core
            fcntl.ioctl(descriptor, _SET_FLAGS, _SYNC_WAKE_UP)

    def receive(self) -> Trap | None:
        """Call it when the descriptor is readable. None means that there is nothing to answer after all."""
        buffer = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self.descriptor, _RECEIVE, buffer)
        except (FileNotFoundError, InterruptedError):
            return None
        return self._decode(buffer)

    def wait(self, visible: Container[bytes], readable: Container[bytes]) -> Trap | None:
        """Like `receive`, but it blocks, and lets calls go on that only look at a visible path or open a readable one.

        Most calls are such, for libraries and locales, so this loop sets what a trap costs.
        """
        descriptor, lookups, architecture, ioctl = self.descriptor, self._lookups, self._architecture, fcntl.ioctl
        unpack, pack, peek_path = _NOTIFICATION.unpack, _RESPONSE.pack, tracee.path_peeker()
        while True:
            buffer = bytearray(_NOTIFICATION_BYTES)
            try:
                ioctl(descriptor, _RECEIVE, buffer)
                fields = unpack(buffer)
                path_at, flags_at = lookups.get(fields[3], _NO_LOOKUP)
                if not path_at or fields[4] != architecture or (flags_at and fields[flags_at] & syscalls.WRITE_ACCESS):
                    return self._decode(buffer)
                if peek_path(fields[1], fields[path_at]) not in (readable if flags_at else visible):
                    return self._decode(buffer)
                ioctl(descriptor, _SEND, pack(fields[0], 0, 0, _CONTINUE))
            except (FileNotFoundError, InterruptedError):
                return None

    def _decode(self, buffer: bytearray) -> Trap | None:
        trap_id, pid, _, number, architecture, _, *registers = _NOTIFICATION.unpack(buffer)
        if architecture != self._architecture:
            return Trap(trap_id, pid, syscalls.ESCAPE, (syscalls.AT_FDCWD, 0, 0))
        if number == self._sigaction:
            restarts.add_restart_flag(pid, registers[1])
            self._send(_RESPONSE.pack(trap_id, 0, 0, _CONTINUE))
            return None
        syscall = self._numbered[number]
        return Trap(trap_id, pid, syscall.operation, syscall.arguments(registers))

    def resume(self, trap: Trap) -> None:
        """Let the kernel perform the call."""
        self._send(_RESPONSE.pack(trap.id, 0, 0, _CONTINUE))

    def finish(self, trap: Trap, error_number: int = 0) -> None:
        """End the call without performing it."""
        self._send(_RESPONSE.pack(trap.id, 0, -error_number, 0))

    def is_waiting(self, trap: Trap) -> bool:
        try:
            fcntl.ioctl(self.descriptor, _ID_VALID, struct.pack("Q", trap.id))
        except FileNotFoundError:
            return False
        return True

    def _send(self, response: bytes) -> None:
        try:  # noqa: SIM105, as this runs for every trapped call
            fcntl.ioctl(self.descriptor, _SEND, response)
        except FileNotFoundError:  # the caller was killed or interrupted
            pass
