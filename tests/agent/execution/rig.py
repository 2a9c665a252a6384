"""A Runner with real processes, driven as a node would drive it."""

import asyncio
import itertools
import os
from collections import defaultdict

import psutil

from bagflow_agent.core.effects import Ran, Start, Stop
from bagflow_agent.execution.allowance import Allowance
from bagflow_agent.execution.runner import Runner
from bagflow_agent.storage.blobs import BlobStore
from bagflow_common.files.directories import directory_fingerprint
from bagflow_proto.v1.bag_pb2 import BagSpec, Command, Directory, File, Task
from support.harness import PATIENCE_S, is_running


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not (value := condition()):
            await asyncio.sleep(0.01)
    return value


class NoHomes:
    """For tasks that need no mirror."""

    def free(self, bag):
        pass


class Rig:
    def __init__(self, root):
        self.here = root / "here"
        self.state = root / "state"
        self.work_dir = self.state / "work"
        self.here.mkdir(exist_ok=True)
        self.elsewhere = BlobStore(root / "elsewhere")
        self.fetched = []
        self.news = defaultdict(list)
        self.runner = None
        self.is_in_slurm_job = False
        self._ids = itertools.count(1)

    async def open(self):
        if self.runner is None:
            self.blobs = BlobStore(self.state / "blobs")
            allowance = Allowance(2, 2**30, ("2", "5"))
            self.runner = Runner(
                "ada", self.work_dir, self.blobs, allowance, self._fetch, self._hear, NoHomes(), self.is_in_slurm_job
            )
            await self.runner.open()

    async def close(self):
        if self.runner is not None:
            await self.runner.close()

    def spec(self, *words, directory=None, inputs=(), outputs=(), program=None, **options):
        path = os.fsencode(self.here)
        command = Command(
            words=map(os.fsencode, words),
            columns=["1"],
            directory=directory or Directory(path=path, fingerprint=directory_fingerprint(path)),
            inputs=inputs,
            outputs=map(os.fsencode, outputs),
            program=program,
        )
        return BagSpec(id=f"bag{next(self._ids)}", command=command, **options)

    def file(self, path, content, mode=0o644):
        """A file that only another agent has."""
        return File(path=os.fsencode(path), mode=mode, blob=self.elsewhere.put(content))

    async def start(self, spec, *values, gpus=(), **task_fields):
        await self.open()
        tasks = [
            Task(number=number, values=[os.fsencode(value)], **task_fields)
            for number, value in enumerate(values or ["x"], 1)
        ]
        run = next(self._ids)
        self.runner.start(Start(run, spec, tasks, 1, gpus))
        return run

    def stop(self, run):
        self.runner.stop(Stop(run))

    async def ended(self, run):
        """All the news of a run, as one."""
        news = self.news[run]
        await until(lambda: news and news[-1].ended)
        assert not any(each.ended for each in news[:-1])
        results = [result for each in news for result in each.results]
        # On a slow machine the budget ends first, and the later tasks come back in an earlier report.
        unstarted = sorted(number for each in news for number in each.unstarted)
        return Ran(run, results, unstarted, unfit=news[-1].unfit, may_wait=news[-1].may_wait)

    async def run(self, spec, *values, **options):
        return await self.ended(await self.start(spec, *values, **options))

    async def result(self, spec, value="x", **options):
        news = await self.run(spec, value, **options)
        assert (news.unfit, len(news.results)) == ("", 1)
        return news.results[0]

    async def pids(self, count):
        """Wait until the tasks have written so many pids to the file `pids`."""
        file = self.here / "pids"
        await until(lambda: file.exists() and file.read_text().count("\n") >= count)
        return [int(line) for line in file.read_text().split()]

    def launcher(self):
        children = [child for child in psutil.Process().children() if is_running(child.pid)]
        (launcher,) = [child for child in children if str(self.work_dir) in child.cmdline()]
        return launcher

    def content(self, blob):
        return self.blobs.path(blob.digest).read_bytes()

    def _hear(self, news):
        self.news[news.run].append(news)

    async def _fetch(self, bag, blobs):
        for blob in blobs:
            self.fetched.append(blob)
            self.blobs.put(self.elsewhere.path(blob.digest).read_bytes())
