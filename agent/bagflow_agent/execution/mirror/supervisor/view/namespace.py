"""A mount namespace in which the mirror can be a task's root, with the agent's own directories bound into it."""

import os

from bagflow_agent.execution.libc import call, libc

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000  # linux/sched.h
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000  # linux/mount.h
_MNT_DETACH = 2


def enter(root: bytes) -> bool:
    """Move into a new namespace, if this machine allows all that a mirror does with one."""
    # Ubuntu grants the namespace and then refuses mounts in it. There is no way back, so a child tries first.
    if (pid := os.fork()) == 0:
        try:
            _unshare()
            bind(root, root)
            os.chroot(root)
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(pid, 0)[1]:
        return False
    _unshare()
    return True


def bind(source: bytes, target: bytes) -> None:
    call(libc.mount, source, target, None, _MS_BIND | _MS_REC, None)


def unbind(target: bytes) -> None:
    call(libc.umount2, target, _MNT_DETACH)


def _unshare() -> None:
    try:
        call(libc.unshare, _CLONE_NEWNS)
    except PermissionError:
        user, group = os.geteuid(), os.getegid()
        call(libc.unshare, _CLONE_NEWUSER | _CLONE_NEWNS)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    # The machine's later mounts show here, and none of ours shows there.
    call(libc.mount, None, b"/", None, _MS_SLAVE | _MS_REC, None)
