"""The environment variables through which an agent tells a task's Python about its software."""

import os
from collections.abc import Iterable
from typing import NamedTuple

# What goes before the submitter's paths to editable packages: a mirror's root, or a copy's.
SOURCES_ROOT = b"BAGFLOW_SOURCES_ROOT"
_PREPARED = b"BAGFLOW_PREPARED"


class Prepared(NamedTuple):
    """What an agent has set up for a worker, and the worker must not take from its client."""

    variables: set[str]
    paths: set[str]  # entries of the client's `sys.path` for which the worker has its own


def describe_prepared(variables: Iterable[bytes], paths: Iterable[bytes]) -> dict[bytes, bytes]:
    return {_PREPARED: b"\n".join([b"=".join(sorted(variables)), *paths])}  # no name holds that sign


def take_prepared() -> Prepared:
    names, *paths = os.fsdecode(os.environb.pop(_PREPARED, b"")).split("\n")
    return Prepared(set(names.split("=")), set(paths))
