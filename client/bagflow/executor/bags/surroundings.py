"""What all of an Executor's bags have in common: the script's directory, software and modules, and the initializer."""

import os
import secrets
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bagflow.executor.bags.paths import OutsideDirectories
from bagflow.executor.generations import Generations
from bagflow.pickling.packer import Packer, SharedBlob
from bagflow.pickling.paths import paths_in
from bagflow.planning.options import new_spec
from bagflow_common.files.directories import directory_fingerprint
from bagflow_common.software.description import running_software
from bagflow_proto.v1.bag_pb2 import BagSpec

_OPTION_FIELDS = ("attempts", "timeout_s", "estimate_s", "priority", "speculate", "max_running")


class WorkerOptions(NamedTuple):
    """The Executor's arguments that concern each worker."""

    initializer: Callable[..., object] | None = None
    initargs: Sequence[object] = ()
    calls_per_worker: int = 0


class Surroundings:
    """Reads them at the first call, into the spec of the Executor's first bag."""

    def __init__(self, spec: BagSpec, packer: Packer, workers: WorkerOptions, is_temporary: bool) -> None:
        self.packer = packer
        self.is_temporary = is_temporary
        self.generations = Generations(packer.cipher.key, workers.calls_per_worker)
        self.initializer_blobs: Sequence[SharedBlob] = ()
        self.roots: list[bytes] = []
        self.outside: OutsideDirectories | None = None
        self._spec = spec
        self._workers = workers
        spec.dies_with_client = True
        spec.script = os.fsencode(sys.argv[0]) if sys.argv else b""
        spec.calls.python = f"{sys.implementation.name}-{sys.version_info.major}.{sys.version_info.minor}"

    def describe(self) -> int:
        """Returns the generation of a call that is submitted now."""
        if not self.roots:  # at the first call, which is when a standard pool starts its workers
            if initializer := self._workers.initializer:
                packed = self.packer.pack(initializer, self._workers.initargs, {})
                self.generations.initializer, self.initializer_blobs = packed
            directory = self._spec.calls.directory
            directory.path = os.getcwdb()
            directory.fingerprint = directory_fingerprint(directory.path)
            directory.user_home = os.path.realpath(os.path.expanduser(b"~"))
            now = new_spec({})  # the script may have changed its locale or umask since it made the Executor
            self._spec.surroundings.CopyFrom(now.surroundings)
            if now.HasField("umask"):
                self._spec.umask = now.umask
            if not self.is_temporary:  # temporary agents run from this very environment
                self._spec.software.CopyFrom(running_software())
            # Python reads the seed as it starts. With one seed, all workers put a set in one order.
            seed = os.environb.get(b"PYTHONHASHSEED", b"")
            self._spec.env.append(b"PYTHONHASHSEED=" + (seed if seed.isdigit() else b"%d" % secrets.randbits(32)))
            if not self.is_temporary and directory.kind == directory.KIND_SUBMITTERS:
                common = [self.generations.script_directory, *paths_in(self.generations.initializer)]
                self.outside = OutsideDirectories(directory, common)
            self.roots = self.generations.roots()
        return self.generations.generation()

    def complete(self, spec: BagSpec) -> None:
        """Give a later bag all but its id and its calls' options."""
        if spec is not self._spec:
            options = BagSpec()
            options.CopyFrom(spec)
            spec.CopyFrom(self._spec)
            spec.calls.first_bag = self._spec.id
            spec.needs.CopyFrom(options.needs)
            for field in ("id", "submitted_unix_s", *_OPTION_FIELDS):
                setattr(spec, field, getattr(options, field))

    def catch_up(self) -> bool:
        """Let later calls see the surroundings as they are now. Returns False if the directory has changed."""
        self.generations.catch_up()
        directory = self._spec.calls.directory
        return not self.roots or (directory.path, directory.fingerprint) == (os.getcwdb(), directory_fingerprint("."))
