"""Where a task could be shown the wrong files, it waits or somebody is told."""

import asyncio
import os

import pytest

import bagflow
from bagflow.results import replaced
from bagflow.submit.ahead import AheadUploader
from support.harness import wait_until


def forget(user, bag):
    with user.bag(bag) as found:
        found.forget()


def test_no_step_follows_a_forgotten_one_whose_files_never_came_home(away):
    away.write({"out": "stale\n"})
    first = away.submit("echo made > out")
    second = away.submit("true", after=first)
    away.ended(second)
    forget(away, first)
    with pytest.raises(bagflow.NotFoundError, match=f"the files of {first}, which have not all come here"):
        away.submit("cat out", after=second)


def test_a_step_may_follow_a_forgotten_one_whose_files_came_home(away):
    first = away.submit(away.gated + "echo made > out")
    second = away.submit("true", after=first)
    away.open_gate()
    away.wait(second)
    forget(away, first)
    assert away.output(away.submit("cat out", after=second)) == "made\n"


def test_wait_tells_of_a_task_whose_parents_result_was_replaced(away, monkeypatch):
    first = away.submit(away.gated + "echo $$ > out")
    second = away.submit("cat out", after_each=first)
    away.open_gate()
    assert away.wait(second).succeeded == 1
    monkeypatch.setattr(replaced, "changes_fingerprint", lambda result: 1)
    with pytest.raises(bagflow.StorageError, match=f"task 1 of {second} was shown files of {first} that another"):
        away.wait(second)


def test_a_swap_that_comes_home_during_the_next_submission_is_not_made_again(away, monkeypatch):
    for name in "ab":
        away.write({name: name})
        os.utime(name, (1, 1))
    swap = away.submit("mv a t; mv b a; mv t b")
    put_snapshot = AheadUploader.put_snapshot

    async def put_snapshot_after_swap(uploader):
        await asyncio.to_thread(away.wait, swap)
        return await put_snapshot(uploader)

    monkeypatch.setattr(AheadUploader, "put_snapshot", put_snapshot_after_swap)
    reader = away.submit(away.gated + "cat ?", after=swap)
    away.open_gate()
    wait_until(lambda: "wait for files" in away.mesh.run("explain", reader).stdout, "the task to wait")
    away.wait(reader)
    assert away.output(reader) == "ba"
