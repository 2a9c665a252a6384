"""Command prefixes for agents on poorer machines than the one that runs the tests."""

import sys

# An ordinary user, who owns what the test's user owns.
UNPRIVILEGED = ["unshare", "--map-user=1000", "--map-group=1000"]

# The same, and the one user namespace that is allowed is already in use.
WITHOUT_NAMESPACES = [
    *["unshare", "--map-root-user", "sh", "-c", 'echo 1 > /proc/sys/user/max_user_namespaces && exec "$@"', "sh"],
    *UNPRIVILEGED,
]

_REFUSE = """
import ctypes, os, struct, sys
numbers = {"seccomp": (317, 277), "process_vm_readv": (310, 270), "mount": (165, 40)}
number = numbers[sys.argv[1]][os.uname().machine != "x86_64"]
program = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
assert prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(program), ctypes.addressof(code))) == 0
os.execvp(sys.argv[2], sys.argv[2:])
"""


def refusing(syscall):
    """A machine on which this system call fails with EPERM, as under a sandbox's policy."""
    return [sys.executable, "-c", _REFUSE, syscall]
