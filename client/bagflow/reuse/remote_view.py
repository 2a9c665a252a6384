"""With `--workdir PATH`, tasks may have run in a directory that only agents see."""

import asyncio
import os
from collections.abc import Iterable, Iterator

from bagflow.errors import InputError, NotFoundError
from bagflow.planning.disk_map import DiskMap
from bagflow.reuse.file_view import FileView
from bagflow.transport.session import Session
from bagflow_proto.v1.bag_pb2 import Directory, File, Footprint
from bagflow_proto.v1.client_pb2 import Request
from bagflow_proto.v1.probe_pb2 import Probe, Probes, Reading

_PROBES_AT_ONCE = 2000


class RemoteFileView(FileView):
    """An agent's files, examined through the mesh. Create the view on the event loop, and use it on another thread."""

    def __init__(self, session: Session, directory: bytes, since_unix_s: float, host: str) -> None:
        super().__init__(directory, since_unix_s)
        self.host = host
        self._session = session
        self._loop = asyncio.get_running_loop()
        self._readings = DiskMap()

    async def fetch(self, probes: Iterable[Probe]) -> None:
        """Ask for many readings in one request, before they are needed."""
        keyed = {probe.SerializeToString(): probe for probe in probes}
        waiting = [probe for key, probe in keyed.items() if self._readings.get(key) is None]
        while waiting:
            question = Probes(directory=self.directory, host=self.host, probes=waiting[:_PROBES_AT_ONCE])
            try:
                answer = (await self._session.ask(Request(probe=question))).readings
            except NotFoundError as error:
                raise InputError(
                    f"cannot check the earlier results of this name, since {error}; add such an agent, "
                    "or start afresh with `bagflow forget`"
                ) from None
            self.host = answer.host or self.host
            for probe, reading in zip(waiting, answer.readings, strict=False):
                self._readings.put(probe.SerializeToString(), reading.SerializeToString())
            del waiting[: len(answer.readings)]

    def expect(self, paths: Iterable[bytes]) -> None:
        probes = [Probe(path=path) for path in paths]
        asyncio.run_coroutine_threadsafe(self.fetch(probes), self._loop).result()

    def _read(self, probe: Probe) -> Reading:
        if self._readings.get(key := probe.SerializeToString()) is None:
            asyncio.run_coroutine_threadsafe(self.fetch([probe]), self._loop).result()
        return Reading.FromString(self._readings.get(key) or b"")


class FileViews:
    """Chooses the machine whose files a result is compared with."""

    def __init__(self, session: Session, directory: Directory, since_unix_s: float) -> None:
        self._session = session
        self._since_unix_s = since_unix_s
        self._is_fixed = directory.kind == Directory.KIND_FIXED
        self._local = FileView(directory.path, since_unix_s)
        self._is_absent = self._is_fixed and not os.path.isdir(directory.path)
        self._remote = {"": RemoteFileView(session, directory.path, since_unix_s, "")} if self._is_absent else {}

    def of(self, host: str) -> FileView:
        """`host` is that of a footprint which has been fetched, or empty."""
        return self._remote.get(host, self._local)

    async def fetch(self, footprints: Iterable[Footprint]) -> None:
        if not self._is_fixed:
            return
        probes: dict[str, list[Probe]] = {}
        for footprint in footprints:
            if footprint.host != self._local.host or self._is_absent:
                probes.setdefault(footprint.host, []).extend(_probes_for(footprint))
        for host, wanted in probes.items():
            if host not in self._remote:
                self._remote[host] = RemoteFileView(self._session, self._local.directory, self._since_unix_s, host)
            await self._remote[host].fetch(wanted)


def _probes_for(footprint: Footprint) -> Iterator[Probe]:
    for file in (*footprint.read, *(change.after for change in footprint.written)):
        yield Probe(path=file.path, kind=Probe.KIND_TARGET if file.kind == File.KIND_LINK else Probe.KIND_STATUS)
    for change in footprint.written:
        if change.appended:
            yield Probe(kind=Probe.KIND_TAIL_DIGEST, path=change.after.path, size_bytes=change.after.size_bytes)
