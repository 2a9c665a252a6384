"""Finds the paths on this machine that the words of a bag's tasks name. Everything here blocks."""

import functools
import os
import re
import stat
from collections.abc import Sequence
from dataclasses import dataclass

from bagflow_common.files.access import links_and_target
from bagflow_common.files.directories import directory_fingerprint
from bagflow_common.files.disk import WHOLE_LISTING_ENTRIES
from bagflow_common.files.ignoring import HiddenOrIgnored
from bagflow_common.files.paths import belongs_to_machine, is_within
from bagflow_common.templates.words import Mention, PathWords
from bagflow_proto.v1.bag_pb2 import BagSpec, Directory

_REMEMBERED = 8192
_FEW_TASKS = 1000
_LEADS_AWAY = re.compile(rb"[/$]|\.\.")


@dataclass(frozen=True, slots=True)
class NamedPath:
    """A path that a task's words lead to."""

    path: bytes  # absolute, and through no link
    status: os.stat_result | None  # set for a regular file that the task may read
    directory: bytes  # the path itself if it is a directory, or else the nearest one above it that exists
    outside: Directory | None  # that directory, unless it is within the bag's
    links: Sequence[bytes]  # the links that lead to the path


class PathFinder:
    """Looks on the disk for the paths that a bag's words may name."""

    def __init__(self, spec: BagSpec) -> None:
        self._directory = spec.command.directory.path
        self._words = PathWords(spec)
        self._unsent = HiddenOrIgnored(self._directory)
        self._resolve = functools.lru_cache(_REMEMBERED)(links_and_target)
        self._outside = functools.lru_cache(_REMEMBERED)(self._describe)
        # Two tasks that share no value show what the command names by itself.
        count = len(spec.command.columns)
        one, other = (self._words.with_environment(int(mark), [mark] * count) for mark in (b"71003", b"82004"))
        self._constant = dict.fromkeys(filter(set(other).__contains__, one))
        own_words = (it.text for it in one if it not in self._constant)
        # Two sample tasks do not show what a larger batch, or an edit of --plus, may name.
        self._has_plain_words = not (spec.command.HasField("placeholders") or any(map(_LEADS_AWAY.search, own_words)))

    @functools.cached_property
    def of_every_task(self) -> list[NamedPath]:
        """The paths that the command names whatever the values are."""
        return list(filter(None, map(self._look, self._constant)))

    def of_task(self, number: int, values: Sequence[bytes]) -> list[NamedPath]:
        """One task's further paths. Nothing is cached, since files may be made while the values are read."""
        own = (mention for mention in self._words.with_environment(number, values) if mention not in self._constant)
        return list(filter(None, map(self._look, own)))

    def look_at(self, path: bytes, *, may_be_excluded: bool) -> NamedPath | None:
        return self._look(Mention(path, False, may_be_excluded))

    def stays_inside(self, number: int, values: Sequence[bytes]) -> bool:
        """A quick way to tell, for a large bag, that `of_task` would name nothing outside the directory."""
        is_plain = self._has_plain_words and not any(map(_LEADS_AWAY.search, values))
        return number > _FEW_TASKS and is_plain and not self._may_have_links

    @functools.cached_property
    def _may_have_links(self) -> bool:
        try:
            with os.scandir(self._directory) as entries:
                return any(entry.is_symlink() or at > WHOLE_LISTING_ENTRIES for at, entry in enumerate(entries))
        except OSError:
            return True

    def _look(self, mention: Mention) -> NamedPath | None:
        """None for a word that is no path, and for a system path, which is each agent's own."""
        parent, name = os.path.split(os.path.join(self._directory, mention.text))
        *links, directory = self._resolve(parent)
        path = os.path.normpath(os.path.join(directory, name))
        status = _status_of(path)
        if status and stat.S_ISLNK(status.st_mode):
            *further, path = links_and_target(path)
            links, directory, status = links + further, os.path.dirname(path), _status_of(path)
        if status is None and directory == self._directory and not links:
            return None
        if status and stat.S_ISDIR(status.st_mode):
            directory = path
        while status is None and directory != b"/" and not os.path.isdir(directory):
            directory = os.path.dirname(directory)
        is_inside = is_within(path, self._directory)
        # Words such as `/` and `/pattern/` are seldom paths.
        if not is_inside and directory == b"/" and (status is None or path == b"/"):
            return None
        if not is_inside and any(map(belongs_to_machine, (*links, path))):
            return None
        is_read = status is not None and stat.S_ISREG(status.st_mode) and not mention.is_only_written
        is_read = is_read and not (mention.may_be_excluded and path in self._unsent)
        outside = None if is_inside else self._outside(directory)
        return NamedPath(path, status if is_read else None, directory, outside, links)

    def _describe(self, directory: bytes) -> Directory | None:
        try:
            return Directory(path=directory, fingerprint=directory_fingerprint(directory))
        except OSError:
            return None


def _status_of(path: bytes) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None
