"""Divides an environment's files into packages, and names each by its content."""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator

from bagflow_common.files.digests import MAX_DIGESTED_BYTES, file_digest
from bagflow_common.files.paths import is_within, lineage, parent_of
from bagflow_common.software.archive import Archive, Member
from bagflow_common.software.editable import is_finder
from bagflow_common.software.records import InstallRecord, conda_records, wheel_records
from bagflow_common.software.walking import is_private, prefix_members, site_members
from bagflow_proto.v1.bag_pb2 import File, Software
from bagflow_proto.v1.software_pb2 import Manifest, Package

_KEY_BYTES = 16
_COMPILED = re.compile(rb"\.so(?:\.[\d.]+)?\Z")
# A replica of a virtual environment gets links to its agent's Python under these names.
_INTERPRETER = re.compile(rb"bin/(?:python[\d.t]*|pypy[\d.]*|\xf0\x9d\x9c\x8bthon)\Z")
# These tell who installed a package, and would make equal environments differ.
_INSTALLERS_NOTES = (b".dist-info/INSTALLER", b".dist-info/RECORD", b".dist-info/REQUESTED")
_METADATA_ENDINGS = (b".dist-info", b".egg-info", b".egg-link", b".pth")


class _Draft:
    """A package whose files are being gathered, each with what stands for its content."""

    def __init__(self, package: Package) -> None:
        self.package = package
        self.contents: dict[Member, bytes] = {}

    def finish(self, salt: bytes = b"") -> list[Member]:
        members, digest = sorted(self.contents), hashlib.sha256(salt)
        for member in members:
            if not member.path.endswith(_INSTALLERS_NOTES):
                digest.update(b"%b\0%o\0%b\0" % (member.path, member.mode & 0o170100, self.contents[member]))
        self.package.key = digest.digest()[:_KEY_BYTES]
        self.package.size_bytes = sum(member.size_bytes for member in members)
        # A wheel may hold a compiled program and no library.
        has_platform = any(not tag.endswith("-any") for tag in self.package.tags)
        self.package.is_compiled = has_platform or any(_COMPILED.search(member.path) for member in members)
        return members


