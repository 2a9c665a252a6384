"""Finds the directories outside an environment that its .pth files and editable packages lead Python to."""

import contextlib
import os
import re
from collections.abc import Iterator

from bagflow_common.files.paths import belongs_to_machine

# An agent's workers speak its own protocol, so they always run the agent's copy of these.
BAGFLOW_PACKAGES = (
    b"bagflow",
    b"bagflow_agent",
    b"bagflow_common",
    b"bagflow_overlay",
    b"bagflow_proto",
    b"snakemake_executor_plugin_bagflow",
)
PATH_LITERAL = re.compile(rb"""(?<![\w'"])(['"])(/[^'"\\\n]+)\1""")


def is_finder(name: bytes) -> bool:
    """Whether a file in a site directory is the import hook of an editable package.

    setuptools, Hatch, PDM, meson-python and scikit-build-core all name theirs so, and write their paths into it.
    """
    return name.startswith(b"_") and b"editable" in name and name.endswith(b".py")


def named_directory(line: bytes, site: bytes) -> bytes | None:
    """The path that a line of a .pth file adds to `sys.path`. See the documentation of the `site` module."""
    if not line.strip() or line.startswith((b"#", b"import ", b"import\t")):
        return None
    return os.path.normpath(os.path.join(site, line.rstrip()))


def added_directories(site: bytes) -> Iterator[bytes]:
    for name in sorted(os.listdir(site)):
        if name.endswith(b".pth") and not name.startswith(b"."):
            named = (named_directory(line, site) for line in _read(site, name).splitlines())
            yield from (path for path in named if path and os.path.isdir(path))
        elif is_finder(name):
            for _, path in PATH_LITERAL.findall(_read(site, name)):
                if not belongs_to_machine(path) and (os.path.exists(path) or os.path.exists(path + b".py")):
                    yield os.path.normpath(path if os.path.isdir(path) else os.path.dirname(path))


def is_bagflows_checkout(directory: bytes) -> bool:
    return any(os.path.isfile(os.path.join(directory, name, b"__init__.py")) for name in BAGFLOW_PACKAGES)


def _read(site: bytes, name: bytes) -> bytes:
    with contextlib.suppress(OSError), open(os.path.join(site, name), "rb") as file:
        return file.read()
    return b""  # Python passes over a file that it cannot read
