"""Which paths are the home's and which the agent's, as far as their names tell."""

import os
import re
from collections.abc import Iterable, Iterator

from bagflow_agent.execution.mirror.messages import Brief, Config

TEMPORARY = b"/tmp"
_SYSTEM = re.compile(
    rb"/(?:bin|boot|cvmfs|dev|etc|gnu|lib|lib32|lib64|libx32|nix|proc|run|sbin|snap|sys|usr"
    rb"|var/(?:backups|cache|lib|lock|log|mail|run|spool|tmp))(?:/|\Z)"
)
# The parts of the system in which a path that the user names is data.
_DATA = re.compile(rb"/(?:dev/shm|run/media|usr/(?:local/)?(?:share|src)|var)(?:/|\Z)")
# Hidden names in a user's home. The home serves the first kind only to a task that names them.
CREDENTIALS = (
    rb"\.(?:Xauthority|aws|azure|config/(?:bagflow|gcloud|gh)|docker|git-credentials|gnupg|kube|mozilla|netrc"
    rb"|password-store|pgpass|pki|ssh)(?=/|\Z)"
)
_CACHES_AND_SOFTWARE = (
    rb"\.(?:apptainer|bash_profile|bashrc|cache|cargo|conda|gradle|julia|local|m2|mamba|npm|nv|nvm|profile|pyenv"
    rb"|rustup|singularity|triton)(?=/|\Z)"
)


def is_system(path: bytes) -> bool:
    return _SYSTEM.match(path) is not None


def belongs_to_machine(path: bytes) -> bool:
    """Programs, libraries, devices and settings are the agent's even where a task names them."""
    return is_system(path) and not _DATA.match(path)


def is_within(path: bytes, directory: bytes) -> bool:
    return path == directory or path.startswith(directory + b"/")


def shown(path: bytes) -> str:
    return (path or b"/").decode(errors="backslashreplace")


def parent_of(path: bytes) -> bytes:
    return path.rpartition(b"/")[0]


def lineage(path: bytes) -> Iterator[bytes]:
    """A path and the directories above it, up to but without the root."""
    while path:
        yield path
        path = parent_of(path)


def _lineages(paths: Iterable[bytes]) -> set[bytes]:
    return {each for path in paths for each in lineage(path)}


class Territory:
    def __init__(self, config: Config, has_namespace: bool) -> None:
        self.directory = config.directory.rstrip(b"/")
        self._user_home, self._agent_home = config.user_home.rstrip(b"/"), config.agent_home.rstrip(b"/")
        # The user's `~` stands for the agent's too, whose settings and software then show under it.
        self._swaps_homes = has_namespace and bool(self._user_home and self._agent_home)
        homes = b"|".join(map(re.escape, filter(None, [self._user_home, self._agent_home]))) or b"/root"
        self._hidden = re.compile(rb"(?:%b|/tmp|)/\.[^/]*" % homes)
        self._closed = re.compile(rb"(?:/tmp|)/\.[^/]*|(?:%b)/%b" % (homes, CREDENTIALS))
        self._machines = re.compile(rb"(?:%b)/%b" % (homes, _CACHES_AND_SOFTWARE))
        self.shared = {self.directory} if config.is_shared else set()
        self.spine = _lineages([self.directory]) - self.shared
        self.named_ways: set[bytes] = set()  # directories at home that lead to what tasks named
        self._named: set[bytes] = set()
        outside = [path for path in config.software_paths if not self.is_inside(path)]
        # Running from a directory on the agent's PATH, or from the one that holds its state, is the user's right.
        self._agent_paths = {*config.agent_paths, *outside} - {self.directory, self._user_home, TEMPORARY, b"/"}
        self.software_ways = _lineages(config.software_paths)
        mixed = [self._user_home, self._agent_home, TEMPORARY, b"/opt", b"/var"]
        self.agent_ways = _lineages([*self._agent_paths, *mixed])

    def learn(self, brief: Brief) -> list[bytes]:
        """Returns the directories that are on the way to something named only from now on."""
        files = [path for path, *_ in brief.files if not (self.is_inside(path) or belongs_to_machine(path))]
        directories = [path.rstrip(b"/") for path in brief.directories if not belongs_to_machine(path)]
        if not (files or directories or brief.shared_directories):
            return []
        self.shared.update(brief.shared_directories)
        self.agent_ways |= _lineages(brief.shared_directories)
        files = [path for path in files if self.shared.isdisjoint(lineage(parent_of(path)))]
        return self._name([*files, *directories], [*directories, *map(parent_of, files)])

    def learn_link(self, target: bytes) -> list[bytes]:
        """The same, for where a link of the user's leads. Data sets and interpreters are often kept in a cache."""
        if not self._machines.match(target) or not self.is_agents(target):
            return []
        whole = parent_of(parent_of(target)) if parent_of(target).endswith(b"/bin") else target
        whole = target if self._machines.fullmatch(whole) or not self._machines.match(whole) else whole
        return [*self._name([whole], [parent_of(whole)]), whole]

    def is_closed(self, path: bytes) -> bool:
        """Whether the home may have something there that it does not tell of."""
        return self.is_agents(path) and bool(self._closed.match(path) or _DATA.match(path))

    def is_unnamed_setting(self, path: bytes, words: bytes) -> bool:
        """Programs keep histories and settings in hidden places, which nobody expects back from a task."""
        top = None if self.is_inside(path) else self._hidden.match(path)
        return top is not None and os.path.basename(top[0]) not in words and not self._is_named_under(path, top[0])

    def is_inside(self, path: bytes) -> bool:
        return is_within(path, self.directory)

    def is_agents(self, path: bytes) -> bool:
        """Whether the home is not even asked about it."""
        if path in self._agent_paths:
            return path not in self._named
        if top := _SYSTEM.match(path):
            is_users = self.is_inside(path) and is_system(self.directory)
            return not is_users and not self._is_named_under(path, top[0].rstrip(b"/"))
        if self.is_inside(path):
            return False
        if top := self._closed.match(path) or self._machines.match(path):
            return not self._is_named_under(path, top[0])
        return parent_of(path) == b"/opt" and path not in self._named and os.path.lexists(path)

    def on_agent(self, path: bytes) -> bytes:
        """Where the agent would have its own version of a path."""
        if self._swaps_homes and is_within(path, self._user_home) and not is_within(path, self._agent_home):
            swapped = self._agent_home + path[len(self._user_home) :]
            if path not in self.agent_ways or not os.path.lexists(path):
                return swapped
        return path

    def at_home(self, path: bytes) -> bytes:
        """What a task without a namespace means by a path, which may have begun as `~`."""
        if self._user_home and self._agent_home and is_within(path, self._agent_home):
            is_meant = self.is_inside(path) or is_within(path, self._user_home) or path in self._named
            if not is_meant and self._agent_paths.isdisjoint(lineage(path)):
                return self._user_home + path[len(self._agent_home) :]
        return path

    def _name(self, paths: list[bytes], directories: list[bytes]) -> list[bytes]:
        self._named.update(paths)
        new = _lineages(directories) - self.named_ways - self.spine
        self.named_ways |= new
        return sorted(new)

    def _is_named_under(self, path: bytes, top: bytes) -> bool:
        return any(each in self._named for each in lineage(path) if len(each) >= len(top))
