"""Settles conflicts over a job's files as a local run would, where a job simply overwrites its outputs.

Such a conflict arises when an agent that shares the directory dies, and its job runs again in a mirror.
"""

import contextlib
import os
import shutil
from collections.abc import Mapping
from typing import Any

from snakemake_executor_plugin_bagflow.invocation import fresh_files_of, products_of


class DeclaredFiles:
    """A job's outputs, logs and benchmark files."""

    def __init__(self, job: Any) -> None:
        self._paths = set(map(_located, products_of(job)))
        self._replaceable = set(map(_located, fresh_files_of(job)))

    def includes(self, path: str) -> bool:
        return any(f"{_located(path)}/".startswith(f"{each}/") for each in self._paths)

    def take_versions(self, conflicts: Mapping[str, str]) -> bool:
        """Puts the job's versions in place, if all can be. A directory cannot, as it may also hold leftovers."""
        declared = [path for path in conflicts if self.includes(path)]
        if any(_located(path) not in self._replaceable or os.path.isdir(path) for path in declared):
            return False
        for path in declared:
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)
            shutil.move(conflicts[path], path)
            with contextlib.suppress(OSError):  # other versions are still there
                os.removedirs(os.path.dirname(conflicts[path]))
        return True


def _located(path: str) -> str:
    """Follows the links that lead to a file's directory. The file may itself be a link."""
    directory, name = os.path.split(os.path.abspath(path))
    return os.path.join(os.path.realpath(directory), name)
