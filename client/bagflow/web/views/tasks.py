"""One task, and downloads of its output and files."""

import asyncio
import itertools
import os
from collections.abc import AsyncIterator, Sequence
from urllib.parse import quote

from aiohttp import web

from bagflow.errors import Error, NotFoundError
from bagflow.inspecting.records import status_of, streams_of
from bagflow.transport.remote import RemoteBag
from bagflow.web.charts.mesh_map import site_colours
from bagflow.web.views.visit import Visit
from bagflow.web.watching.bag import BagWatch
from bagflow.web.watching.task import files_of
from bagflow_common.calls.log_records import with_records_as_text
from bagflow_common.text import harmless
from bagflow_proto.v1.bag_pb2 import Data
from bagflow_proto.v1.client_pb2 import Row


async def task(visit: Visit) -> web.Response:
    watch, number = await _task_of(visit)
    reading = watch.task(number)
    snapshot, *_ = await asyncio.gather(visit.snapshot(), watch.status.get(visit.patience), reading.get(visit.patience))
    return visit.render(
        "task.html",
        bag=status_of(watch.latest, watch.latest.spec),
        is_calls=watch.latest.spec.HasField("calls"),
        number=number,
        facts=reading.value,
        is_stale=reading.is_stale,
        error=str(reading.error or ""),
        colours=site_colours(snapshot.sites),
    )


async def whole_output(visit: Visit) -> web.StreamResponse:
    (bag, row), stream = await _finished_task(visit), visit.request.match_info["stream"]
    chunks = _chunks(bag, streams_of(row.result, stream == "stderr"))
    has_log_records = stream == "stderr" and bag.spec.HasField("calls")
    name = f"{bag.id}-{row.result.task}-{stream}.txt"
    return await _download(visit, name, with_records_as_text(chunks) if has_log_records else chunks)


async def file(visit: Visit) -> web.StreamResponse:
    bag, row = await _finished_task(visit)
    chosen = next(itertools.islice(files_of(bag.spec, row), int(visit.request.match_info["file"]), None), None)
    if chosen is None or chosen.content is None:
        raise NotFoundError("the mesh does not store that file")
    return await _download(visit, os.path.basename(chosen.path), _chunks(bag, [chosen.content]))


async def _task_of(visit: Visit) -> tuple[BagWatch, int]:
    watch, number = await visit.bag(), int(visit.request.match_info["task"])
    if number > watch.latest.total:
        watch.status.expire()
        await watch.status.get(visit.patience)
    if not 1 <= number <= watch.latest.total:
        raise NotFoundError(f"this bag has no task {number}; it has {watch.latest.total:,}, numbered from 1")
    return watch, number


async def _finished_task(visit: Visit) -> tuple[RemoteBag, Row]:
    watch, number = await _task_of(visit)
    bag = await watch.remote()
    if (row := await bag.row(number)) is None:
        raise NotFoundError(f"task {number} has not finished")
    return bag, row


async def _chunks(bag: RemoteBag, parts: Sequence[Data]) -> AsyncIterator[bytes]:
    for part in parts:
        async for chunk in bag.session.chunks(bag.id, part):
            yield chunk


async def _download(visit: Visit, name: str, chunks: AsyncIterator[bytes]) -> web.StreamResponse:
    """Always an attachment: a browser that showed a task's HTML here would give its scripts the token."""
    disposition = f"attachment; filename*=UTF-8''{quote(harmless(name), safe='')}"
    response = web.StreamResponse(
        headers={"Content-Type": "application/octet-stream", "Content-Disposition": disposition}
    )
    first = await anext(chunks, b"")  # an error until here still gets a page
    await response.prepare(visit.request)
    try:
        await response.write(first)
        async for chunk in chunks:
            await response.write(chunk)
    except Error:
        if transport := visit.request.transport:
            transport.abort()  # so that the browser does not take a part for the whole
    return response
