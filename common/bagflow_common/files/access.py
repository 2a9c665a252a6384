"""Which of a home's paths tasks may see. Paths are absolute and normal."""

import os
import re
from collections.abc import Callable, Iterable

from bagflow_common.files.paths import CREDENTIALS, MAX_LINKS, belongs_to_machine, is_system, is_within, lineage
from bagflow_common.templates.patterns import WILDCARD

_PRIVATE_PLACES = rb"/home/[^/]+|/root|/tmp|/var/tmp|"


def may_be_closed(path: bytes) -> bool:
    """False if every task may see the path, whether or not it names it."""
    return b"/." in path or is_system(path)


def links_and_target(path: bytes, may_follow: Callable[[bytes], bool] = lambda link: True) -> list[bytes]:
    """The links that an absolute path leads through on this machine, followed by the path at which it ends."""
    links: list[bytes] = []
    here, ahead = b"/", path.split(b"/")[::-1]
    while ahead:
        step = os.path.normpath(os.path.join(here, ahead.pop()))
        try:
            target = os.readlink(step) if len(links) < MAX_LINKS else None
        except OSError:
            target = None
        if target is None or not may_follow(step):
            here = step
        else:
            links.append(step)
            here = b"/" if target.startswith(b"/") else here
            ahead += target.split(b"/")[::-1]
    return [*links, here]


def way_to(path: bytes) -> list[bytes]:
    """The path's links and target, or nothing if one of them is each machine's own, as with /dev/stdin."""
    way = links_and_target(path)
    return [] if any(map(belongs_to_machine, way)) else way


class Access:
    """Decides which paths a bag's home shows.

    System directories, the user's credentials, and hidden names in other homes, `/` and `/tmp` are closed.
    A root opens whatever is hidden under it. A named path opens only itself and what it holds, short of those places.
    """

    def __init__(self, user_home: bytes, roots: Iterable[bytes], named: Iterable[bytes] = ()) -> None:
        home = re.escape(user_home.rstrip(b"/"))
        not_home = rb"(?!%b/\.)" % home if home else b""
        self._secret = re.compile(rb"%b/%b|%b(?:%b)/\.[^/]*" % (home, CREDENTIALS, not_home, _PRIVATE_PLACES))
        self._roots = list(roots)
        self._named = set(named)
        # An index lies beside its file, as r.fa.fai does beside r.fa.
        self._stems = {_stem_of(path) for path in self._named if is_system(path) and os.path.isfile(path)}
        self._ways = {step for top in (*self._roots, *self._named) for step in lineage(top)}

    def opens(self, path: bytes) -> bool:
        if self._is_under_root(path):
            return True
        named = (top for top in lineage(path) if top in self._named)
        if secret := self._secret.match(path):
            return any(is_within(top, secret[0]) for top in named)
        return not is_system(path) or any(map(is_system, named)) or _stem_of(path) in self._stems

    def shows(self, path: bytes) -> bool:
        """Whether listings show the path. The directories above an open path are shown, but not their other entries."""
        return path in self._ways or self.opens(path)

    def opens_all_in(self, directory: bytes) -> bool:
        return directory not in (b"/", b"/var") and self._is_under_root(directory)

    def _is_under_root(self, path: bytes) -> bool:
        return any(is_within(path, root) and (is_system(root) or not is_system(path)) for root in self._roots)


def before_wildcard(path: bytes) -> bytes:
    """The directory in which a pattern starts to match, or the path itself if it has no wildcard."""
    wildcard = WILDCARD.search(path)
    return os.path.dirname(path[: wildcard.start()]) if wildcard and not os.path.lexists(path) else path


def _stem_of(path: bytes) -> bytes:
    return path[:dot] if (dot := path.find(b".", path.rfind(b"/") + 2)) > 0 else path