class Inventory:
    """An environment as it was when this was made, which blocks.

    Installers record each file's hash, so only files that were edited or added later have to be read.
    """

    def __init__(self, software: Software) -> None:
        prefix = software.prefix.path
        self.software = software
        self._prefixes = list(dict.fromkeys([prefix, os.path.realpath(prefix)]))
        directories = [each.path for each in (*software.sites, *software.libraries)]
        self._places = {path: self._place_of(path, number) for number, path in enumerate(directories)}
        self._members: dict[bytes, list[Member]] = {}
        self.manifest = Manifest(places=self._places.values())
        metadata, drafts = self._gather()
        self._find_roots(metadata, drafts)
        for draft in drafts:
            members = draft.finish()
            self._members[draft.package.key] = members
        self.manifest.packages.extend(sorted((draft.package for draft in drafts), key=lambda package: package.key))
        members = metadata.finish(salt=b"".join(package.key for package in self.manifest.packages))
        self._members[metadata.package.key] = members
        self.manifest.metadata.CopyFrom(metadata.package)
        self.manifest.digest = metadata.package.key

    def __contains__(self, key: bytes) -> bool:
        return key in self._members

    def archive(self, key: bytes) -> Archive:
        return Archive(self._members[key], self._prefixes)

    def _place_of(self, site: bytes, number: int) -> bytes:
        real = os.path.realpath(site)
        if self.software.kind != Software.KIND_SYSTEM and is_within(real, self._prefixes[-1]):
            return os.path.relpath(real, self._prefixes[-1])
        return b"sites/%d" % number

    def _gather(self) -> tuple[_Draft, list[_Draft]]:
        loose = {member.path: member for member in self._walk() if not is_private(member.path)}
        metadata = _Draft(Package(name="metadata"))
        for place in self._places.values():
            start = place + b"/"
            for path in [path for path in loose if path.startswith(start) and _is_metadata(path[len(start) :])]:
                member = loose.pop(path)
                metadata.contents[member] = b"" if path.endswith(_INSTALLERS_NOTES) else _content_of(member)
        drafts, claimed = [], set[bytes]()
        for record in self._records():
            drafts.append(draft := _Draft(record.package))
            for location, (content, size_bytes) in record.files.items():
                path = self._path_of(location)
                if path not in claimed and (owned := loose.pop(path, None) or self._outlier(path, location)):
                    claimed.add(path)
                    is_as_installed = owned.mtime_ns <= record.written_ns and size_bytes in (None, owned.size_bytes)
                    draft.contents[owned] = content if content and is_as_installed else _content_of(owned, True)
                    if size_bytes is not None and draft.contents[owned] != content:
                        record.package.ClearField("version")  # an index's build would lack the edit
        return metadata, [draft for draft in (*drafts, *self._group(loose.values())) if draft.contents]

    def _walk(self) -> Iterator[Member]:
        prefix = self.software.prefix.path
        if self.software.kind != Software.KIND_SYSTEM:
            is_virtual = self.software.kind == Software.KIND_VIRTUAL
            sites = {os.path.join(prefix, place) for place in self._places.values()}
            yield from (it for it in prefix_members(prefix, sites) if not (is_virtual and _INTERPRETER.match(it.path)))
        for site, place in self._places.items():
            yield from site_members(site, place)

    def _records(self) -> Iterator[InstallRecord]:
        """Conda's come first, since its Python packages have a wheel's record too."""
        if self.software.kind == Software.KIND_CONDA:
            yield from conda_records(self.software.prefix.path)
        for site, place in self._places.items():
            yield from wheel_records(site, place)

    def _path_of(self, location: bytes) -> bytes:
        """Where a recorded file goes in a replica, or nothing if it has no place there."""
        for site, place in self._places.items():
            if location.startswith(site) and location[len(site) : len(site) + 1] == b"/":
                return place + location[len(site) :]
        if is_within(location, self.software.prefix.path):
            return os.path.relpath(location, self.software.prefix.path)
        return b"bin/" + os.path.basename(location) if parent_of(location).endswith(b"/bin") else b""

    def _outlier(self, path: bytes, location: bytes) -> Member | None:
        """A recorded file in a folder that was not walked, such as etc."""
        if not path or is_private(path) or b"__pycache__/" in path:
            return None
        if not any(is_within(path, place) for place in self._places.values()):
            with contextlib.suppress(OSError):
                if not stat.S_ISDIR((status := os.lstat(location)).st_mode):
                    return Member.of(path, location, status)
        return None

    def _group(self, members: Iterable[Member]) -> Iterable[_Draft]:
        """Files that no installer recorded make one package for each top-level module or folder."""
        drafts: dict[bytes, _Draft] = {}
        for member in members:
            place = next((place for place in self._places.values() if is_within(member.path, place)), b"")
            if b"/." in member.path and not (place and _COMPILED.search(member.path)):
                continue  # a package that is a link to its checkout may hold .env, but .libs is needed
            top = b"/".join(member.path.split(b"/")[: place.count(b"/") + 2])
            if top not in drafts:
                name = os.path.basename(top).decode(errors="replace")
                drafts[top] = _Draft(Package(name=name, is_conda=self.software.kind == Software.KIND_CONDA))
            drafts[top].contents[member] = _content_of(member)
        return drafts.values()

    def _find_roots(self, metadata: _Draft, drafts: list[_Draft]) -> None:
        # None stands for a directory that several packages share.
        owners: dict[bytes, _Draft | None] = {b"": None}
        owners |= {step: None for place in (b"bin", b"lib", *self._places.values()) for step in lineage(place)}
        for draft in (metadata, *drafts):
            for directory in {parent_of(member.path) for member in draft.contents}:
                for step in lineage(directory):
                    owners[step] = draft if owners.get(step, draft) is draft else None
        for directory, owner in sorted(owners.items(), key=lambda item: item[0]):
            if owner is not None and owners[parent_of(directory)] is None:
                owner.package.roots.add(path=directory, kind=File.KIND_DIRECTORY)
        for draft in drafts:
            for member in draft.contents:
                if owners[parent_of(member.path)] is None:
                    kind = File.KIND_LINK if member.is_link else File.KIND_REGULAR
                    draft.package.roots.add(path=member.path, kind=kind)
        metadata.package.ClearField("roots")


def _is_metadata(path_in_site: bytes) -> bool:
    top = path_in_site.partition(b"/")[0]
    return top.endswith(_METADATA_ENDINGS) or is_finder(top)


def _content_of(member: Member, is_recorded: bool = False) -> bytes:
    """A large loose file, such as a model, would be read for every bag, so its size and time stand for it."""
    if member.is_link:
        return os.readlink(member.location)
    if member.size_bytes > MAX_DIGESTED_BYTES and not is_recorded:
        return b"%d %d" % (member.size_bytes, member.mtime_ns)
    return file_digest(member.location)
