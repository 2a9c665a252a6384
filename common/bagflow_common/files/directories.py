"""Tells whether an agent sees the directory that a bag was submitted from."""

import hashlib
import os

from bagflow_common.files.paths import shown
from bagflow_proto.v1.bag_pb2 import BagSpec, Directory

# File systems on which every machine sees the same inode numbers.
_NETWORK_TYPES = {b"nfs", b"nfs4", b"lustre", b"gpfs", b"beegfs", b"ceph", b"panfs", b"wekafs", b"afs", b"cifs"}
_NETWORK_TYPES |= {b"smb3", b"fuse.glusterfs", b"fuse.ceph-fuse", b"gfs2", b"ocfs2"}
_LOCAL, _NETWORK = b"local", b"network"


class Unfit(Exception):
    """This agent can run none of a bag's tasks."""

    def __init__(self, message: str, may_wait: bool = False, only_some: bool = False) -> None:
        super().__init__(message)
        self.may_wait = may_wait
        self.only_some = only_some  # only this task cannot run here, and others may


def directory_of(spec: BagSpec) -> Directory:
    return spec.calls.directory if spec.HasField("calls") else spec.command.directory


def directory_fingerprint(path: str | bytes | os.PathLike[str]) -> bytes:
    """The directory's inode and where its file system is. Nothing is written, and a reboot changes nothing."""
    status = os.stat(path)
    file_system, source = _mount_of(status.st_dev)
    if file_system in _NETWORK_TYPES:
        kind, place = _NETWORK, source.rpartition(b":")[2]  # machines may know the server by different names
    else:
        # Machines made from one image agree on all but their names, and containers on their file system's id.
        volume = (file_system != b"overlay" and os.statvfs(path).f_fsid) or status.st_dev
        kind, place = _LOCAL, b"%d %s" % (volume, os.fsencode(os.uname().nodename))
    return b"%d %s %s" % (status.st_ino, kind, hashlib.sha256(place).hexdigest()[:16].encode())


def is_shared_device(device: int) -> bool:
    """Whether other machines can mount the same file system, with the same inodes."""
    return _mount_of(device)[0] in _NETWORK_TYPES


def is_same_directory(ours: bytes, theirs: bytes) -> bool:
    """Compare the fingerprints that two machines took of one path."""
    inode, kind, _ = ours.split()
    # A file server sees as local what its clients mount. The first few inodes are alike on every volume.
    other_kind = _LOCAL if kind == _NETWORK else _NETWORK
    return ours == theirs or (theirs.split()[:2] == [inode, other_kind] and int(inode) > 256)


def shared_directory(directory: Directory) -> bytes | None:
    """The directory in which a bag's tasks run here, or None if each needs a private one or a mirror. It may block."""
    if directory.kind == Directory.KIND_FIXED:
        if not os.path.isdir(directory.path):
            raise Unfit(f"the directory {shown(directory.path)} does not exist", may_wait=True)
        return directory.path
    if directory.kind == Directory.KIND_PRIVATE:
        return None
    return directory.path if is_shared(directory.path, directory.fingerprint) else None


def is_shared(path: bytes, fingerprint: bytes) -> bool:
    """Whether this machine sees the directory that has this fingerprint. It may block."""
    try:
        return is_same_directory(directory_fingerprint(path), fingerprint) and os.access(path, os.X_OK)
    except (OSError, ValueError):
        return False


def _mount_of(device: int) -> tuple[bytes, bytes]:
    """The type and source of a device's file system, or nothing if they are unknown."""
    wanted = b"%d:%d" % (os.major(device), os.minor(device))
    try:
        with open("/proc/self/mountinfo", "rb") as mounts:
            for line in mounts:
                if line.split()[2] == wanted:
                    file_system, source, *_ = line.partition(b" - ")[2].split(b" ")
                    return file_system, source
    except OSError:
        pass
    return b"", b""
