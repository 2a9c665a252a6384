"""An agent's cache of packages stays within its limit, and never gives out half a package."""

import os

import pytest

from bagflow_agent.execution.software.replication import cache as cache_module
from bagflow_agent.execution.software.replication.cache import LINKED, SoftwareCache
from bagflow_common.software.archive import Archive, Member


@pytest.fixture
def archive(tmp_path):
    (tmp_path / "content").write_bytes(b"x" * 1000)
    return Archive([Member.of(b"lib/content", bytes(tmp_path / "content"), os.stat(tmp_path / "content"))])


def add(cache, key, archive, used_unix_s):
    cache.add(key, archive.chunks(), 1000)
    os.utime(os.path.dirname(cache.files_of(key)), (used_unix_s, used_unix_s))


def test_the_package_used_longest_ago_goes_with_its_replicas_unless_it_is_in_use(tmp_path, archive):
    cache = SoftwareCache(tmp_path / "software", limit_bytes=3000)
    for used_unix_s, key in enumerate([b"busy", b"old", b"new"]):
        add(cache, key, archive, used_unix_s)
    replica = cache.replica_folder(b"replica")
    os.makedirs(os.path.join(replica, LINKED, b"old".hex().encode()))
    cache.retain([b"busy"])

    add(cache, b"newest", archive, 10)
    assert [cache.has(key) for key in (b"busy", b"old", b"new", b"newest")] == [True, False, True, True]
    assert not os.path.exists(replica)

    cache.stop_retaining([b"busy"])
    add(cache, b"last", archive, 11)
    assert not cache.has(b"busy")


def test_an_archive_that_breaks_off_leaves_nothing(tmp_path, archive):
    cache = SoftwareCache(tmp_path / "software")
    with pytest.raises(OSError, match="ends early"):
        cache.add(b"key", [archive.read(0, archive.size_bytes - 1)], 1000)
    assert cache.use(b"key") is None
    assert not [name for _, _, names in os.walk(cache.root) for name in names]


@pytest.mark.parametrize("is_damaged", [False, True])
def test_after_a_reboot_a_package_counts_only_if_its_bytes_reached_the_disk(tmp_path, archive, monkeypatch, is_damaged):
    add(cache := SoftwareCache(tmp_path / "software"), b"key", archive, 1)
    if is_damaged:
        with open(path := cache.files_of(b"key") + b"/lib/content", "wb") as file:
            file.write(bytes(1000))
        os.utime(path, (1, 1))
    monkeypatch.setattr(cache_module, "boot_id", lambda: "the next")
    assert (SoftwareCache(tmp_path / "software").use(b"key") is None) == is_damaged


def test_a_file_that_changes_while_it_is_packed_is_refused(tmp_path, archive):
    (tmp_path / "content").write_bytes(b"y" * 1001)
    with pytest.raises(OSError, match="has changed"):
        archive.blob()
