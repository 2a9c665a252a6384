"""The agent's side, driven as a node would drive it."""

import dataclasses
import marshal
import os
import pickle
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from agent.execution.rig import Rig, until
from bagflow.executor.generations import Generations
from bagflow.pickling.packer import Packer
from bagflow_agent.core.effects import Renew, Start
from bagflow_agent.execution.calls import pool
from bagflow_common.calls.client_link import READ
from bagflow_common.calls.encryption import Cipher
from bagflow_common.files.directories import directory_fingerprint
from bagflow_proto.v1.bag_pb2 import BagSpec, Calls, Directory, File, Task
from support.harness import is_running


class Clients(dict):
    """Stands for the mesh between an agent and the Executors of its bags."""

    def of(self, spec):
        async def ask(question):
            kind, *details = marshal.loads(question)
            return marshal.dumps((*self[spec.id].read(*details), 0) if kind == READ else None)

        return SimpleNamespace(ask=ask)

    def free(self, bag):
        pass


class CallRig(Rig):
    def __init__(self, root):
        super().__init__(root)
        self.clients = Clients()
        self.cipher = Cipher()

    async def open(self):
        await super().open()
        self.runner._services = dataclasses.replace(self.runner._services, homes=self.clients)

    def bag(self, **options):
        calls = Calls(directory=Directory(kind=Directory.KIND_PRIVATE))
        spec = BagSpec(id=f"bag{next(self._ids)}", calls=calls, **options)
        self.clients[spec.id] = Generations(self.cipher.key)
        self.clients[spec.id].generation()
        return spec

    def begin(self, spec, *calls, gpus=(), last_resort=False, **options):
        tasks, packer, run = [], Packer(), next(self._ids)
        packer.cipher = self.cipher
        for number, (function, *args) in enumerate(calls, 1):
            payload, blobs = packer.pack(function, args, {})
            inputs = [File(blob=self.elsewhere.put(blob.data)) for blob in blobs]
            tasks.append(Task(number=number, values=[self.cipher.encrypt(payload)], inputs=inputs))
        self.runner.start(Start(run, spec, tasks, 1, gpus, last_resort, **options))
        return run

    async def value(self, spec, *call, **options):
        (result,) = (await self.ended(self.begin(spec, call, **options))).results
        assert not result.error
        return self.opened(result)

    def opened(self, result):
        return pickle.loads(self.cipher.decrypt(result.value.inline))


@pytest.fixture
async def rig(tmp_path):
    rig = CallRig(tmp_path)
    await rig.open()
    yield rig
    await rig.close()


@pytest.fixture
def no_budget(monkeypatch):
    monkeypatch.setattr("bagflow_agent.execution.calls.batch.RUN_BUDGET_S", 1000)


async def test_a_worker_is_warm_for_its_own_bag_and_loads_nothing_heavy(rig):
    first, second = rig.bag(), rig.bag()
    pids = [await rig.value(spec, os.getpid) for spec in (first, second, first)]
    assert pids[0] == pids[2] != pids[1]
    modules = await rig.value(first, eval, "' '.join(__import__('sys').modules)")
    assert not {"grpc", "google", "asyncio", "numpy", "cloudpickle"} & set(modules.split())


async def test_a_call_that_holds_the_gil_holds_up_neither_earlier_results_nor_later_calls(rig):
    spec = rig.bag()
    pid = await rig.value(spec, os.getpid)
    endless = (eval, "sum(__import__('itertools').repeat(0))")
    while True:  # on a loaded machine the budget may end before the endless call starts
        run = rig.begin(spec, (abs, -1), endless, (abs, -3), (abs, -4))
        await until(lambda news=rig.news[run]: any(each.results for each in news))
        if not any(2 in each.unstarted for each in rig.news[run]):
            break
        await rig.ended(run)
    assert [number for news in rig.news[run] for number in news.unstarted] == [3, 4]
    assert not rig.news[run][-1].ended
    rig.stop(run)
    assert [result.task for result in (await rig.ended(run)).results] == [1]
    assert not is_running(pid)


async def test_a_crash_in_a_batch_fails_one_call_and_returns_the_rest(rig, no_budget):
    news = await rig.ended(rig.begin(rig.bag(), (abs, -1), (os._exit, 9), (abs, -3), (abs, -4)))
    assert [(result.task, result.error) for result in news.results] == [
        (1, ""),
        (2, "its worker process exited with status 9"),
    ]
    assert news.unstarted == [3, 4]


