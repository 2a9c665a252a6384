"""What agents ask an Executor for rather than store: its key, its surroundings and its modules.

`bagflow_common.calls.client_link` describes the questions.
"""

import marshal
import os
import pickle
from typing import NamedTuple

from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID

from bagflow.pickling.modules import ImportedModules, ModuleVersions
from bagflow.pickling.packer import Packer
from bagflow_common.calls import surroundings
from bagflow_common.calls.client_link import WorkerConfig
from bagflow_common.calls.encryption import NoCipher
from bagflow_common.calls.loading import parents
from bagflow_common.calls.shipped import CLASS_PREFIX, ModuleSource
from bagflow_proto.limits import MIB

_ANSWER_BYTES = MIB


class _Generation(NamedTuple):
    """The state in which some workers start."""

    config: bytes
    modules: ModuleVersions
    described: dict[str, object]


class Generations:
    """Notices when the script's modules have changed so that later calls need new workers."""

    def __init__(self, key: bytes, calls_per_worker: int = 0) -> None:
        self.initializer = b""
        self._key = key
        self._calls_per_worker = calls_per_worker
        self._imported = ImportedModules()
        self._generations: list[_Generation] = []
        self._is_outdated = True
        self._variables: dict[str, str] = {}
        self._classes: dict[str, ModuleSource] = {}

    @property
    def script_directory(self) -> bytes:
        return os.fsencode(self._imported.home)

    def roots(self) -> list[bytes]:
        """Where the user's code is, and so the files that it finds through `__file__`."""
        own_path = (entry for entry in surroundings.search_path() if not surroundings.is_installed(entry))
        return [self.script_directory, *map(os.fsencode, own_path)]

    def generation(self) -> int:
        """The generation of a call submitted now. The first begins at the first call, when a standard pool forks."""
        for name in self._imported.refresh():
            if self._is_outdated or not self._generations[-1].modules.take(name, self._imported.sources[name]):
                self._is_outdated = True
        if self._is_outdated:
            modules = ModuleVersions(self._imported)
            described = self._describe(modules)
            config = WorkerConfig(self._key, self._calls_per_worker, pickle.dumps(described))
            self._generations.append(_Generation(marshal.dumps(tuple(config)), modules, described))
            self._is_outdated = False
        return len(self._generations) - 1

    def override(self, variables: dict[str, str]) -> None:
        """Give workers these environment variables, whatever the script's are. Call it before the first call."""
        self._variables = variables

    def get(self, number: int) -> _Generation:
        return self._generations[number]

    def catch_up(self) -> None:
        """Begin a new generation if the script has changed its surroundings."""
        if not self._is_outdated:
            latest = self._generations[-1]
            self._is_outdated = self._describe(latest.modules) != latest.described

    def _describe(self, modules: ModuleVersions) -> dict[str, object]:
        return surroundings.describe(modules.top_names, modules.imported, self.initializer, self._variables)

    def read(self, number: int, name: str, offset: int) -> tuple[int, bytes]:
        """The size of a generation's config or module, and its bytes from the offset on. Raises LookupError."""
        generation = self._generations[number]
        find = self._find_class if name.startswith(CLASS_PREFIX) else generation.modules.find
        reply = marshal.dumps(find(name), 2) if name else generation.config
        return len(reply), reply[offset : offset + _ANSWER_BYTES]

    def _find_class(self, name: str) -> ModuleSource:
        """One of the script's, for a worker that meets it in a parent's value."""
        if name not in self._classes:
            cls = _DYNAMIC_CLASS_TRACKER_BY_ID[name.removeprefix(CLASS_PREFIX)]
            self._classes[name] = "", Packer(NoCipher(), uses_blobs=False).pack(parents.same, (cls,), {})[0]
        return self._classes[name]
