"""Keeps in the mesh what a task wrote in a shared directory, so that later steps go on when that machine has left."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Iterable

from cachetools.func import ttl_cache

from bagflow_agent.execution.commands.shepherding import FileObserver
from bagflow_agent.execution.launcher import ShepherdLink
from bagflow_agent.execution.launching.messages import JobOutcome
from bagflow_agent.execution.services import Services
from bagflow_agent.execution.workspace import INLINE_BYTES_PER_RESULT
from bagflow_agent.storage.blobs import DIGEST_BYTES, BlobStore
from bagflow_common.files.ignoring import HiddenOrIgnored
from bagflow_common.files.inherited.named import NamedOutputs
from bagflow_common.files.paths import is_system, is_within
from bagflow_common.templates.words import PathWords
from bagflow_proto.limits import INLINE_FILE_BYTES, MIB
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, BagSpec, Change, File, Result, Task

# Of one task. A later step gets whatever is more from the directory itself.
_MAX_BYTES = 1024 * MIB
_SHARE_OF_FREE_ROOM = 0.1
_RULES_KEPT_S = 5.0


class CopyingObserver:
    """A `FileObserver` that adds contents to the footprints of another, while some bag comes after this one."""

    def __init__(self, tracer: FileObserver, spec: BagSpec, services: Services) -> None:
        self._tracer = tracer
        self._spec = spec
        self._services = services
        self._task = Task()

    def shepherd(self) -> contextlib.AbstractAsyncContextManager[ShepherdLink]:
        return self._tracer.shepherd()

    async def take(self, task: Task, outcome: JobOutcome) -> JobOutcome | None:
        self._task = task
        return await self._tracer.take(task, outcome)

    async def complete(self, result: Result) -> None:
        await self._tracer.complete(result)
        written = [it for it in result.footprint.written if it.after.kind == File.KIND_REGULAR and not it.appended]
        if written and result.state == TASK_STATE_SUCCEEDED and await self._services.homes.has_later_steps(self._spec):
            directory = self._spec.command.directory.path
            named = NamedOutputs(PathWords(self._spec), directory, self._task)
            await asyncio.to_thread(_add_contents, written, named, directory, self._services.blobs)


@ttl_cache(maxsize=8, ttl=_RULES_KEPT_S)
def _unsent_in(directory: bytes) -> HiddenOrIgnored:
    """Reading the rules starts git, which is too slow for every task."""
    return HiddenOrIgnored(directory)


def _add_contents(written: Iterable[Change], named: NamedOutputs, directory: bytes, blobs: BlobStore) -> None:
    room_bytes = min(_MAX_BYTES, int(shutil.disk_usage(blobs.root).free * _SHARE_OF_FREE_ROOM))
    inline_bytes, unsent = INLINE_BYTES_PER_RESULT, _unsent_in(directory)
    for change in sorted(written, key=lambda change: change.after.size_bytes):
        file, path = change.after, change.real_path or os.path.join(directory, change.after.path)
        if file.size_bytes > room_bytes:
            return
        is_wanted = os.path.join(directory, file.path) in named or path not in unsent
        if is_wanted and (is_within(path, directory) or not is_system(path)):
            room_bytes -= file.size_bytes
            is_inline = file.size_bytes <= min(INLINE_FILE_BYTES, inline_bytes)
            inline_bytes -= file.size_bytes * is_inline
            with contextlib.suppress(OSError):
                _add_content(file, path, None if is_inline else blobs)


def _add_content(file: File, path: bytes, blobs: BlobStore | None) -> None:
    """Adds nothing if the file has changed since the task ended. Without `blobs` the content goes inline."""

    def is_unchanged() -> bool:
        status = os.stat(path)
        return (status.st_size, status.st_mtime_ns) == (file.size_bytes, file.mtime_ns)

    if not is_unchanged():
        return
    if blobs is None:
        with open(path, "rb") as source:
            content = source.read(file.size_bytes)
        if is_unchanged():
            file.inline = content
        return
    copy = blobs.partial_path(os.urandom(DIGEST_BYTES))
    try:
        shutil.copyfile(path, copy)
        if is_unchanged():
            file.blob.CopyFrom(blobs.adopt(copy))
    finally:
        copy.unlink(missing_ok=True)
