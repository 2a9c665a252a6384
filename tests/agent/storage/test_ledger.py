import contextlib
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from pyroaring import BitMap

from bagflow_agent.core.versions import Keepership, keepership_of
from bagflow_agent.storage.database import Damaged
from bagflow_agent.storage.ledger import RESERVE_BYTES, Ledger
from bagflow_agent.storage.lookup import read_rows, read_tasks
from bagflow_common.errors import BadInput
from bagflow_common.tasksets import pack
from bagflow_proto.limits import BATCH_BYTES, KIB, MIB
from bagflow_proto.v1.bag_pb2 import TASK_STATE_CANCELLED as CANCELLED
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED as FAILED
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED as SUCCEEDED
from bagflow_proto.v1.bag_pb2 import Blob, Body, Data, Entry, File, Head, Result, Stamp, Task
from support.isolation import isolated, mount_tmpfs, require

FIRST, SECOND = Keepership(1, 2**64 - 1), Keepership(2, 5)


def entry(log, number, tasks=(), results=(), **fields):
    head = Head(stamp=Stamp(term=log.term, keeper=log.keeper, number=number), **fields)
    head.succeeded = pack(BitMap(result.task for result in results if result.state == SUCCEEDED))
    head.failed = pack(BitMap(result.task for result in results if result.state == FAILED))
    return Entry(head=head, body=Body(tasks=tasks, results=results).SerializeToString())


def tasks(first, last, size_bytes=0):
    return [Task(number=number, values=[b"%d" % number + bytes(size_bytes)]) for number in range(first, last + 1)]


def write(ledger, *entries, bag="b"):
    ledger.write([(bag, entry) for entry in entries])


