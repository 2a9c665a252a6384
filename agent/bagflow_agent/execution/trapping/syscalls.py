"""The system calls that name a file, each in the form of its modern `at` variant."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

# linux/fcntl.h
AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW = 0x100
AT_SYMLINK_FOLLOW = 0x400
AT_EMPTY_PATH = 0x1000
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2  # linux/fs.h
WRITE_ACCESS = os.O_WRONLY | os.O_RDWR  # among open's flags
_NEW_NAMESPACES = 0x10020000  # CLONE_NEWUSER | CLONE_NEWNS, of linux/sched.h

# What a call does. The arguments begin with a directory descriptor, the address of a path, and flags.
# An address of 0, or an empty path, means the descriptor's own file.
OPEN = "open"  # the flags are open's
STAT = "stat"  # then the address of a struct stat
STATX = "statx"  # then the address of a struct statx
ACCESS = "access"  # learns only that the path is there, and what may be done with it
READLINK = "readlink"
EXECUTE = "execute"
SET_ATTRIBUTES = "set attributes"
TRUNCATE = "truncate"
CREATE = "create"  # a directory, symbolic link or pipe
REMOVE = "remove"
RENAME = "rename"  # then the descriptor and the address of the new path; renameat2 adds its flags to the others
LINK = "link"  # then the descriptor and the address of the new path
CONNECT = "connect"  # the address is that of a sockaddr, and its length stands for the flags
BIND = "bind"  # the same
ESCAPE = "escape"  # from now on paths may mean something else, as in a container

Arguments = tuple[int, ...]


class Syscall(NamedTuple):
    """One system call: its numbers, what it does, and where its arguments are."""

    name: str
    x86_64: int
    aarch64: int | None
    operation: str
    arguments: Callable[[Sequence[int]], Arguments]
    # It is trapped only if the argument at this position has some of these bits, or none of them.
    only_with: tuple[int, int] | None = None
    only_without: tuple[int, int] | None = None


def _path(registers: Sequence[int]) -> Arguments:
    return AT_FDCWD, registers[0], 0


def _link_itself(registers: Sequence[int]) -> Arguments:
    return AT_FDCWD, registers[0], AT_SYMLINK_NOFOLLOW


def _at(registers: Sequence[int]) -> Arguments:
    return registers[0], registers[1], 0


def _link_itself_at(registers: Sequence[int]) -> Arguments:
    return registers[0], registers[1], AT_SYMLINK_NOFOLLOW


def _descriptor(registers: Sequence[int]) -> Arguments:
    return registers[0], 0, 0


def _rename_at(registers: Sequence[int]) -> Arguments:
    return *_link_itself_at(registers), registers[2], registers[3]


def _link_at(registers: Sequence[int]) -> Arguments:
    flags = 0 if registers[4] & AT_SYMLINK_FOLLOW else AT_SYMLINK_NOFOLLOW
    return registers[0], registers[1], flags, registers[2], registers[3]


def _two_paths(registers: Sequence[int]) -> Arguments:
    return *_link_itself(registers), AT_FDCWD, registers[1]


def _socket_address(registers: Sequence[int]) -> Arguments:
    return AT_FDCWD, registers[1], registers[2]


def _nothing(registers: Sequence[int]) -> Arguments:
    return AT_FDCWD, 0, 0


# The numbers are those of the kernel's asm/unistd_64.h and asm-generic/unistd.h.
TRAPPED = (
    Syscall("openat", 257, 56, OPEN, lambda r: (r[0], r[1], r[2])),
    # The C library makes `fstat` of these two, with AT_EMPTY_PATH.
    Syscall("newfstatat", 262, 79, STAT, lambda r: (r[0], r[1], r[3], r[2]), only_without=(3, AT_EMPTY_PATH)),
    Syscall("statx", 332, 291, STATX, lambda r: (r[0], r[1], r[2], r[4]), only_without=(2, AT_EMPTY_PATH)),
    Syscall("open", 2, None, OPEN, lambda r: (AT_FDCWD, r[0], r[1])),
    Syscall("creat", 85, None, OPEN, lambda r: (AT_FDCWD, r[0], os.O_WRONLY | os.O_CREAT | os.O_TRUNC)),
    Syscall("stat", 4, None, STAT, lambda r: (*_path(r), r[1])),
    Syscall("lstat", 6, None, STAT, lambda r: (*_link_itself(r), r[1])),
    Syscall("access", 21, None, ACCESS, _path),
    Syscall("faccessat", 269, 48, ACCESS, _at),
    Syscall("faccessat2", 439, 439, ACCESS, lambda r: (r[0], r[1], r[3])),
    Syscall("chdir", 80, 49, ACCESS, _path),
    Syscall("statfs", 137, 43, ACCESS, _path),
    Syscall("setxattr", 188, 5, ACCESS, _path),
    Syscall("lsetxattr", 189, 6, ACCESS, _link_itself),
    Syscall("getxattr", 191, 8, ACCESS, _path),
    Syscall("lgetxattr", 192, 9, ACCESS, _link_itself),
    Syscall("listxattr", 194, 11, ACCESS, _path),
    Syscall("llistxattr", 195, 12, ACCESS, _link_itself),
    Syscall("removexattr", 197, 14, ACCESS, _path),
    Syscall("lremovexattr", 198, 15, ACCESS, _link_itself),
    Syscall("inotify_add_watch", 254, 27, ACCESS, lambda r: (AT_FDCWD, r[1], 0)),
    Syscall("name_to_handle_at", 303, 264, ACCESS, _at),
    Syscall("readlink", 89, None, READLINK, _link_itself),
    Syscall("readlinkat", 267, 78, READLINK, _link_itself_at),
    Syscall("execve", 59, 221, EXECUTE, _path),
    Syscall("execveat", 322, 281, EXECUTE, lambda r: (r[0], r[1], r[4])),
    Syscall("chmod", 90, None, SET_ATTRIBUTES, _path),
    Syscall("fchmod", 91, 52, SET_ATTRIBUTES, _descriptor),
    Syscall("fchmodat", 268, 53, SET_ATTRIBUTES, _at),
    Syscall("fchmodat2", 452, 452, SET_ATTRIBUTES, lambda r: (r[0], r[1], r[3])),
    Syscall("chown", 92, None, ACCESS, _path),
    Syscall("lchown", 94, None, ACCESS, _link_itself),
    Syscall("fchownat", 260, 54, ACCESS, lambda r: (r[0], r[1], r[4])),
    Syscall("utime", 132, None, SET_ATTRIBUTES, _path),
    Syscall("utimes", 235, None, SET_ATTRIBUTES, _path),
    Syscall("futimesat", 261, None, SET_ATTRIBUTES, _at),
    Syscall("utimensat", 280, 88, SET_ATTRIBUTES, lambda r: (r[0], r[1], r[3])),
    Syscall("truncate", 76, 45, TRUNCATE, _path),
    Syscall("ftruncate", 77, 46, TRUNCATE, _descriptor),
    Syscall("mkdir", 83, None, CREATE, _link_itself),
    Syscall("mkdirat", 258, 34, CREATE, _link_itself_at),
    Syscall("mknod", 133, None, CREATE, _link_itself),
    Syscall("mknodat", 259, 33, CREATE, _link_itself_at),
    Syscall("symlink", 88, None, CREATE, lambda r: _link_itself(r[1:])),
    Syscall("symlinkat", 266, 36, CREATE, lambda r: _link_itself_at(r[1:])),
    Syscall("unlink", 87, None, REMOVE, _link_itself),
    Syscall("rmdir", 84, None, REMOVE, _link_itself),
    Syscall("unlinkat", 263, 35, REMOVE, _link_itself_at),
    Syscall("rename", 82, None, RENAME, _two_paths),
    Syscall("renameat", 264, 38, RENAME, _rename_at),
    Syscall("renameat2", 316, 276, RENAME, lambda r: (r[0], r[1], r[4] | AT_SYMLINK_NOFOLLOW, r[2], r[3])),
    Syscall("link", 86, None, LINK, _two_paths),
    Syscall("linkat", 265, 37, LINK, _link_at),
    Syscall("connect", 42, 203, CONNECT, _socket_address),
    Syscall("bind", 49, 200, BIND, _socket_address),
    Syscall("clone", 56, 220, ESCAPE, _nothing, only_with=(0, _NEW_NAMESPACES)),
    Syscall("unshare", 272, 97, ESCAPE, _nothing, only_with=(0, _NEW_NAMESPACES)),
    Syscall("setns", 308, 268, ESCAPE, _nothing),
    Syscall("chroot", 161, 51, ESCAPE, _nothing),
    Syscall("pivot_root", 155, 41, ESCAPE, _nothing),
    Syscall("mount", 165, 40, ESCAPE, _nothing),
    Syscall("move_mount", 429, 429, ESCAPE, _nothing),
)

# These would pass the trap by. They fail as on an older kernel, and programs then take the usual way.
REFUSED = (425, 437)  # io_uring_setup and openat2
FIRST_UNKNOWN = 463  # that and later ones fail too, as some of them take paths
