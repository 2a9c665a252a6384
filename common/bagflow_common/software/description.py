"""Says where an environment's packages are, without reading them. Everything here blocks, though not for long."""

import contextlib
import glob
import os
import re
import site
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from bagflow_common.files.directories import directory_fingerprint, is_shared
from bagflow_common.files.paths import is_within
from bagflow_common.software.editable import added_directories, is_bagflows_checkout
from bagflow_proto.v1.bag_pb2 import Directory, Software

PREFIX_VARIABLES = {Software.KIND_VIRTUAL: b"VIRTUAL_ENV", Software.KIND_CONDA: b"CONDA_PREFIX"}
_SITE_NAMES = (b"site-packages", b"dist-packages")
_EXPORTED = re.compile(rb"\bexport[ \t]+([A-Za-z]\w*)=")
_PROBE_PATIENCE_S = 60.0
_PROBE = """
import os, site, sys
name = "%s-%d.%d%s" % (sys.implementation.name, sys.version_info[0], sys.version_info[1], sys.abiflags)
sites = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
fields = ["", name, sys.executable, *(path for path in sys.path if path in sites)]
sys.stdout.buffer.write(os.fsencode("\\0".join(fields)))
"""


class Python(NamedTuple):
    """What an interpreter says of itself."""

    name: str  # such as cpython-3.11
    executable: bytes  # which a version manager's shim hides
    sites: list[bytes]


def running_python() -> Python:
    name = f"{sys.implementation.name}-{sys.version_info.major}.{sys.version_info.minor}{sys.abiflags}"
    sites = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    return Python(name, os.fsencode(sys.executable), [os.fsencode(path) for path in sys.path if path in sites])


def probe_python(executable: bytes) -> Python | None:
    """None if it does not run on this machine."""
    if executable == os.fsencode(sys.executable):
        return running_python()
    with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError):
        output = subprocess.check_output(
            [executable, b"-c", _PROBE.encode()],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            timeout=_PROBE_PATIENCE_S,
        )
        _, name, started, *sites = output.split(b"\0")  # a .pth file may have printed something first
        return Python(name.decode(), started, sites)
    return None


def running_software() -> Software:
    """The environment of this process."""
    return _describe(os.fsencode(sys.prefix), os.fsencode(sys.executable), running_python())


def active_prefix() -> bytes:
    """Of the virtual or conda environment whose programs a shell would find first, or nothing."""
    prefixes = [os.environb.get(name, b"") for name in PREFIX_VARIABLES.values()]
    folders = {os.path.join(os.path.normpath(prefix), b"bin"): prefix for prefix in prefixes if os.path.isabs(prefix)}
    for folder in map(os.path.normpath, os.environb.get(b"PATH", b"").split(b":")):
        if folder in folders and kind_of(prefix := os.path.dirname(folder)) != Software.KIND_SYSTEM:
            return prefix
    return b""


def active_software() -> Software | None:
    if not (prefix := active_prefix()):
        return None
    if prefix == os.fsencode(sys.prefix):
        return running_software()
    executable = os.path.join(prefix, b"bin/python")
    return _describe(prefix, executable, probe_python(executable))


def kind_of(prefix: bytes) -> Software.Kind:
    if os.path.isfile(os.path.join(prefix, b"pyvenv.cfg")):
        return Software.KIND_VIRTUAL
    return Software.KIND_CONDA if os.path.isdir(os.path.join(prefix, b"conda-meta")) else Software.KIND_SYSTEM


def installation_directories(software: Software) -> list[Directory]:
    """The prefix, and the directories of packages outside it."""
    prefix = software.prefix
    return [prefix, *(each for each in (*software.sites, *software.libraries) if not is_within(each.path, prefix.path))]


def sees_all(directories: Sequence[Directory]) -> bool:
    return all(is_shared(directory.path, directory.fingerprint) for directory in directories)


def is_on_this_machine(directory: Directory) -> bool:
    """Whether the submitter's directory is on a disk of this machine's own, and not only seen over a network."""
    with contextlib.suppress(OSError):
        return b" local " in directory.fingerprint and directory_fingerprint(directory.path) == directory.fingerprint
    return False


def is_search_path(variable: bytes) -> bool:
    return variable.endswith((b"PATH", b"_DIRS"))


def _describe(prefix: bytes, executable: bytes, python: Python | None) -> Software:
    software = Software(kind=kind_of(prefix), prefix=_directory(prefix), machine=os.uname().machine)
    software.variables.extend(_activation(prefix, software.kind))
    if python is None:
        return software
    software.python, software.executable = python.name, executable
    software.base_executable = os.path.realpath(executable)
    # Fedora lists lib64 and lib, of which one is a link to the other.
    sites = list({os.path.realpath(path): path for path in python.sites if os.path.isdir(path)}.values())
    software.sites.extend(map(_directory, sites))
    for path in dict.fromkeys(added for each in sites for added in added_directories(each)):
        if any(is_within(os.path.realpath(path), os.path.realpath(each)) for each in sites):
            continue
        if os.path.basename(path) in _SITE_NAMES:
            software.libraries.append(_directory(path))
        elif not is_bagflows_checkout(path):
            software.sources.append(_directory(path))
    return software


def _directory(path: bytes) -> Directory:
    return Directory(path=path, fingerprint=directory_fingerprint(path))


def _activation(prefix: bytes, kind: Software.Kind) -> list[bytes]:
    """The variables that belong to the environment. Those that its user added to it may be secrets, and stay."""
    if kind == Software.KIND_SYSTEM:
        return []
    settings = []
    for name in sorted({b"PATH", b"LD_LIBRARY_PATH", PREFIX_VARIABLES[kind], *_exported_by_packages(prefix)}):
        value = os.environb.get(name)
        if value is not None and is_search_path(name):
            value = b":".join(folder for folder in value.split(b":") if is_within(folder, prefix)) or None
        elif value is not None and name in PREFIX_VARIABLES.values() and os.path.normpath(value) != prefix:
            value = None
        if value is not None:
            settings.append(name + b"=" + value)
    return settings


def _exported_by_packages(prefix: bytes) -> set[bytes]:
    """Conda packages set variables such as GDAL_DATA in scripts that activation runs."""
    names: set[bytes] = set()
    scripts = glob.glob(b"etc/conda/activate.d/*.sh", root_dir=prefix)
    for record in glob.glob(b"conda-meta/*.json", root_dir=prefix) if scripts else ():
        with contextlib.suppress(OSError), open(os.path.join(prefix, record), "rb") as file:
            if b"etc/conda/activate.d/" in (text := file.read()):
                for script in (script for script in scripts if b'"%b"' % script in text):
                    with open(os.path.join(prefix, script), "rb") as source:
                        names.update(_EXPORTED.findall(source.read()))
    return names