def disk_bytes(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


@pytest.fixture
def ledger(tmp_path):
    with contextlib.closing(Ledger(tmp_path)) as ledger:
        yield ledger


def test_a_reopened_ledger_has_its_id_its_heads_in_stamp_order_and_its_tombstones(tmp_path):
    entries = [entry(Keepership(1, 7), 1), entry(FIRST, 1, total=3), entry(FIRST, 2), entry(SECOND, 1)]
    with contextlib.closing(Ledger(tmp_path)) as first:
        write(first, entries[3], entries[1], entries[2], entries[0])
        write(first, entries[1])  # a repeat
        write(first, entries[0], bag="forgotten")
        write(first, entries[0], bag="released")
        first.erase([("forgotten", True)])
        first.erase([("released", False)])
        assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
    with contextlib.closing(Ledger(tmp_path)) as second:
        assert second.ledger_id == first.ledger_id != 0
        stored, forgotten = second.load()
        assert {bag: list(heads) for bag, heads in stored.items()} == {"b": [entry.head for entry in entries]}
        assert forgotten == ["forgotten"]


def test_entries_come_in_bounded_batches_without_gaps(ledger):
    entries = [entry(log, n, tasks(n, n, 300 * KIB)) for log in (FIRST, SECOND) for n in range(1, 8)]
    write(ledger, *entries)
    read, after = [], {FIRST: 2}
    while batch := ledger.entries("b", after, {SECOND: 6, FIRST: 7}):
        assert sum(len(entry.body) for entry in batch[:-1]) < BATCH_BYTES
        read += batch
        after |= {keepership_of(entry.head.stamp): entry.head.stamp.number for entry in batch}
    assert read == entries[2:-1]


def test_tasks_are_found_by_number_also_where_two_keepers_recorded_them(ledger):
    write(ledger, entry(FIRST, 1, tasks(1, 255)), entry(FIRST, 2, tasks(256, 700)), entry(FIRST, 3, tasks(701, 701)))
    write(ledger, entry(SECOND, 1, tasks(256, 300)), entry(SECOND, 2, tasks(301, 2000)))
    everything, rng = tasks(1, 2000), random.Random(1)
    for count in (1, 2, 30, 2000):
        numbers = sorted(rng.sample(range(1, 2001), count))
        assert read_tasks(ledger, "b", numbers) == [everything[number - 1] for number in numbers]


def test_large_tasks_are_read_a_batch_at_a_time(ledger):
    write(ledger, *(entry(FIRST, n, tasks(n, n, 400 * KIB)) for n in range(1, 11)))
    assert [task.number for task in read_tasks(ledger, "b", range(2, 11))] == [2, 3, 4]


def test_a_row_shows_the_result_that_counts_among_the_safe_ones(ledger):
    def results(agent, **states):
        return [Result(task=int(name[1:]), state=state, agent=agent) for name, state in states.items()]

    write(
        ledger,
        entry(SECOND, 1, results=results("later", t1=SUCCEEDED, t2=SUCCEEDED)),
        entry(FIRST, 1, tasks(1, 5)),
        entry(FIRST, 2, results=results("early", t1=SUCCEEDED, t2=FAILED, t3=FAILED, t4=FAILED, t5=FAILED)),
        entry(SECOND, 2, results=results("retried", t3=FAILED), round=1, recorded_unix_s=9.0),
        entry(SECOND, 3, results=results("unsafe", t5=FAILED), round=1),
    )
    states = {1: SUCCEEDED, 2: SUCCEEDED, 3: FAILED, 4: CANCELLED, 5: FAILED}
    rows = read_rows(ledger, "b", states, {FIRST: 2, SECOND: 2}, True).rows
    assert [row.result.agent for row in rows] == ["early", "later", "retried", "", "early"]
    assert rows[2].recorded_unix_s == 9.0
    assert rows[3].result == Result(task=4, state=CANCELLED)
    assert [row.task for row in rows] == tasks(1, 5)


def test_a_page_of_rows_is_bounded_by_its_output(ledger):
    results = [Result(task=n, state=SUCCEEDED, stdout=Data(inline=bytes(64 * KIB))) for n in range(1, 41)]
    write(ledger, entry(FIRST, 1, tasks(1, 40), results))
    states = dict.fromkeys(range(1, 41), SUCCEEDED)
    page = read_rows(ledger, "b", states, {FIRST: 1}, True)
    assert (len(page.rows), page.next) == (16, 17)
    bare = read_rows(ledger, "b", states, {FIRST: 1}, False)
    assert (len(bare.rows), bare.next, bare.rows[0].result.HasField("stdout")) == (40, 0, False)


def test_erasing_frees_the_space_and_names_the_blobs(ledger, tmp_path):
    given, made = Blob(digest=b"i" * 32), Blob(digest=b"o" * 32)
    task, result = Task(number=1, inputs=[File(blob=given)]), Result(task=1, state=SUCCEEDED, stdout=Data(blob=made))
    write(ledger, entry(FIRST, 1, [task], [result], blobs=[given, made]))
    write(ledger, entry(FIRST, 1, [task], blobs=[given]), bag="other")
    write(ledger, *(entry(FIRST, n, tasks(n, n, MIB)) for n in range(2, 12)))
    assert ledger.unreferenced([given.digest, made.digest]) == []
    assert sorted(ledger.erase([("b", True)])) == [given.digest, made.digest]
    assert ledger.unreferenced([given.digest, made.digest]) == [made.digest]
    assert disk_bytes(tmp_path) < RESERVE_BYTES + 100 * KIB


def test_a_newer_ledger_is_refused_untouched(tmp_path):
    Ledger(tmp_path).close()
    with contextlib.closing(sqlite3.connect(tmp_path / "ledger.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(BadInput, match=r"newer release.*99"):
        Ledger(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def fill(ledger):
    rng = random.Random(2)
    for number in range(1, 41):
        value = rng.randbytes(rng.choice([10, 300, 20_000]))
        write(ledger, entry(FIRST, number, [Task(number=number, values=[value])]))


def zero(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(8 * KIB))


def test_8_kb_of_zeros_anywhere_get_the_ledger_set_aside(tmp_path, caplog):
    with contextlib.closing(Ledger(tmp_path / "whole")) as whole:
        fill(whole)
    for offset in range(0, whole.path.stat().st_size - 8 * KIB, 3 * KIB):
        state_dir = shutil.copytree(tmp_path / "whole", tmp_path / str(offset))
        zero(state_dir / "ledger.sqlite", offset)
        damaged = (state_dir / "ledger.sqlite").read_bytes()
        caplog.clear()
        with contextlib.closing(Ledger(state_dir)) as fresh:
            assert fresh.load() == ({}, []), offset
            assert fresh.ledger_id != whole.ledger_id
        assert "is damaged" in caplog.text
        assert [path.read_bytes() for path in state_dir.glob("*.damaged-*[0-9]")] == [damaged]


@pytest.mark.parametrize("is_damaged", [False, True])
def test_after_a_crash_only_a_damaged_write_ahead_log_changes_the_id(tmp_path, caplog, is_damaged):
    with contextlib.closing(Ledger(tmp_path / "live")) as live:
        fill(live)
        crashed = shutil.copytree(tmp_path / "live", tmp_path / "crashed")
    if is_damaged:
        zero(crashed / "ledger.sqlite-wal", 200 * KIB)
    with contextlib.closing(Ledger(crashed)) as recovered:
        assert (recovered.ledger_id != live.ledger_id) == is_damaged == ("is damaged" in caplog.text)
        assert (len(list(recovered.load()[0]["b"])) < 40) == is_damaged


@pytest.mark.parametrize("journal_mode", ["wal", "truncate"])
def test_a_kill_at_any_write_loses_no_acknowledged_bag(tmp_path, journal_mode):
    require(shutil.which("gcc"), "gcc is not installed")
    here, shim = Path(__file__).parent, tmp_path / "crash.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", shim, here / "crash.c"], check=True)
    argv = [sys.executable, here / "crashing.py", tmp_path / "state", journal_mode]
    kills = subprocess.check_output(argv, env={**os.environ, "LD_PRELOAD": str(shim)}, text=True)
    assert int(kills) > 150


@pytest.mark.parametrize("left", [b"", b"not a database" * 1000])
def test_the_log_of_a_ruined_ledger_is_not_destroyed(tmp_path, left):
    with contextlib.closing(Ledger(tmp_path / "live")) as live:
        write(live, entry(FIRST, 1, [Task(number=1, values=[b"precious"])]))
        crashed = shutil.copytree(tmp_path / "live", tmp_path / "crashed")
    (crashed / "ledger.sqlite").write_bytes(left)
    with contextlib.closing(Ledger(crashed)) as fresh:
        assert fresh.load() == ({}, [])
    assert any(b"precious" in path.read_bytes() for path in crashed.glob("*.damaged-*"))


def test_damage_after_opening_is_found_by_the_read(ledger):
    write(ledger, *(entry(FIRST, n, [Task(number=n, values=[b"x" * MIB])]) for n in range(1, 9)))
    ledger.erase([("nothing", False)])  # which empties the write-ahead log
    zero(ledger.path, MIB // 2)
    with pytest.raises(Damaged):
        for number in range(8, 0, -1):
            read_tasks(ledger, "b", [number])


@pytest.mark.parametrize(("file_system", "journal"), [("ext4", "-wal"), ("nfs4", "-journal"), ("lustre", "-journal")])
def test_the_write_ahead_log_is_not_put_on_a_network_file_system(tmp_path, monkeypatch, file_system, journal):
    mounts = [
        SimpleNamespace(mountpoint=str(tmp_path), fstype=file_system),
        SimpleNamespace(mountpoint="/", fstype="xfs"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    with contextlib.closing(Ledger(tmp_path / "state")) as ledger:
        write(ledger, entry(FIRST, 1))
        assert [path.name for path in ledger.path.parent.glob("ledger.sqlite-*")] == [f"ledger.sqlite{journal}"]


@isolated()
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_full_disk_fails_a_write_cleanly_and_erasing_makes_room(tmp_path, is_checkpointed):
    mount_tmpfs(tmp_path / "disk", "12m")
    with contextlib.closing(Ledger(tmp_path / "disk")) as ledger:
        written = 0
        with pytest.raises(OSError, match="full"):
            while True:
                for bag in ("old", "new"):
                    write(
                        ledger, *(entry(FIRST, n, tasks(n, n, 900)) for n in range(written + 1, written + 21)), bag=bag
                    )
                written += 20
                if is_checkpointed:
                    ledger.erase([("nothing", False)])
        ledger.erase([("old", True)])
        write(ledger, entry(SECOND, 1, tasks(written + 1, written + 1, MIB)), bag="new")
    with contextlib.closing(Ledger(tmp_path / "disk")) as reopened:
        assert reopened.ledger_id == ledger.ledger_id
        assert {bag: len(list(heads)) for bag, heads in reopened.load()[0].items()} == {"new": written + 1}


@pytest.mark.parametrize("count", [5, 50, 200])
def test_an_erased_bag_leaves_no_trace_in_the_files(ledger, tmp_path, count):
    rng = random.Random(count)
    for number in range(1, count):
        for bag in "abc":
            value = f"<{bag}>".encode() * rng.choice([1, 30, 3000])
            write(ledger, entry(FIRST, number, [Task(number=number, values=[value])]), bag=bag)
    for bag in "abc":
        ledger.erase([(bag, True)])
        assert not any(f"<{bag}>".encode() in path.read_bytes() for path in tmp_path.iterdir())
