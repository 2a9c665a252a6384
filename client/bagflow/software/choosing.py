"""Chooses the packages that go ahead of a bag of commands. A task that needs another asks the client for it."""

import contextlib
import os
import re
from collections.abc import Container, Iterable

from bagflow_common.software.requirements import with_requirements
from bagflow_proto.limits import MIB
from bagflow_proto.v1.software_pb2 import Manifest, Package

UNNAMED_BYTES = 512 * MIB  # of packages that nothing in the bag is seen to use
_SCANNED_BYTES = 1 * MIB  # of each file
_WORD = re.compile(rb"[\w+-]+")


def choose(manifest: Manifest, lacked: Container[bytes], texts: Iterable[bytes]) -> list[Package]:
    """Of the packages whose keys are `lacked`: those that `texts` name, what they require, and then the smallest."""
    candidates = sorted((each for each in manifest.packages if each.key in lacked), key=lambda each: each.size_bytes)
    if sum(package.size_bytes for package in candidates) <= UNNAMED_BYTES:
        return candidates
    words = {word for text in texts for word in _WORD.findall(text)}
    named = (package for package in manifest.packages if not words.isdisjoint(_names_of(package, manifest)))
    chosen = {package.key: package for package in with_requirements(manifest, named) if package.key in lacked}
    left_bytes = UNNAMED_BYTES
    for package in candidates:
        if package.key not in chosen and package.size_bytes <= left_bytes:
            left_bytes -= package.size_bytes
            chosen[package.key] = package
    return list(chosen.values())


def beginning_of(path: bytes) -> bytes:
    """Of a text file, and nothing of any other."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return b"" if b"\0" in (text := file.read(_SCANNED_BYTES)) else text
    return b""


def _names_of(package: Package, manifest: Manifest) -> set[bytes]:
    """Its programs and top-level modules."""
    folders = [place + b"/" for place in (b"bin", *manifest.places)]
    paths = (root.path[len(folder) :] for root in package.roots for folder in folders if root.path.startswith(folder))
    return {re.split(rb"[./]", path)[0] for path in paths}
