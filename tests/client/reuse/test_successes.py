"""The check itself, on results that are built by hand."""

import os
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from bagflow.planning.plan import plan_bag
from bagflow.reuse.identities import Identities
from bagflow.reuse.successes import Successes
from bagflow_common.files import probes
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, File, Footprint, Result, Task
from bagflow_proto.v1.client_pb2 import BagStatus, Reply, Row, Rows


@pytest.fixture(autouse=True)
def in_own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


async def earlier_run(command, values, **fields):
    """Returns a function that says which of the tasks would be reused now."""
    plan = plan_bag(command, values, {"name": "n"})
    identities, tasks = Identities(plan), [task for task, _ in plan.tasks()]
    for task in tasks:
        identities.assign(task)
    now_unix_s = time.time()
    result = Result(state=TASK_STATE_SUCCEEDED, started_unix_s=now_unix_s, **fields)
    rows = Rows(rows=[Row(task=task, result=result, recorded_unix_s=now_unix_s) for task in tasks])
    status = BagStatus(spec=plan.spec, total=len(tasks), succeeded=len(tasks), created_unix_s=now_unix_s - 1)

    async def ask(request, uploads):
        return Reply(rows=rows)

    async def reused():
        successes = await Successes.read(SimpleNamespace(ask=ask), plan, [status])
        return [successes.find(task) is not None for task in tasks]

    return reused


def version(path):
    status = os.stat(path)
    return File(path=os.fsencode(path), kind=File.KIND_REGULAR, size_bytes=status.st_size, mtime_ns=status.st_mtime_ns)


def test_identities_are_those_that_earlier_releases_stored():
    plan = plan_bag("echo {}", ["a"], {"name": "n", "workdir": "/", "env": ["A=1"]})
    task = Task(number=1, values=[b"a"])
    Identities(plan).assign(task)
    assert task.identity.hex() == "6161ab945e1cd77ed6de7d42f17cc81d46b4da12"


async def test_a_path_is_looked_at_once_however_many_results_name_it(tmp_path, monkeypatch):
    (tmp_path / "script").write_text("")
    missing = File(path=b"absent", kind=File.KIND_MISSING)
    reused = await earlier_run("true {}", range(1000), footprint=Footprint(read=[version("script"), missing]))
    looks, read = Counter(), probes.read
    monkeypatch.setattr(probes, "read", lambda directory, probe: looks.update([probe.path]) or read(directory, probe))
    assert all(await reused())
    assert looks == {b"script": 1, b"absent": 1}


async def test_an_old_result_from_an_agent_that_lacked_the_directory_is_not_reused():
    assert await (await earlier_run("cat {} | wc -l", ["a"]))() == [True]
    assert await (await earlier_run("cat {} | wc -l", ["a"], private_directory=True))() == [False]


async def test_another_machines_own_files_are_not_compared_with_this_ones(tmp_path):
    (tmp_path / "input").write_text("")
    theirs = [File(path=path, kind=File.KIND_REGULAR, mtime_ns=1) for path in (b"/bin/sh", b"/their/scratch/db")]
    footprint = Footprint(host="another", read=[*theirs, version("input")])
    reused = await earlier_run("true {}", ["a"], footprint=footprint)
    assert await reused() == [True]
    (tmp_path / "input").unlink()
    assert await reused() == [False]
