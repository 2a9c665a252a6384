"""An agent's copy of a submitter's environment, made of hard links to the packages in its cache."""

import contextlib
import os
import shutil
import threading
from collections.abc import Iterable

from bagflow_agent.execution.software.own_packages import link_bagflow
from bagflow_agent.execution.software.replication.cache import LINKED, SoftwareCache, boot_id
from bagflow_agent.execution.software.replication.interpreters import Interpreter
from bagflow_agent.execution.software.replication.relocation import MAX_CONDA_PREFIX_BYTES, Relocation
from bagflow_common.files.directories import Unfit
from bagflow_common.files.paths import shown
from bagflow_proto.v1.bag_pb2 import File, Software
from bagflow_proto.v1.software_pb2 import ArchiveIndex, Manifest, Package


class CopiedEnvironment:
    """It is a real virtual or conda environment, so subprocesses and other tools need no help to use it.

    A package that is not linked yet has empty placeholders at its roots, which keep directory listings right.
    A task may see those only in a mirror, which holds up any look at them. Methods block, and raise OSError.
    """

    def __init__(
        self, cache: SoftwareCache, folder: bytes, software: Software, manifest: Manifest, interpreter: Interpreter
    ) -> None:
        self._folder = folder
        self.prefix = self._folder + b"/env"
        self.relocation = Relocation(software, manifest.places, self.prefix)
        self.linked: set[bytes] = set()  # the keys of the packages that are in place
        self._cache = cache
        self._software = software
        self._manifest = manifest
        self._interpreter = interpreter
        self._lock = threading.Lock()
        self._is_ready = False
        is_unfit = len(self.prefix) > MAX_CONDA_PREFIX_BYTES or len(self.prefix.split()) > 1
        if software.kind == Software.KIND_CONDA and is_unfit:
            raise Unfit(f"conda's programs cannot run from {shown(self.prefix)}; give the agent a plainer --state-dir")

    def reopen(self) -> bool:
        """Whether it is there from an earlier bag, and no crash or task has changed it since."""
        with self._lock, contextlib.suppress(OSError):
            if not self._is_ready and self._is_as_left():
                self.linked, self._is_ready = set(map(self._marked_key, self._markers())), True
            os.utime(self._folder)
        return self._is_ready

    def was_changed(self) -> bool:
        """Whether a bag that is using it has edited, installed or removed a package."""
        with self._lock:
            return self._is_ready and not self._is_as_left()

    def create(self, metadata: ArchiveIndex) -> None:
        with self._lock:
            if self._is_ready:
                return
            self._cache.discard(self._folder)
            os.makedirs(os.path.join(self._folder, LINKED))
            self._make_directories([b"bin", *self._manifest.places, *self._parents_of_roots()])
            for package in self._manifest.packages:
                for root in package.roots:
                    _make_placeholder(os.path.join(self.prefix, root.path), root.kind)
            self._link(self._manifest.metadata, self._manifest.metadata.key, metadata)
            if self._software.kind == Software.KIND_CONDA:
                self._make_directories([b"conda-meta"])  # by which programs recognise such an environment
            else:
                self._add_interpreter()
            if self._software.python:
                self._add_sites()
            self._note_state()
            self._is_ready = True

    def link(self, package: Package, stored_key: bytes, index: ArchiveIndex) -> None:
        """`stored_key` is the package's own, unless uv installed another build of it."""
        with self._lock:
            if package.key in self.linked:
                return
            if is_other_build := stored_key != package.key:
                for root in package.roots:
                    with contextlib.suppress(OSError):
                        (os.rmdir if root.kind == File.KIND_DIRECTORY else os.unlink)(self.prefix + b"/" + root.path)
            self._link(package, stored_key, index)
            if is_other_build:
                self._note_state()

    def _link(self, package: Package, stored_key: bytes, index: ArchiveIndex) -> None:
        """After a crash halfway there is no marker, and all of it is done again."""
        top = self._cache.files_of(stored_key)
        self._make_directories({os.path.dirname(file.path) for file in index.files})
        for file in index.files:
            location, target = top + b"/" + file.path, self.prefix + b"/" + file.path
            # A placeholder is replaced in one step, or a listing could miss its name.
            is_taken = os.path.lexists(target)
            new = self._folder + b"/new" if is_taken else target
            if is_taken and os.path.lexists(new):
                os.unlink(new)
            if file.kind == File.KIND_LINK:
                os.symlink(self.relocation.in_text(file.inline, index.prefixes), new)
            elif (content := self.relocation.rewritten(file.path, location, index.prefixes, package.is_conda)) is None:
                _link_or_copy(location, new)
            else:
                _write(new, content, file.mode)
            if is_taken:
                os.replace(new, target)
        _write(os.path.join(self._folder, LINKED, stored_key.hex().encode()), package.key)
        self.linked.add(package.key)

    def _is_as_left(self) -> bool:
        with contextlib.suppress(OSError), open(self._folder + b"/ready", "rb") as file:
            return file.read() == self._state() and all(map(self._is_as_linked, self._markers()))
        return False

    def _markers(self) -> list[bytes]:
        return os.listdir(os.path.join(self._folder, LINKED))

    def _is_as_linked(self, marker: bytes) -> bool:
        index = self._cache.use(bytes.fromhex(marker.decode()))
        linked_ns = os.stat(os.path.join(self._folder, LINKED, marker)).st_mtime_ns
        return index is not None and all(
            os.lstat(self.prefix + b"/" + file.path).st_mtime_ns <= linked_ns for file in index.files
        )

    def _marked_key(self, name: bytes) -> bytes:
        with open(os.path.join(self._folder, LINKED, name), "rb") as file:
            return file.read()

    def _parents_of_roots(self) -> set[bytes]:
        return {os.path.dirname(root.path) for package in self._manifest.packages for root in package.roots}

    def _make_directories(self, paths: Iterable[bytes]) -> None:
        for path in paths:
            os.makedirs(os.path.join(self.prefix, path), exist_ok=True)

    def _add_interpreter(self) -> None:
        """As the `venv` module does."""
        executable, version = self._interpreter.executable, self._interpreter.version.encode()
        settings = b"home = %b\ninclude-system-site-packages = false\nversion = %b\n"
        _write(self.prefix + b"/pyvenv.cfg", settings % (os.path.dirname(executable), version))
        home_version = self._software.python.partition("-")[2].encode()
        for name in {b"python", b"python3", b"python" + version, b"python" + home_version}:
            os.symlink(executable, self.prefix + b"/bin/" + name)

    def _add_sites(self) -> None:
        """Python finds one site directory by itself, and a .pth file there leads it to the others."""
        version = self._interpreter.version.encode()
        own = b"%b/lib/python%b/site-packages" % (self.prefix, version)
        os.makedirs(own, exist_ok=True)
        lines = []
        for place in self._manifest.places[: len(self._software.sites)]:
            site = os.path.join(self.prefix, place)
            path = ascii(os.fsdecode(site))
            if site != own:
                lines.append(f"import site, sys; {path} in sys.path or site.addsitedir({path})\n")
            elif lines:
                lines.append(f"import sys; sys.path.remove({path}); sys.path.append({path})\n")
        if lines:
            _write(own + b"/zzz-bagflow-sites.pth", "".join(lines).encode())
        link_bagflow(own)

    def _state(self) -> bytes:
        """A task that installs or removes a package changes the names in a site directory."""
        sites = (os.path.join(self.prefix, place) for place in self._manifest.places)
        names = (name for site in sites for name in sorted(os.listdir(site)) if name != b"__pycache__")
        return b"\0".join([boot_id().encode(), *names])

    def _note_state(self) -> None:
        _write(self._folder + b"/ready", self._state())


def _make_placeholder(path: bytes, kind: File.Kind) -> None:
    if kind == File.KIND_DIRECTORY:
        os.mkdir(path)
    elif kind == File.KIND_LINK:
        os.symlink(b"absent", path)
    else:
        _write(path, b"")


def _link_or_copy(source: bytes, target: bytes) -> None:
    try:
        os.link(source, target)
    except OSError:  # AFS and some FUSE file systems have no hard links between directories
        shutil.copy(source, target)


def _write(path: bytes, content: bytes, mode: int = 0o644) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(content)
