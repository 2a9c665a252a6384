"""The saved calls' format and bounds."""

import contextlib
import json
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest

import bagflow
from bagflow.executor.resuming import occurrences, pickles, store
from bagflow.executor.resuming.store import CallStore
from bagflow.reuse.saved_calls import calls_folder, forget_calls
from bagflow_proto.v1.bag_pb2 import Result


class Point:
    pass


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    calls_folder("study").mkdir(parents=True)
    return calls_folder("study") / "calls.sqlite"


def opened():
    return contextlib.closing(CallStore("study", "a bag"))


def execute(database, script):
    with contextlib.closing(sqlite3.connect(database)) as connection:
        connection.executescript(script)


def save(calls, key, value):
    digest = calls.write_value(key, value)
    with calls.transaction():
        calls.insert("INSERT INTO new_calls", [(key, b"code", calls.run, 1, 0, b"", digest)])


def test_format_1_opens(database):
    """The fixture is the dump of a run that called `measure("in.txt")` twice. It must never be made anew."""
    execute(database, Path(__file__).with_name("format-1.sql").read_text())
    with opened() as calls:
        first, second = (calls.find(key) for (key,) in calls.query("SELECT key FROM calls ORDER BY key"))
        assert (first.key[16:], second.key[16:]) == (b"1", b"2")
        assert calls.has_code(first.code)
        assert "measure" in calls.earlier_parts("measure")[0]
        assert b"bagflow" not in first.value
        point = pickles.load(first.value, [Point])
        assert (type(point), vars(point)) == (Point, {"x": 5})
        details = Result.FromString(first.details)
        assert details.stdout.inline == b"measuring\n"
        assert [(file.path, file.size_bytes) for file in details.footprint.read] == [(b"in.txt", 5)]
        lasting = calls.query("SELECT names FROM lasting WHERE worker = ?", first.worker)
        assert "UNIT" in json.loads(lasting[0][0])["variables"]


def test_a_newer_or_damaged_database_is_refused_and_can_be_forgotten(database):
    execute(database, "PRAGMA user_version = 2")
    with pytest.raises(bagflow.StorageError, match="saved by a newer bagflow"):
        opened()
    database.write_bytes(b"damaged" * 1000)
    with pytest.raises(bagflow.StorageError, match="bagflow forget"):
        opened()
    assert forget_calls("study")
    assert not forget_calls("study")


def test_calls_that_go_unused_are_dropped_by_age_and_by_size(database, monkeypatch):
    with opened() as calls:
        save(calls, b"old", b"1")
        save(calls, b"reused", b"2")
    execute(database, f"UPDATE runs SET active_until_unix_s = {time.time() - store.MAX_UNUSED_S - 1}")
    with opened() as calls:
        assert calls.find(b"old")
        with calls.transaction():
            calls.mark_reused([b"reused"])
        save(calls, b"large", bytes(1_000_000))

    def kept():
        return {bytes.fromhex(path.name) for path in database.with_name("values").iterdir()}

    assert kept() == {b"reused", b"large"}
    monkeypatch.setattr(store, "MAX_SIZE_BYTES", 500_000)
    with opened() as calls:
        assert not calls.find(b"old")
        save(calls, b"present", bytes(1_000_000))
    assert kept() == {b"present"}


def test_a_forked_child_leaves_its_parents_log_alone(database):
    script = """if True:
        import os, signal, sys
        from bagflow.executor.resuming.store import CallStore
        calls = CallStore("study", "a bag")
        if os.fork() == 0:
            del calls
            sys.exit()
        os.wait()
        with calls.transaction():
            calls.insert("INSERT INTO new_calls", [(b"key", b"code", calls.run, 1, 0, b"value", b"")])
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    with opened() as calls:
        assert calls.find(b"key").value == b"value"


def test_equal_calls_are_still_counted_once_the_counts_have_gone_to_disk(monkeypatch):
    monkeypatch.setattr(occurrences, "_IN_MEMORY", 100)
    with contextlib.closing(occurrences.Occurrences()) as counter:
        for expected in (1, 2, 3):
            assert {counter.count(b"%d" % number) for number in range(1050)} == {expected}
