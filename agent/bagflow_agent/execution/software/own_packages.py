"""Lets another environment's Python import this agent's bagflow, whose protocol its workers must speak."""

import contextlib
import importlib.util
import os

from bagflow_common.software.editable import BAGFLOW_PACKAGES


def bagflow_locations() -> dict[bytes, bytes]:
    """The packages share one folder in an installation, and have one each in a checkout."""
    specs = {name: importlib.util.find_spec(name.decode()) for name in BAGFLOW_PACKAGES}
    return {name: os.fsencode(os.path.dirname(spec.origin)) for name, spec in specs.items() if spec and spec.origin}


def link_bagflow(directory: bytes) -> None:
    for name, location in bagflow_locations().items():
        with contextlib.suppress(FileExistsError):
            os.symlink(location, os.path.join(directory, name))
