"""Packs what agents ask for under the addresses of `bagflow_common.software.addresses`."""

import contextlib
import os
import threading
from typing import TYPE_CHECKING

from bagflow.errors import InputError
from bagflow.software.sources import source_files
from bagflow.transport.uploads import Upload
from bagflow_common.files.paths import shown
from bagflow_common.software.addresses import MANIFEST, SOURCES, address_of
from bagflow_common.software.archive import Archive, Member
from bagflow_proto.limits import GIB
from bagflow_proto.v1.bag_pb2 import File, Software
from bagflow_proto.v1.software_pb2 import Manifest

if TYPE_CHECKING:
    from bagflow_common.software.inventory import Inventory

MAX_SOURCES_BYTES = 1 * GIB


class _ArchiveUpload(Upload):
    """Reads from the installed files, so that a large package needs no temporary copy."""

    archive: Archive

    @classmethod
    def of_archive(cls, archive: Archive) -> Upload:
        upload = cls(archive.blob())
        upload.archive = archive
        return upload

    def read(self, offset: int, size_bytes: int) -> bytes:
        try:
            return self.archive.read(offset, size_bytes)
        except OSError as error:
            raise _unreadable(error) from None


class SoftwareSupply:
    """One bag's view of its environment, which is scanned only once some agent lacks it.

    Methods block, and raise InputError.
    """

    def __init__(self, software: Software) -> None:
        self._software = software
        self._lock = threading.Lock()
        self._inventory: Inventory | None = None
        self._uploads: dict[bytes, Upload] = {}
        self._packing: dict[bytes, threading.Lock] = {}  # many agents ask for a package at once

    def manifest(self) -> Manifest:
        return self._scanned().manifest

    def rescan(self) -> None:
        """A retry may follow a repair."""
        with self._lock:
            self._inventory, self._uploads = None, {}

    def upload(self, address: bytes) -> Upload:
        with self._packing.setdefault(address, threading.Lock()):
            if address not in self._uploads:
                try:
                    self._uploads[address] = self._pack(address)
                except OSError as error:
                    raise _unreadable(error) from None
            return self._uploads[address]

    def digests(self) -> list[bytes]:
        """What a result may have noted of these packages, without and with a copy of the editable ones."""
        digests = [self.manifest().digest]
        with contextlib.suppress(InputError):
            digests += [digests[0] + self.upload(SOURCES).blob.digest] if self._software.sources else []
        return digests

    def _scanned(self) -> "Inventory":
        from bagflow_common.software.inventory import Inventory  # most bags never need it

        with self._lock:
            if self._inventory is None:
                if not os.path.isdir(self._software.prefix.path):
                    raise InputError(f"the environment {shown(self._software.prefix.path)} is not on this machine")
                self._inventory = Inventory(self._software)
            return self._inventory

    def _pack(self, address: bytes) -> Upload:
        if address == SOURCES:
            return _ArchiveUpload.of_archive(self._sources())
        manifest = self.manifest()
        if address == MANIFEST:
            return Upload.of_bytes(manifest.SerializeToString())
        for package in (manifest.metadata, *manifest.packages):
            if address_of(package.key) == address:
                return _ArchiveUpload.of_archive(self._scanned().archive(package.key))
        raise InputError(
            f"the packages in {shown(self._software.prefix.path)} have changed since the bag began; "
            "use `bagflow retry`, or submit it again"
        )

    def _sources(self) -> Archive:
        paths = sorted({path for source in self._software.sources for path in source_files(source.path)})
        archive = Archive([Member.of(path.lstrip(b"/"), path, os.stat(path)) for path in paths])
        if archive.size_bytes > MAX_SOURCES_BYTES:
            raise InputError(
                f"the editable packages have {archive.size_bytes:,} bytes, and at most {MAX_SOURCES_BYTES:,} are "
                "copied; name their data in .bagflowignore"
            )
        return archive


def as_file(address: bytes, upload: Upload) -> File:
    blob = upload.blob
    return File(path=address, kind=File.KIND_REGULAR, blob=blob, digest=blob.digest, size_bytes=blob.size_bytes)


def _unreadable(error: OSError) -> InputError:
    return InputError(f"cannot send {shown(os.fsencode(error.filename or 'a package'))}: {error.strerror}")
