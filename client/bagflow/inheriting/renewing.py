"""Finds anew the declared inputs of a step's retried tasks, since earlier steps may have made or removed some."""

import glob
import os

from pyroaring import BitMap

from bagflow.planning.inputs import InputFiles
from bagflow.transport.uploads import Upload
from bagflow_common.files.inherited.declared import input_patterns, is_link
from bagflow_proto.v1.bag_pb2 import BagSpec, File, Task


class PresentInputs:
    """Collects what the `--input` options of some tasks match now."""

    def __init__(self, spec: BagSpec) -> None:
        self.tasks = BitMap()
        self.files: dict[bytes, File] = {}
        self.uploads: dict[bytes, Upload] = {}  # by digest
        self._spec = spec
        self._prefix = os.path.join(spec.command.directory.path, b"")
        self._finder = InputFiles(may_lack=True)
        self._patterns: set[bytes] = set()

    def add(self, task: Task) -> None:
        """It blocks. Raises InputError."""
        self.tasks.add(task.number)
        program = self._spec.inheritance.program
        patterns = {*input_patterns(self._spec, task), *[glob.escape(program)] * bool(program)} - self._patterns
        self._patterns |= patterns
        files, uploads = self._finder.collect(glob.escape(self._prefix) + pattern for pattern in patterns)
        for file in files:
            file.path = os.path.relpath(file.path, self._prefix)
            self.files[file.path + b"/" * is_link(file)] = file
        self.uploads.update((upload.blob.digest, upload) for upload in uploads)
