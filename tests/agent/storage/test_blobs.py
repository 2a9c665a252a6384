import errno
import fcntl
import hashlib
import os
import random
import time

import pytest

from bagflow_agent.storage import blobs, uncached
from bagflow_agent.storage.blobs import BlobStore, PartialBlob, WrongContent
from bagflow_proto.v1.bag_pb2 import Blob

DATA = bytes(range(256)) * 100
BLOB = Blob(digest=hashlib.sha256(DATA).digest(), size_bytes=len(DATA))


@pytest.fixture
def store(tmp_path):
    return BlobStore(tmp_path / "blobs")


def test_a_file_is_moved_in_under_its_hash_and_is_read_only(store, tmp_path):
    (tmp_path / "out").write_bytes(DATA)
    assert store.adopt(tmp_path / "out") == BLOB == store.put(DATA)
    assert not (tmp_path / "out").exists()
    assert store.path(BLOB.digest).read_bytes() == DATA
    assert store.path(BLOB.digest).stat().st_mode & 0o777 == 0o400


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_blob_cannot_be_changed_through_another_name_of_the_adopted_file(store, tmp_path, link):
    (tmp_path / "original").write_bytes(DATA)
    link(tmp_path / "original", tmp_path / "out")
    store.adopt(tmp_path / "out")
    (tmp_path / "original").write_bytes(b"changed")
    assert store.path(BLOB.digest).read_bytes() == DATA


def test_an_arrival_resumes_after_a_restart_and_has_no_name_until_it_is_whole(store):
    PartialBlob(store, BLOB).write(DATA[:1000])
    assert not store.has(BLOB.digest)
    assert store.read(BLOB, 10, 20) == DATA[10:30]
    resumed = PartialBlob(BlobStore(store.root), BLOB)
    assert resumed.offset == 1000
    resumed.write(DATA[1000:])
    assert store.read(BLOB, 0, len(DATA) + 5) == DATA


@pytest.mark.parametrize("wrong", [DATA[::-1], DATA + b"x"])
def test_wrong_bytes_are_refused_and_leave_nothing_to_resume(store, wrong):
    with pytest.raises(WrongContent):
        PartialBlob(store, BLOB).write(wrong)
    assert not store.has(BLOB.digest)
    assert PartialBlob(store, BLOB).offset == 0


def test_an_arrival_whose_start_was_tidied_away_is_not_taken_for_whole(store):
    arrival = PartialBlob(store, BLOB)
    arrival.write(DATA[:1000])
    store.drop_partials(time.time() + 1)
    with pytest.raises(WrongContent):
        arrival.write(DATA[1000:])
    assert not store.has(BLOB.digest)


def test_a_blob_that_was_used_meanwhile_is_not_deleted(store):
    store.put(DATA)
    decided_unix_s = time.time()
    assert store.use(BLOB.digest)
    store.delete([BLOB.digest], decided_unix_s)
    assert store.has(BLOB.digest)
    store.delete([BLOB.digest], time.time())
    assert [path for path in store.root.rglob("*") if path.is_file()] == []


def test_an_empty_digest_names_nothing(store):
    assert not store.has(b"")
    assert not store.use(b"")


@pytest.mark.parametrize("refusal", [None, "flag", "alignment"])
@pytest.mark.parametrize("cuts", [[], [8192, 5_000_000], [1000, 4096, 12_288]])
def test_a_large_blob_passes_the_page_cache_by_and_keeps_its_bytes(store, tmp_path, monkeypatch, cuts, refusal):
    monkeypatch.setattr(blobs, "UNCACHED_FROM_BYTES", 1)
    if refusal == "alignment":
        monkeypatch.setattr(uncached, "_BLOCK_BYTES", 100)
    elif refusal == "flag":
        real_fcntl = fcntl.fcntl

        def refusing_fcntl(descriptor, command, flags=0):
            if flags & os.O_DIRECT:
                raise OSError(errno.EINVAL, "Invalid argument")
            return real_fcntl(descriptor, command, flags)

        monkeypatch.setattr(fcntl, "fcntl", refusing_fcntl)
    data = random.Random(0).randbytes(9_000_001)
    blob = Blob(digest=hashlib.sha256(data).digest(), size_bytes=len(data))
    arrival = PartialBlob(store, blob)
    for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
        arrival.write(data[start:end])
        assert store.read(blob, start, 5000) == data[start : min(end, start + 5000)]
    assert store.read(blob, 8_998_912, 5000) == data[8_998_912:]
    for _ in range(4):  # the last goes through the cache
        store.copy(blob, tmp_path / "copy")
        assert (tmp_path / "copy").read_bytes() == data
