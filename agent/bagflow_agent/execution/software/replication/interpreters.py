"""Chooses the Python under a replica, and tells which of the submitter's packages run on it."""

import functools
import os
import shutil
import sys

from packaging import tags

from bagflow_common.files.directories import Unfit
from bagflow_common.software.description import probe_python, running_python
from bagflow_proto.v1.bag_pb2 import Software
from bagflow_proto.v1.software_pb2 import Package


class Interpreter:
    """A conda environment brings its own. Any other gets this machine's of the same version, or else the agent's."""

    def __init__(self, software: Software) -> None:
        """It blocks, and raises Unfit."""
        machine = os.uname().machine
        self.name = software.python
        self.executable = b""
        if software.kind == Software.KIND_CONDA:
            if software.machine != machine:
                raise Unfit(f"conda's programs were built for {software.machine}, and this machine is {machine}")
        elif software.python == running_python().name or not (found := _find(software)):
            self.name, self.executable = running_python().name, os.fsencode(os.path.realpath(sys.executable))
        else:
            self.executable = found
        self._is_like_home = (self.name, machine) == (software.python, software.machine)

    @property
    def version(self) -> str:
        """As in the name of its folder in lib, such as 3.11 or 3.13t."""
        return self.name.partition("-")[2]

    def runs(self, package: Package) -> bool:
        """A wheel's tags also say how old a C library it can bear."""
        if not package.is_compiled:
            return True
        if not package.tags or self.name.partition("-")[0] != "cpython":
            return self._is_like_home
        return any(tag in _supported_tags(self.version) for text in package.tags for tag in tags.parse_tag(text))


def _find(software: Software) -> bytes:
    on_path = shutil.which(b"python" + software.python.partition("-")[2].encode())
    for executable in filter(None, (software.base_executable, on_path)):
        if (python := probe_python(executable)) and python.name == software.python:
            return os.path.realpath(python.executable)
    return b""


@functools.cache
def _supported_tags(version: str) -> frozenset[tags.Tag]:
    numbers = tuple(map(int, version.rstrip("dmt").split(".")))
    interpreter = "cp{}{}".format(*numbers)
    return frozenset(
        [*tags.cpython_tags(numbers, ["cp" + version.replace(".", "")]), *tags.compatible_tags(numbers, interpreter)]
    )
