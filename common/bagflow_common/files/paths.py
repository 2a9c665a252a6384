"""Classifies paths by their names. Paths are absolute and normal, and nothing here looks at a disk."""

import re
from collections.abc import Iterator

MAX_LINKS = 40  # Linux follows no more in one path
TEMPORARY = (b"/tmp", b"/var/tmp")
SYSTEM = re.compile(
    rb"/(?:bin|boot|cvmfs|dev|etc|gnu|lib|lib32|lib64|libx32|nix|proc|run(?!/media(?:/|\Z))|sbin|snap|sys|usr"
    rb"|var/(?:backups|cache|lib|lock|log|mail|run|spool))(?=/|\Z)"
)
# In these system directories, a path that the user names is taken for data.
SYSTEM_DATA = re.compile(rb"/(?:dev/shm|usr/(?:local/)?(?:share|src)|var)(?:/|\Z)")
# Hidden names in `~` that are served only to a task that names them.
CREDENTIALS = (
    rb"\.(?:Xauthority|aws|azure|bash_history|config/(?:bagflow|gcloud|gh)|docker|git-credentials|gnupg|kube|mozilla"
    rb"|netrc|npmrc|password-store|pgpass|pki|pypirc|ssh)(?=/|\Z)"
)


def is_system(path: bytes) -> bool:
    return SYSTEM.match(path) is not None


def belongs_to_machine(path: bytes) -> bool:
    """Programs, libraries, devices and settings are the agent's even where a task names them."""
    return is_system(path) and not SYSTEM_DATA.match(path)


def is_within(path: bytes, directory: bytes) -> bool:
    """A directory is within itself."""
    return path == directory or path.startswith(directory.rstrip(b"/") + b"/")


def shown(path: bytes) -> str:
    return (path or b"/").decode(errors="backslashreplace")


def parent_of(path: bytes) -> bytes:
    return path.rpartition(b"/")[0]


def lineage(path: bytes) -> Iterator[bytes]:
    """A path and the directories above it, up to but without the root."""
    while path:
        yield path
        path = parent_of(path)
