"""Reads what pip, uv and conda have recorded about the packages that they installed."""

import base64
import contextlib
import csv
import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from bagflow_proto.v1.software_pb2 import Package

_SCRIPT = re.compile(r"^([^\s=\[]+)[ \t]*=(.*)", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class InstallRecord:
    """An installer's account of one package."""

    package: Package  # without its key, size and roots
    written_ns: int  # a file that is newer has been edited since
    # By absolute path: what stands for the content as it was installed, or nothing; and its size, if known.
    files: dict[bytes, tuple[bytes, int | None]]


def wheel_records(site: bytes, place: bytes) -> Iterator[InstallRecord]:
    """A folder that is incomplete gives no record, so its package's files count as loose ones."""
    for name in sorted(glob.glob(b"*.dist-info", root_dir=site)):
        with contextlib.suppress(OSError, ValueError, LookupError, csv.Error):
            yield _wheel_record(site, os.path.join(site, name), place)


def conda_records(prefix: bytes) -> Iterator[InstallRecord]:
    for name in sorted(glob.glob(b"conda-meta/*.json", root_dir=prefix)):
        with contextlib.suppress(OSError, ValueError, LookupError), open(os.path.join(prefix, name), "rb") as file:
            record = json.load(file)
            requires = [canonicalize_name(re.split("[ =<>]", each)[0]) for each in record.get("depends", ())]
            package = Package(name=canonicalize_name(record["name"]), requires=requires, is_conda=True)
            content = name + (record.get("sha256") or record.get("md5") or "").encode(), None
            files = {os.path.join(prefix, os.fsencode(path)): content for path in record["files"]}
            yield InstallRecord(package, os.fstat(file.fileno()).st_mtime_ns, dict(files))


def _wheel_record(site: bytes, folder: bytes, place: bytes) -> InstallRecord:
    metadata = _headers(folder + b"/METADATA")
    package = Package(name=canonicalize_name(metadata["Name"][0]), site=place)
    if not os.path.exists(folder + b"/direct_url.json"):  # otherwise an index may have other code under that name
        package.version = metadata["Version"][0]
    package.tags.extend(_headers(folder + b"/WHEEL").get("Tag", ()))
    for text in metadata.get("Requires-Dist", ()):
        with contextlib.suppress(InvalidRequirement):
            if "extra" not in text.partition(";")[2]:
                package.requires.append(canonicalize_name(Requirement(text).name))
    targets: dict[bytes, bytes] = defaultdict(bytes)  # by script; a name may be in several groups
    for name, target in _SCRIPT.findall(_text(folder + b"/entry_points.txt")):
        targets[b"bin/" + os.fsencode(name)] += b"=" + os.fsencode(target.strip())
    files: dict[bytes, tuple[bytes, int | None]] = {}
    with open(folder + b"/RECORD", encoding="utf-8", errors="surrogateescape", newline="") as file:
        for text, digest, size_bytes in filter(None, csv.reader(file)):
            if text.endswith(".pyc") and "__pycache__/" in text:
                continue
            path = os.path.normpath(site + b"/" + os.fsencode(text))
            if text.startswith("../") and (script := b"/".join(path.split(b"/")[-2:])) in targets:
                files[path] = targets[script], None  # each installer words the script in its own way
            elif digest.startswith("sha256=") and size_bytes:
                files[path] = base64.urlsafe_b64decode(digest.removeprefix("sha256=") + "=="), int(size_bytes)
            else:
                files[path] = b"", None
        return InstallRecord(package, os.fstat(file.fileno()).st_mtime_ns, files)


def _headers(path: bytes) -> dict[str, list[str]]:
    """Only those of one line are needed, and the email parser would take longer than all the rest of a scan."""
    headers: dict[str, list[str]] = {}
    for line in _text(path).partition("\n\n")[0].splitlines():
        name, _, value = line.partition(": ")
        headers.setdefault(name, []).append(value.strip())
    return headers


def _text(path: bytes) -> str:
    with contextlib.suppress(FileNotFoundError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read()
    return ""
