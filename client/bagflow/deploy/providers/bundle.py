"""This very bagflow, packed for another machine. It works from a checkout and from an installed wheel alike."""

import base64
import functools
import hashlib
import importlib.metadata
import importlib.util
import io
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from bagflow_common.software.editable import BAGFLOW_PACKAGES

_NOT_FOR_AGENTS = "matplotlib"  # it only draws reports, and is most of the download


@functools.cache
def digest() -> str:
    """Names the code itself, since two checkouts may differ and have one version."""
    checksum = hashlib.sha256()
    for name, content in _own_files():
        checksum.update(f"{name}\0{len(content)}\0".encode() + content)
    return f"{importlib.metadata.version('bagflow')}-{checksum.hexdigest()[:12]}"


@functools.cache
def package() -> str:
    """A zip file to unpack into site-packages, in base64."""
    installed = importlib.metadata.distribution("bagflow")
    metadata = (f"bagflow-{installed.version}.dist-info/METADATA", (installed.read_text("METADATA") or "").encode())
    return _pack([*_own_files(), metadata])


@functools.cache
def libraries() -> str:
    """Another such zip file, of everything that an agent depends on as it is installed here."""
    return _pack(file for distribution in dependencies() for file in files_of(distribution))


def install_arguments() -> dict[str, Any]:
    """For `machine.install`."""
    return {"digest": digest(), "package": package(), "requirements": list(map(str, _required_by("bagflow")))}


def dependencies() -> list[importlib.metadata.Distribution]:
    found: dict[str, importlib.metadata.Distribution] = {}
    wanted = _required_by("bagflow")
    while wanted:
        if (distribution := importlib.metadata.distribution(wanted.pop().name)).name not in found:
            found[distribution.name] = distribution
            wanted += _required_by(distribution.name)
    return list(found.values())


def _required_by(name: str) -> list[Requirement]:
    """On this platform, with no extras."""
    listed = (
        each for each in map(Requirement, importlib.metadata.requires(name) or ()) if each.name != _NOT_FOR_AGENTS
    )
    return [each for each in listed if not each.marker or each.marker.evaluate({"extra": ""})]


def files_of(distribution: importlib.metadata.Distribution) -> Iterator[tuple[str, bytes]]:
    for file in distribution.files or ():
        if not {"..", "__pycache__", "tests"} & set(file.parts) and Path(file.locate()).is_file():
            yield file.as_posix(), file.read_binary()


def machine_source() -> str:
    return Path(__file__).with_name("machine.py").read_text()


def _own_files() -> Iterator[tuple[str, bytes]]:
    for name in map(bytes.decode, BAGFLOW_PACKAGES):
        spec = importlib.util.find_spec(name)
        assert spec and spec.origin
        root = Path(spec.origin).parent
        for path in sorted(root.rglob("*")):
            inside = path.relative_to(root.parent)
            if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in inside.parts):
                yield inside.as_posix(), path.read_bytes()


def _pack(files: Iterable[tuple[str, bytes]]) -> str:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in files:
            archive.writestr(name, content)
    return base64.b64encode(buffer.getvalue()).decode()
