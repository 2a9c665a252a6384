"""Lists the files of an environment that may leave its machine."""

import contextlib
import os
import re
import stat
from collections.abc import Container, Iterator

from bagflow_common.software.archive import Member
from bagflow_common.software.editable import BAGFLOW_PACKAGES

# Outside its site directories and these, an environment's loose files are its user's settings, such as pip.conf,
# conda-meta with its channels' tokens, and etc/conda/activate.d.
_SOFTWARE_FOLDERS = (b"bin", b"include", b"lib", b"lib64", b"libexec", b"nltk_data", b"opt", b"sbin", b"share")
# Users add their tokens to activation scripts, and direct_url.json may hold a repository's password.
_PRIVATE = re.compile(rb"(?:^bin/(?:pre|post)?(?:de)?activate[^/]*|-info/(?:direct_url|uv_\w+)\.json)\Z", re.IGNORECASE)


def is_private(path: bytes) -> bool:
    return _PRIVATE.search(path) is not None


def site_members(site: bytes, place: bytes) -> Iterator[Member]:
    """Links are followed, since some installers link each file or package to a store elsewhere."""
    skipped = {os.path.join(site, name) for name in BAGFLOW_PACKAGES}
    return _walk(site, place, skipped, follows_links=True)


def prefix_members(prefix: bytes, sites: Container[bytes]) -> Iterator[Member]:
    for name in _SOFTWARE_FOLDERS:
        location = os.path.join(prefix, name)
        if os.path.islink(location):
            yield Member.of(name, location, os.lstat(location))
        else:
            yield from _walk(location, name, sites, follows_links=False)


def _walk(top: bytes, place: bytes, skipped: Container[bytes], follows_links: bool) -> Iterator[Member]:
    """What cannot be read is left out, as a task at home could not read it either."""
    pending: list[tuple[bytes, bytes, tuple[bytes, ...]]] = [(top, place, ())]
    while pending:
        directory, path, links = pending.pop()
        with contextlib.suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                if entry.name == b"__pycache__" or entry.path in skipped:
                    continue
                try:
                    status = entry.stat(follow_symlinks=follows_links)
                except OSError:
                    continue
                if not stat.S_ISDIR(status.st_mode):
                    if stat.S_ISLNK(status.st_mode) or (stat.S_ISREG(status.st_mode) and _is_readable(entry, status)):
                        yield Member.of(path + b"/" + entry.name, entry.path, status)
                elif not entry.is_symlink():
                    pending.append((entry.path, path + b"/" + entry.name, links))
                elif (target := os.path.realpath(entry.path)) not in links:  # otherwise it would go round for ever
                    pending.append((entry.path, path + b"/" + entry.name, (*links, target)))


def _is_readable(entry: os.DirEntry[bytes], status: os.stat_result) -> bool:
    return bool(status.st_mode & stat.S_IROTH) or os.access(entry.path, os.R_OK)
