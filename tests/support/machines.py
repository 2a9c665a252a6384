"""Agents on other and poorer machines than the one that runs the tests."""

import subprocess
import sys

from support.isolation import require_namespaces, with_hidden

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


def ip(line):
    subprocess.run(["ip", *line.split()], check=True)


def attach_machine(name, network):
    """A machine at NETWORK.2 that can reach only this one, at NETWORK.1. Returns the words to run a command there."""
    ip(f"netns add {name}")
    ip(f"link add {name} type veth peer name uplink netns {name}")
    ip(f"address add {network}.1/24 dev {name}")
    ip(f"link set {name} up")
    for line in (f"address add {network}.2/24 dev uplink", "link set uplink up", "link set lo up"):
        ip(f"-n {name} {line}")
    return ["ip", "netns", "exec", name]


def start_away(mesh, count, *options, **keywords):
    require_namespaces()
    return mesh.start_many(count, *options, prefix=with_hidden(mesh.cwd, []), **keywords)
