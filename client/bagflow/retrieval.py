"""Brings the files that tasks made to this machine. A file appears whole or not at all."""

import asyncio
import contextlib
import os
from collections.abc import Iterable, Sequence

from bagflow.errors import StorageError
from bagflow.inputs import leaves_directory
from bagflow.plan import output_paths
from bagflow.remote import RemoteBag
from bagflow.scratch import Scratch
from bagflow.session import cancel_all
from bagflow.uploads import Upload
from bagflow_proto.v1.bag_pb2 import Data, File, Result

_FILES_AT_ONCE = 16


class Retrieval:
    """An `--output` replaces what is there. No other file ever does."""

    def __init__(self, bag: RemoteBag, directory: bytes) -> None:
        self.set_aside = 0  # files that went into a folder named for the bag and task
        self.failed = 0
        self._first_failure = ""
        self._bag = bag
        self._root = os.path.realpath(directory)
        self._owners = Scratch()

    async def bring(self, tasks: Iterable[tuple[Result, Sequence[bytes]]]) -> list[tuple[int, bytes]]:
        """Takes results with their values. Returns each file's task, and its path below the directory."""
        wanted = (
            (result, file, outputs)
            for result, values in tasks
            for outputs in [output_paths(self._bag.spec.command, values, result.task)]
            for file in result.files
        )
        brought: list[tuple[int, bytes]] = []

        async def work() -> None:
            for result, file, outputs in wanted:
                try:
                    brought.append((result.task, await self._bring(result, file, outputs)))
                except (StorageError, OSError) as error:
                    if isinstance(error, ConnectionError):
                        raise
                    cause = error.strerror if isinstance(error, OSError) else error
                    self.failed += 1
                    self._first_failure = (
                        self._first_failure or f"{os.fsdecode(file.path)} of task {result.task}: {cause}"
                    )

        workers = [asyncio.create_task(work()) for _ in range(_FILES_AT_ONCE)]
        try:
            await asyncio.gather(*workers)
        finally:
            await cancel_all(workers)
        return sorted(brought)

    def note(self) -> str:
        """What the user should know about where the files went, or ""."""
        if not self.set_aside:
            return ""
        return (
            f"{self.set_aside:,} file{'s' * (self.set_aside > 1)} whose name was taken "
            f"went into folders named {self._folder('TASK')}"
        )

    def check(self) -> None:
        """Raise StorageError if any file could not be brought."""
        if self.failed:
            others = f" (and {self.failed - 1:,} more)" * (self.failed > 1)
            raise StorageError(f"could not bring back {self._first_failure}{others}")

    def _folder(self, task: int | str) -> str:
        return f"bagflow-{self._bag.id.replace('/', '_')}-{task}"

    async def _bring(self, result: Result, file: File, outputs: Sequence[bytes]) -> bytes:
        path = os.path.normpath(file.path)
        if leaves_directory(file.path) or b"\0" in path or path == b".":
            raise StorageError("its path leads out of the directory")
        aside = os.path.join(os.fsencode(self._folder(result.task)), path)
        if any(path == output or path.startswith(output + b"/") for output in outputs):
            await self._write(file, path, may_replace=True)
            return path
        if self._may_claim(path, aside, result.task):
            with contextlib.suppress(FileExistsError, NotADirectoryError):
                await self._write(file, path, may_replace=False)
                return path
        if not self._is_direct(aside):
            raise StorageError("a symbolic link is in its way")
        await self._write(file, aside, may_replace=True)
        self.set_aside += 1
        return aside

    def _may_claim(self, path: bytes, aside: bytes, task: int) -> bool:
        """A file that an earlier retrieval set aside stays there."""
        if not self._is_direct(path) or os.path.lexists(os.path.join(self._root, aside)):
            return False
        return self._owners.setdefault(path, b"%d" % task) == b"%d" % task

    def _is_direct(self, path: bytes) -> bool:
        """Only a path that the user named may lead through the user's symbolic links."""
        parent = os.path.dirname(os.path.join(self._root, path))
        return os.path.realpath(parent) == parent

    async def _write(self, file: File, path: bytes, *, may_replace: bool) -> None:
        target = os.path.join(self._root, path)
        if not file.HasField("blob"):
            os.makedirs(target, exist_ok=True)
            return
        if await _holds(target, file):
            return
        if not may_replace and os.path.lexists(target):
            raise FileExistsError
        os.makedirs(os.path.dirname(target), exist_ok=True)
        draft = os.path.join(os.path.dirname(target), b".bagflow-%s.part" % os.urandom(6).hex().encode())
        try:
            with (
                open(draft, "xb", opener=lambda name, flags: os.open(name, flags, file.mode & 0o777)) as stream,
            ):
                async with contextlib.aclosing(self._bag.session.chunks(self._bag.id, Data(blob=file.blob))) as chunks:
                    async for chunk in chunks:
                        stream.write(chunk)
            if not may_replace and os.path.lexists(target):
                raise FileExistsError
            os.replace(draft, target)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)


async def _holds(path: bytes, file: File) -> bool:
    """Whether the very same bytes are there already."""
    try:
        if not os.path.isfile(path) or os.path.getsize(path) != file.blob.size_bytes:
            return False
        return (await asyncio.to_thread(Upload.of_file, path)).blob.digest == file.blob.digest
    except OSError:
        return False
