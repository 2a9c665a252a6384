"""The versions of the client's installed packages, by the names under which they are imported."""

import contextlib
import functools
import hashlib
import importlib.util
import mmap
import os
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import Distribution


def top_level_spec(name: str) -> ModuleSpec | None:
    """Imports nothing."""
    try:
        return importlib.util.find_spec(name)
    except (ImportError, ValueError, AttributeError):
        return getattr(sys.modules.get(name), "__spec__", None)


class Packages:
    """Looks each package up once. `importlib.metadata` is imported late, since many scripts' calls use no package."""

    def __init__(self) -> None:
        self.digest = functools.cache(self._digest)
        self.may_use = functools.cache(self._may_use)
        self.has_word = functools.cache(self._has_word)
        self._distributions = functools.cache(self._find_distributions)
        self._requirements = functools.cache(self._find_requirements)

    def _may_use(self, users: frozenset[str], package: str) -> bool:
        """Whether one of `users` requires the package, at any remove and with any extras."""
        waiting = [_canonical(each.name) for user in users for each in self._distributions(user)]
        required: set[str] = set()
        while waiting:
            if (name := waiting.pop()) not in required:
                required.add(name)
                waiting += self._requirements(name)
        providers = {_canonical(each.name) for each in self._distributions(package)}
        return bool(required & providers) if providers else bool(required)

    def _has_word(self, package: str, word: str) -> bool:
        """Whether the package's compiled code holds the word, as it does the name of a variable that it reads."""
        for distribution in self._distributions(package):
            for line in (distribution.read_text("RECORD") or "").splitlines():
                if ".so" in (name := line.partition(",")[0]):
                    with (
                        contextlib.suppress(OSError, ValueError),
                        open(str(distribution.locate_file(name)), "rb") as file,
                        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
                    ):
                        if content.find(os.fsencode(word) + b"\0") >= 0:
                            return True
        return False

    def _digest(self, package: str) -> bytes:
        """Covers the checksums of the installed files too, since a package may be rebuilt under the same version."""
        digest = hashlib.sha256()
        for distribution in self._distributions(package):
            lines = (distribution.read_text("RECORD") or "").splitlines()
            files = sorted(line for line in lines if not (line.startswith("..") or ".dist-info/" in line))
            digest.update(repr((distribution.version, [line for line in files if ".pyc," not in line])).encode())
        if not self._distributions(package) and (spec := top_level_spec(package)):
            for root in spec.submodule_search_locations or [spec.origin or ""]:
                digest.update(repr(_file_versions(root)).encode())
        return digest.digest()

    def _find_distributions(self, package: str) -> "list[Distribution]":
        from importlib import metadata

        if top_level_spec(package) is None:
            return []
        # Most packages have their distribution's name, which spares reading the records of all the others.
        for namesake in metadata.distributions(name=package):
            if f"\n{package}/__init__.py," in f"\n{namesake.read_text('RECORD')}":
                return [namesake]
        return [metadata.distribution(name) for name in sorted(filter(None, set(self._providers.get(package, ()))))]

    @functools.cached_property
    def _providers(self) -> Mapping[str, list[str]]:
        from importlib import metadata

        return metadata.packages_distributions()

    def _find_requirements(self, name: str) -> list[str]:
        from importlib import metadata

        from packaging.requirements import InvalidRequirement, Requirement

        try:
            return [_canonical(Requirement(line).name) for line in metadata.requires(name) or ()]
        except (metadata.PackageNotFoundError, InvalidRequirement):
            return []


def _canonical(name: str) -> str:
    from packaging.utils import canonicalize_name

    return canonicalize_name(name)


def _file_versions(root: str) -> list[tuple[str, int, int]]:
    """For a module that no installer has recorded, such as an extension that was built in place."""
    paths = [root, *(os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names)]
    files = (path for path in sorted(paths) if os.path.isfile(path) and not path.endswith(".pyc"))
    return [(path, os.path.getsize(path), os.stat(path).st_mtime_ns) for path in files]
