"""Programs that cannot be traced. Unless the agent is root, a traced process gains no privileges from a setuid file."""

import functools
import os
import re
import stat
from collections.abc import Iterable

# These need privileges, or start a helper that does.
_PRIVILEGED = re.compile(
    rb"(?<![\w.-])(?:sudo|doas|pkexec|apptainer|singularity|shifter|enroot|podman|buildah|fusermount3?|sshfs"
    rb"|sendmail|mailx?|crontab)(?![\w.-])|\.AppImage\b"
)
_WORD = re.compile(rb"""[^\s'";&|<>()=`]+""")
_COMMENT = re.compile(rb"^[ \t]*#[^!].*", re.MULTILINE)
_SCRIPT_BYTES = 256 * 1024
_SCRIPT_SUFFIXES = (b".sh", b".bash", b".py", b".R", b".pl")
_SCRIPTS_REMEMBERED = 1024


@functools.cache
def would_lose_privileges() -> bool:
    """Whether tracing takes something away that a task of this process would otherwise have."""
    with open("/proc/self/status", "rb") as status:
        return os.geteuid() != 0 and b"NoNewPrivs:\t1" not in status.read()


def needs_privileges(program: bytes) -> bool:
    try:
        status = os.stat(program)
        if status.st_mode & stat.S_ISUID and status.st_uid != os.geteuid():
            return True
        if status.st_mode & stat.S_ISGID and stat.S_ISREG(status.st_mode) and status.st_gid != os.getegid():
            return True
        return bool(os.getxattr(program, "security.capability"))
    except OSError:
        return False


def mentions_privileges(directory: bytes, arguments: Iterable[bytes]) -> bool:
    """Whether tasks' arguments, or the scripts that they name, speak of a program that needs privileges. May block."""
    for word in {word for argument in arguments for word in (argument, *_WORD.findall(argument))}:
        if _PRIVILEGED.search(word):
            return True
        try:
            status = os.stat(path := os.path.join(directory, word))
        except (OSError, ValueError):
            continue
        may_be_script = status.st_mode & stat.S_IXUSR or path.endswith(_SCRIPT_SUFFIXES)
        if stat.S_ISREG(status.st_mode) and may_be_script and _script_mentions_them(path, status.st_ctime_ns):
            return True
    return False


@functools.lru_cache(_SCRIPTS_REMEMBERED)
def _script_mentions_them(path: bytes, ctime_ns: int) -> bool:
    try:
        with open(path, "rb") as file:
            text = file.read(_SCRIPT_BYTES)
    except OSError:
        return False
    return b"\0" not in text and _PRIVILEGED.search(_COMMENT.sub(b"", text)) is not None
