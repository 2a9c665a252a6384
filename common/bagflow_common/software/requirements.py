"""Follows what packages require. It only decides what moves early, so a miss costs time and nothing else."""

from collections.abc import Iterable

from bagflow_proto.v1.software_pb2 import Manifest, Package


def with_requirements(manifest: Manifest, packages: Iterable[Package]) -> list[Package]:
    """These first, and then all that they require, nearest first."""
    by_name = {package.name: package for package in manifest.packages}
    found = list(packages)
    keys = {package.key for package in found}
    for package in found:
        for name in package.requires:
            if (required := by_name.get(name)) and required.key not in keys:
                keys.add(required.key)
                found.append(required)
    return found
