"""Which files `.gitignore` and `.bagflowignore` keep from being sent ahead."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from pathspec import GitIgnoreSpec

from bagflow_agent.execution.directories import shown

# Where several match, the later one wins, and the one in the deeper directory.
IGNORE_FILES = (b".gitignore", b".bagflowignore")


@dataclass(frozen=True, slots=True)
class Rules:
    """Those in force in one directory."""

    warn: Callable[[str], None]
    _specs: tuple[tuple[bytes, GitIgnoreSpec], ...] = ()  # each with its directory and a slash

    @classmethod
    def above(cls, directory: bytes, warn: Callable[[str], None]) -> "Rules":
        """What a directory inherits from the repository that it lies in."""
        parents = [directory]
        while not os.path.lexists(os.path.join(parents[-1], b".git")):
            if parents[-1] == b"/":
                return cls(warn)
            parents.append(os.path.dirname(parents[-1]))
        rules = cls(warn)._adding(parents[-1], b".git/info/exclude")
        for parent in reversed(parents[1:]):
            rules = rules.within(parent)
        return rules

    def within(self, directory: bytes) -> "Rules":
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

    def _adding(self, directory: bytes, name: bytes) -> "Rules":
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
        spec = GitIgnoreSpec.from_lines(filter(_is_pattern, text.split("\n")))
        return Rules(self.warn, (*self._specs, (os.path.join(directory, b""), spec)))


def _is_pattern(line: str) -> bool:
    """Git too passes over a malformed one."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True
