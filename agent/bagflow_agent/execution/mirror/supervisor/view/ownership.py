"""Which paths are the home's and which the agent's, as far as their names tell."""

import os
import re
from collections.abc import Iterable

from bagflow_agent.execution.mirror.messages import MirrorConfig, TaskBrief
from bagflow_common.files.paths import (
    CREDENTIALS,
    SYSTEM,
    SYSTEM_DATA,
    TEMPORARY,
    belongs_to_machine,
    is_system,
    is_within,
    lineage,
    parent_of,
)

_CACHES_AND_SOFTWARE = (
    rb"\.(?:apptainer|bash_profile|bashrc|cache|cargo|conda|gradle|julia|local|m2|mamba|npm|nv|nvm|profile|pyenv"
    rb"|rustup|singularity|triton)(?=/|\Z)"
)
_REMOVABLE = b"/run/media/"
_DATA_CACHES = (b"/.cache", b"/.local/share")


def _lineages(paths: Iterable[bytes]) -> set[bytes]:
    return {each for path in paths for each in lineage(path)}


class Ownership:
    """Decides whose each path is. The "ways" to a path are that path and the directories above it."""

    def __init__(self, config: MirrorConfig) -> None:
        self.directory = config.directory.rstrip(b"/")
        # The user's `~` stands for the agent's too, whose caches and software then show under it.
        self._agent_home = config.agent_home.rstrip(b"/")
        self._user_home = config.user_home.rstrip(b"/") or self._agent_home
        homes = b"|".join(map(re.escape, [self._user_home, self._agent_home]))
        self._hidden = re.compile(rb"(?:%b|/tmp|/var/tmp|)/\.[^/]*" % homes)
        self._closed = re.compile(rb"(?:/tmp|/var/tmp|)/\.[^/]*|(?:%b)/%b" % (homes, CREDENTIALS))
        self._cached = re.compile(rb"(?:%b)/%b" % (homes, _CACHES_AND_SOFTWARE))
        self._mention = re.compile(rb"""(?:~|\$\{?HOME\}?"?|%b)(/\.[^\s\0'"`$*?\[{;&|<>():,]+)""" % homes)
        self.shared = {self.directory} if config.is_shared else set()
        self.directory_ways = _lineages([self.directory]) - self.shared
        self.unshared: set[bytes] = set()  # the agent may see these, but without what an earlier step changed
        self.named_ways: set[bytes] = set()
        self._named: set[bytes] = set()
        # In these the agent's own entries come first, and the home's fill the gaps. A call has no words to name
        # a data set in a cache, but its client is always there to be asked.
        self._mixed = {b"/opt", *(self._user_home + cache for cache in _DATA_CACHES if config.is_live)}
        outside = [path for path in config.software_paths if not self.is_inside(path)]
        self._agent_paths = {*config.agent_paths, *outside} - {self.directory, self._user_home, *TEMPORARY, b"/"}
        self.software_ways = _lineages(config.software_paths)
        self._mixed_ways = _lineages(self._mixed)
        self.agent_ways = _lineages([*self._agent_paths, self._user_home, self._agent_home, *TEMPORARY, *self._mixed])

    def learn(self, brief: TaskBrief) -> list[bytes]:
        """Take note of what a task names. Returns the paths that may belong to the home only from now on."""
        files = [path for path, *_ in brief.files if not (self.is_inside(path) or belongs_to_machine(path))]
        directories = [path.rstrip(b"/") for path in brief.directories if not belongs_to_machine(path)]
        self.shared.update(path for path in brief.shared_directories if path not in self.unshared)
        self.agent_ways |= _lineages(brief.shared_directories)
        files = [path for path in files if self.shared.isdisjoint(lineage(parent_of(path)))]
        changed = self._name([*files, *directories], [*directories, *map(parent_of, files)])
        for mention in self._mention.findall(brief.words) if b"/." in brief.words else ():
            changed += self.learn_cached(os.path.normpath(self._user_home + mention))
        return changed

    def unshare(self, paths: list[bytes]) -> None:
        outside = [path for path in paths if not self.is_inside(path)]
        self.unshared.update(outside)
        self.shared.difference_update(outside)

    def learn_cached(self, path: bytes) -> list[bytes]:
        """Like `learn`, for a path that a word or a link leads to. Users often keep data sets in a cache."""
        if path.startswith(_REMOVABLE):  # it lies in a system directory, which must make way
            return self._name([], [parent_of(path)])
        if not (top := self._cached.match(path)) or not self.is_agents(path):
            return []
        # A file's index lies beside it, and a program's libraries above it.
        folder = parent_of(path).removesuffix(b"/bin")
        is_particular = len(folder) > len(top[0]) and not folder.endswith(_DATA_CACHES)
        named = folder if is_particular else path
        return self._name([named], [parent_of(named)])

    def is_inside(self, path: bytes) -> bool:
        return is_within(path, self.directory)

    def is_agents(self, path: bytes) -> bool:
        """Whether the path is the agent's own, so that the home is never asked about it."""
        if path in self._agent_paths:
            return path not in self._named
        if top := SYSTEM.match(path):
            is_users = self.is_inside(path) and is_system(self.directory)
            return not is_users and not self._is_named_under(path, top[0])
        if self.is_inside(path) or path in self._mixed_ways:
            return False
        if not self._mixed.isdisjoint(lineage(path)):
            is_entry = parent_of(path) in self._mixed and path not in self._named
            return is_entry and os.path.lexists(self.on_agent(path))
        top = self._closed.match(path) or self._cached.match(path)
        return top is not None and not self._is_named_under(path, top[0])

    def is_closed(self, path: bytes) -> bool:
        """Whether the home may have something there that it does not tell of."""
        return self.is_agents(path) and bool(self._closed.match(path) or SYSTEM_DATA.match(path))

    def is_cached(self, path: bytes) -> bool:
        return self._cached.match(path) is not None and not self.is_inside(path)

    def is_unnamed_setting(self, path: bytes, words: bytes) -> bool:
        """Programs keep histories and settings in hidden places, which nobody expects back from a task."""
        top = None if self.is_inside(path) else self._hidden.match(path)
        if top is None or self._is_named_under(path, top[0]):
            return False
        return self.is_cached(path) or os.path.basename(top[0]) not in words

    def on_agent(self, path: bytes) -> bytes:
        """Where the agent would have its own version of a path."""
        is_users = is_within(path, self._user_home) and not is_within(path, self._agent_home)
        if is_users and (path in self._mixed_ways or path not in self.agent_ways or not os.path.lexists(path)):
            return self._agent_home + path[len(self._user_home) :]
        return path

    def _name(self, paths: list[bytes], directories: list[bytes]) -> list[bytes]:
        new_ways = _lineages(directories) - self.named_ways - self.directory_ways
        changed = sorted(new_ways.union(paths) - self._named | new_ways)
        self._named.update(paths)
        self.named_ways |= new_ways
        return changed

    def _is_named_under(self, path: bytes, top: bytes) -> bool:
        return any(each in self._named for each in lineage(path) if len(each) >= len(top))
