"""Runs a bag's unsuccessful tasks again, on the files as they are now."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable, Sequence

from bagflow.inheriting.ancestry import has_journals
from bagflow.inheriting.outputs import EarlierOutputs
from bagflow.inheriting.renewing import PresentInputs
from bagflow.submit.ahead import AheadUploader
from bagflow.submit.serving import is_at_home, serve_home
from bagflow.transport.remote import RemoteBag
from bagflow.transport.uploads import Upload
from bagflow_common.files.disk import HomeDisk
from bagflow_common.tasksets import pack
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, BagSpec, Directory, File, Retry, Task
from bagflow_proto.v1.client_pb2 import BagStatus
from bagflow_proto.v1.home_pb2 import SnapshotIndex

_log = logging.getLogger("bagflow")


async def retry_bag(bag: RemoteBag, retry: Retry, tell: Callable[[str], None] = _log.warning) -> BagStatus:
    """Retry the tasks. On the bag's own machine, a new snapshot carries the files that they name or declare."""
    if supply := serve_home(bag.session, bag.spec):
        supply.rescan()
    uploads: Sequence[Upload] = ()
    kind = bag.spec.command.directory.kind
    has_news = is_at_home(bag.spec) or (kind == Directory.KIND_FIXED and (supply is not None or has_journals(bag.spec)))
    if has_news and (status := await bag.status()).succeeded < status.total:
        if kind in (Directory.KIND_PRIVATE, Directory.KIND_FIXED):
            if bag.spec.after:
                uploads = await _renewals(bag, status)
            elif kind == Directory.KIND_PRIVATE:
                uploads = await _repairs(bag, status)
            if ahead := await AheadUploader.begin(bag, supply, tell):
                uploads = await ahead.with_software(uploads)
            retry.snapshot.extend(upload.blob for upload in uploads)
        elif (ahead := await AheadUploader.begin(bag, supply, tell)) and await _needs_snapshot(bag, status, ahead):
            # Even an empty snapshot keeps tasks from reading the old one.
            empty = await _renewals(bag, status) if bag.spec.after else [Upload.of_bytes(b"")]
            choices = [await ahead.put_snapshot() or empty, empty]
            return await ahead.ask_with_snapshot({"retry": retry}, retry.snapshot, choices)
        elif bag.spec.after:
            uploads = await _renewals(bag, status)
            retry.snapshot.extend(upload.blob for upload in uploads)
    if retry.only_snapshot and not retry.snapshot:
        return await bag.status()
    return (await bag.ask(uploads, retry=retry)).status


async def _needs_snapshot(bag: RemoteBag, status: BagStatus, ahead: AheadUploader) -> bool:
    implied = ahead.implied
    await asyncio.to_thread(lambda: implied.include(implied.paths.of_every_task))
    await _visit_tasks(bag, status, lambda task: implied.include(implied.paths.of_task(task.number, task.values)))
    return ahead.lacks_anything or bool(status.seal.snapshot)


async def _repairs(bag: RemoteBag, status: BagStatus) -> list[Upload]:
    repairs, command = _ChangedInputs(bag.spec), bag.spec.command
    await asyncio.to_thread(repairs.check, [*command.inputs, command.program])
    await _visit_tasks(bag, status, lambda task: repairs.check(task.inputs))
    if not (repairs.files or status.seal.snapshot):
        return []
    index = SnapshotIndex(repaired=repairs.files.values())
    return [Upload.of_bytes(index.SerializeToString()), *repairs.uploads]


async def _renewals(bag: RemoteBag, status: BagStatus) -> list[Upload]:
    """A snapshot that says which of the earlier steps' changes are at home now, with the declared inputs there."""
    inputs, earlier = PresentInputs(bag.spec), await EarlierOutputs.read(bag)
    if bag.spec.command.directory.kind == Directory.KIND_PRIVATE:
        await _visit_tasks(bag, status, inputs.add)
    earlier.inheritance.renewed = pack(inputs.tasks)
    index = SnapshotIndex(repaired=inputs.files.values(), inheritance=earlier.inheritance)
    return [Upload.of_bytes(index.SerializeToString()), *inputs.uploads.values()]


async def _visit_tasks(bag: RemoteBag, status: BagStatus, visit: Callable[[Task], None]) -> None:
    """Call `visit`, on a thread, for each task that a retry runs again."""
    async for page in bag.pages(with_output=False, only_failures=not (status.cancelled or status.skipped)):
        tasks = [row.task for row in page if row.result.state != TASK_STATE_SUCCEEDED]
        await asyncio.to_thread(list, map(visit, tasks))


class _ChangedInputs:
    """Collects the declared inputs that have changed. A deleted input keeps the version that was submitted."""

    def __init__(self, spec: BagSpec) -> None:
        self.files: dict[bytes, File] = {}
        self.uploads: list[Upload] = []
        self._disk = HomeDisk(spec)

    def check(self, inputs: Iterable[File]) -> None:
        for old in inputs:
            if old.path in self.files or not (old.HasField("blob") or old.HasField("inline")):
                continue
            try:
                new = self._disk.read(os.path.realpath(os.path.join(self._disk.directory, old.path)))
            except OSError:
                continue
            new.mode &= 0o777
            if new.digest != (old.blob.digest or Upload.of_bytes(old.inline).blob.digest) or new.mode != old.mode:
                upload = Upload(new.blob, path=new.path) if new.HasField("blob") else Upload.of_bytes(new.inline)
                self.uploads.append(upload)
                new.ClearField("inline")
                new.MergeFrom(File(path=old.path, blob=upload.blob))
                self.files[old.path] = new