async def test_a_batch_may_return_more_than_a_pipe_holds(rig, no_budget):
    news = await rig.ended(rig.begin(rig.bag(), *[(bytes, 60_000)] * 20))
    assert [rig.opened(result) for result in news.results] == [bytes(60_000)] * 20


async def test_a_time_out_counts_neither_loading_nor_earlier_calls(rig, no_budget):
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (1.5,)

    news = await rig.ended(rig.begin(rig.bag(timeout_s=1), (str, SlowToLoad()), (time.sleep, 600), (abs, -1)))
    assert [(result.task, bool(result.error)) for result in news.results] == [(1, False), (2, True)]
    assert news.results[1].seconds >= 1 and news.unstarted == [3]


async def test_a_missing_package_makes_the_agent_unfit_unless_it_is_the_last_resort(rig, no_budget):
    class NeedsPackage:
        def __reduce__(self):
            return __import__, ("absent_package",)

    spec, calls = rig.bag(), [(abs, -1), (id, NeedsPackage()), (abs, -3)]
    news = await rig.ended(rig.begin(spec, *calls))
    assert ([result.task for result in news.results], news.unstarted) == ([1], [2, 3])
    assert "'absent_package' on agent ada" in news.unfit
    news = await rig.ended(rig.begin(spec, *calls, last_resort=True))
    assert (news.unfit, [bool(result.error) for result in news.results]) == ("", [False, True, False])


async def test_a_stop_before_the_worker_is_up_starts_nothing(rig):
    run = rig.begin(rig.bag(), (open, str(rig.here / "ran"), "w"), (len, bytes(100_000)))
    rig.stop(run)
    assert (await rig.ended(run)).unstarted == [1, 2]
    assert not (rig.here / "ran").exists()


async def test_idle_workers_are_bounded_released_and_retired(rig, monkeypatch):
    specs = [rig.bag() for _ in range(4)]
    pids = [await rig.value(spec, os.getpid) for spec in specs]
    await until(lambda: [*map(is_running, pids)] == [False, False, True, True])
    rig.runner.free(specs[2].id)
    await until(lambda: not is_running(pids[2]))
    monkeypatch.setattr(pool, "IDLE_S", 0)
    rig.runner._pool._trim()
    await until(lambda: not is_running(pids[3]) and not any(rig.work_dir.iterdir()))


async def test_a_worker_on_another_machine_keeps_that_machines_variables_and_gpus(rig, monkeypatch):
    with monkeypatch.context() as client:
        for name in ("RATE", "HOME", "LD_PRELOAD", "CUDA_VISIBLE_DEVICES"):
            client.setenv(name, "the client's")
        client.setattr(sys, "path", ["/the/clients"])
        client.setattr(os, "uname", lambda: SimpleNamespace(nodename="laptop"))
        spec = rig.bag()
    seen = await rig.value(spec, lambda: dict(os.environ), gpus=[1])
    assert (seen["RATE"], seen["CUDA_VISIBLE_DEVICES"]) == ("the client's", "5")
    assert (seen.get("HOME"), seen.get("LD_PRELOAD")) == (os.getenv("HOME"), os.getenv("LD_PRELOAD"))


async def test_in_a_shared_directory_a_call_runs_only_while_its_lease_holds(rig):
    spec = rig.bag()
    spec.calls.directory.CopyFrom(Directory(path=bytes(rig.here), fingerprint=directory_fingerprint(rig.here)))
    worker = psutil.Process(await rig.value(spec, os.getpid))
    assert (await rig.ended(rig.begin(spec, (abs, -1), lease_until=time.monotonic()))).unstarted == [1]

    def hold():
        open("started", "w").close()
        while not os.path.exists("open"):
            time.sleep(0.01)

    run = rig.begin(spec, (hold,), lease_until=time.monotonic() + 1000)
    await until((rig.here / "started").exists)
    rig.runner.renew(Renew(run, time.monotonic()))
    await until(lambda: worker.status() == psutil.STATUS_STOPPED)
    (rig.here / "open").touch()
    rig.runner.renew(Renew(run, time.monotonic() + 1000))
    assert [result.error for result in (await rig.ended(run)).results] == [""]
