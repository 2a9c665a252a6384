"""Which of a home's paths tasks may see. Paths are absolute and normal."""

import os
import re
from collections.abc import Iterable

_SYSTEM = re.compile(
    rb"/(?:proc|sys|dev|run|etc|usr|bin|sbin|lib|lib32|lib64|libx32|boot|snap|nix"
    rb"|var/(?:lib|log|run|lock|cache|spool|mail|backups))(?:/|\Z)"
)
_MAX_LINKS = 40  # as in Linux


def is_system(path: bytes) -> bool:
    return _SYSTEM.match(path) is not None


def is_restricted(path: bytes) -> bool:
    """Whether a path outside the bag's directory is served only to a task that names it."""
    return b"/." in path or is_system(path)


def is_within(path: bytes, directory: bytes) -> bool:
    """A directory is within itself."""
    return path == directory or path.startswith(directory if directory == b"/" else directory + b"/")


def stations(path: bytes) -> list[bytes]:
    """The links that an absolute path leads through on this machine, and last where it ends."""
    links: list[bytes] = []
    here, ahead = b"/", path.split(b"/")[::-1]
    while ahead:
        step = os.path.normpath(os.path.join(here, ahead.pop()))
        try:
            target = os.readlink(step) if len(links) < _MAX_LINKS else None
        except OSError:
            target = None
        if target is None:
            here = step
        else:
            links.append(step)
            here = b"/" if target.startswith(b"/") else here
            ahead += target.split(b"/")[::-1]
    return [*links, here]


class Access:
    """All is open under a root. Under a named path, and so under `/`, only what is not hidden from there."""

    def __init__(self, roots: Iterable[bytes], named: Iterable[bytes] = ()) -> None:
        self._roots = list(roots)
        self._named = [b"/", *named]

    def opens(self, path: bytes) -> bool:
        return any(_reaches(root, path) for root in self._roots) or any(
            _reaches(top, path) and b"/." not in path[len(top.rstrip(b"/")) :] for top in self._named
        )

    def shows(self, path: bytes) -> bool:
        """The way to an open path is shown too, though nothing else along it."""
        return self.opens(path) or any(is_within(top, path) for top in (*self._roots, *self._named))

    def opens_all_in(self, directory: bytes) -> bool:
        return directory not in (b"/", b"/var") and any(_reaches(root, directory) for root in self._roots)


def _reaches(top: bytes, path: bytes) -> bool:
    return is_within(path, top) and (is_system(top) or not is_system(path))
