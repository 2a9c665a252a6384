"""Which files `.gitignore` and `.bagflowignore` keep from being sent ahead."""

import contextlib
import functools
import os
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bagflow_common.files.paths import is_within, lineage, shown

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

# Where patterns of several files match, the deeper directory wins, and then the later file.
IGNORE_FILES = (b".gitignore", b".bagflowignore")
_DIRECTORIES_REMEMBERED = 1024


@dataclass(frozen=True, slots=True)
class IgnoreRules:
    """The ignore patterns in force in one directory."""

    warn: Callable[[str], None]
    _specs: tuple[tuple[bytes, "GitIgnoreSpec"], ...] = ()  # each with its directory and a slash

    @classmethod
    def above(cls, directory: bytes, warn: Callable[[str], None]) -> "IgnoreRules":
        """What a directory inherits from the user's settings for git, and from the repository that it lies in."""
        parents = [directory]
        while not os.path.lexists(os.path.join(parents[-1], b".git")):
            if parents[-1] == b"/":
                parents = [directory]
                break
            parents.append(os.path.dirname(parents[-1]))
        rules = cls(warn)._adding(parents[-1], _global_excludes())._adding(parents[-1], b".git/info/exclude")
        for parent in reversed(parents[1:]):
            rules = rules.within(parent)
        return rules

    def within(self, directory: bytes) -> "IgnoreRules":
        rules = self
        for name in IGNORE_FILES:
            rules = rules._adding(directory, name)
        return rules

    def exclude(self, path: bytes, *, is_directory: bool) -> bool:
        for prefix, spec in reversed(self._specs):
            verdict = spec.check_file(path[len(prefix) :].decode(errors="surrogateescape") + "/" * is_directory).include
            if verdict is not None:
                return verdict
        return False

    def _adding(self, directory: bytes, name: bytes) -> "IgnoreRules":
        path = os.path.join(directory, name)
        if not os.path.isfile(path):
            return self
        try:
            with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
                text = file.read()
            cause = "it is not UTF-8 text" if "\0" in text else None
        except OSError as error:
            cause = error.strerror
        if cause:
            self.warn(f"cannot read {shown(path)}: {cause}; files there are sent only when a task names or opens them")
            text = "*"
        return IgnoreRules(self.warn, (*self._specs, (os.path.join(directory, b""), _parse(text))))


class HiddenOrIgnored:
    """The files that are hidden, or are ignored within a bag's directory."""

    def __init__(self, home: bytes) -> None:
        self._home = home
        self._rules_in = functools.lru_cache(_DIRECTORIES_REMEMBERED)(self._read_rules)

    def __contains__(self, path: bytes) -> bool:
        if not is_within(path, self._home):
            return b"/." in path
        return any(
            os.path.basename(step).startswith(b".")
            or self._rules_in(os.path.dirname(step)).exclude(step, is_directory=step != path)
            for step in lineage(path)
            if len(step) > len(self._home)
        )

    def _read_rules(self, directory: bytes) -> IgnoreRules:
        if directory == self._home:
            return IgnoreRules.above(directory, lambda _: None).within(directory)  # the snapshot gives the warnings
        return self._rules_in(os.path.dirname(directory)).within(directory)


def _global_excludes() -> bytes:
    with contextlib.suppress(OSError):  # git need not be installed
        question = ["git", "config", "--path", "core.excludesFile"]
        if path := subprocess.run(question, stdin=subprocess.DEVNULL, capture_output=True).stdout.rstrip(b"\n"):
            return path
    return os.path.join(os.environb.get(b"XDG_CONFIG_HOME") or os.path.expanduser(b"~/.config"), b"git/ignore")


def _parse(text: str) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec  # most runs never need it, and it is slow to load

    lines = []
    for line in text.split("\n"):
        with contextlib.suppress(ValueError, re.error):  # git too passes over a malformed pattern
            GitIgnoreSpec.from_lines([line])
            lines.append(line)
    return GitIgnoreSpec.from_lines(lines)
