"""What a task did shows in the directory, once, and a conflict loses nothing."""

import asyncio
import errno
import os
import stat

import pytest

from bagflow.results import journal
from bagflow.results.applier import forget
from bagflow_proto.v1.bag_pb2 import File
from client.results.by_hand import Bag, result, tree


def attributes(path):
    return stat.S_IMODE(path.lstat().st_mode), path.lstat().st_mtime_ns


async def test_every_kind_arrives_with_its_mode_and_time(bag):
    changes = [
        bag.directory("d", 0o550, mtime_ns=1),
        bag.write("d/small", "s", mode=0o666, mtime_ns=2),
        bag.write("d/large", "large", large=True, mode=0o4700, mtime_ns=3),
        bag.change("d/pipe", File.KIND_SPECIAL, 0o660, mtime_ns=4),
        bag.write("empty", ""),
        bag.link("l", "d/small"),
    ]
    assert not (await bag.apply(result(1, *changes))).error
    assert tree(bag.home) == {"d/small": "s", "d/large": "large", "d/pipe": None, "empty": "", "l": "-> d/small"}
    assert (bag.home / "d/pipe").is_fifo()
    found = [attributes(bag.home / path) for path in ("d", "d/small", "d/large", "d/pipe")]
    assert found == [(0o550, 1), (0o666, 2), (0o700, 3), (0o660, 4)]


@pytest.mark.parametrize("has_hard_links", [True, False])
async def test_swaps_chains_and_hard_links_move_no_content(bag, monkeypatch, has_hard_links):
    def refuse(*arguments, **keywords):
        raise OSError(errno.EPERM, "no hard links")

    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse)
    bag.put(a="A", b="BB", x="X", y="YY", one="1", mode="M")
    inode = (bag.home / "x").stat().st_ino
    moves = bag.move("a", "b"), bag.move("b", "a"), bag.move("x", "y", mode=0o600, mtime_ns=5), bag.move("y", "new/z")
    others = bag.delete("x"), bag.directory("new"), bag.move("one", "two"), bag.move("mode", "mode", mode=0o755)
    assert not (await bag.apply(result(1, *moves, *others))).error
    assert tree(bag.home) == {"a": "BB", "b": "A", "y": "X", "new/z": "YY", "one": "1", "two": "1", "mode": "M"}
    assert ((bag.home / "y").stat().st_ino == inode) == (bag.home / "one").samefile(bag.home / "two") == has_hard_links
    assert (attributes(bag.home / "y"), attributes(bag.home / "mode")[0]) == ((0o600, 5), 0o755)


async def test_a_path_changes_its_kind(bag, tmp_path):
    bag.put(file="F", folder__inner="I", kept__old="O")
    (bag.home / "link").symlink_to(tmp_path)
    changes = [bag.directory("file"), bag.move("file", "file/itself"), bag.directory("link"), bag.write("link/f", "L")]
    changes += [bag.move("folder/inner", "folder"), bag.delete("folder/inner"), bag.delete("kept")]
    changes += [bag.delete("kept/old")]
    bag.put(kept__new="N")
    assert not (await bag.apply(result(1, *changes))).error
    assert tree(bag.home) == {"file/itself": "F", "folder": "I", "link/f": "L", "kept/new": "N"}


async def test_a_rerun_replaces_its_old_outputs_and_fetches_none_that_is_the_same(bag):
    await bag.apply(result(1, bag.write("count", "1"), bag.write("same", "same", large=True)))
    again = Bag(bag.home, id="c")
    changes = again.write("count", "2"), again.write("same", "same", large=True, mtime_ns=7)
    assert not (await again.apply(result(1, *changes))).error
    assert (tree(bag.home), again.downloads) == ({"count": "2", "same": "same"}, 0)
    assert attributes(bag.home / "same")[1] == 7


async def test_what_the_user_edits_meanwhile_is_kept_beside_the_tasks_version(bag):
    bag.put(edited="old", deleted="old", moved="old", source="whole")
    results = [
        result(1, bag.write("edited", "task"), bag.delete("source")),
        result(2, bag.delete("deleted")),
        result(3, bag.move("moved", "there"), bag.delete("moved")),
        result(4, bag.write("new", "task")),
    ]
    mine = dict.fromkeys(["edited", "deleted", "moved", "new"], "mine")
    bag.put(**mine)
    error = (await bag.apply(*results)).error
    assert tree(bag.home) == mine | {"source": "whole", "bagflow-b-1/edited": "task", "bagflow-b-4/new": "task"}
    assert all(name in error for name in ("bagflow-b-1/edited", "deleted of task 2", "from moved", "bagflow-b-4/new"))

    assert "bagflow-b-4/new" in (await bag.apply(*results)).error
    (bag.home / "bagflow-b-1/edited").replace(bag.home / "edited")
    (bag.home / "bagflow-b-4/new").unlink()
    assert not (await bag.apply(*results, restore=True)).error


async def test_two_tasks_clash_unless_they_agree_or_one_read_the_other(bag):
    def task(number):
        return result(number, bag.directory("d"), bag.write("d/same", "S"), bag.write("d/own", str(number)))

    assert "task 1 wrote it too" in (await bag.apply(task(1), task(2))).error
    assert "task 1 wrote it too" in (await bag.apply(task(3))).error  # though it found the first one's version
    assert not (await bag.apply(result(4, bag.write("d/own", "4", was_read=True)))).error
    assert tree(bag.home) == {"d/same": "S", "d/own": "4", "bagflow-b-2/d/own": "2", "bagflow-b-3/d/own": "3"}


async def test_a_link_is_replaced_only_while_it_has_the_target_that_the_task_found(bag):
    for name in ("same", "other"):
        (bag.home / name).symlink_to("old")
    changes = [bag.link(name, "new") for name in ("same", "other")]
    for change in changes:
        change.before.inline, change.before.mtime_ns = b"old", 1
    (bag.home / "other").unlink()
    (bag.home / "other").symlink_to("own")
    assert (await bag.apply(result(1, *changes))).error
    assert tree(bag.home) == {"same": "-> new", "other": "-> own", "bagflow-b-1/other": "-> new"}


async def test_ranks_that_disagree_keep_every_version(bag):
    assert "ranks" in (await bag.apply(result(1, *(bag.write("f", text) for text in "012")))).error
    assert sorted(tree(bag.home).values()) == ["0", "1", "2"]


async def test_a_failure_adds_but_takes_nothing_and_its_success_replaces_what_it_left(bag):
    bag.put(data="D", log="old log", moved="M")
    changes = bag.write("out", "half"), bag.write("log", "why"), bag.append("all", "1\n"), bag.delete("data")
    failure = result(1, *changes, bag.move("moved", "there"), bag.delete("moved"), failed=True)
    success = result(1, bag.write("out", "whole"), bag.write("log", "fine"), bag.append("all", "1\n"))
    outcome = await bag.apply(failure)
    assert (outcome.error, "bagflow-b-1/log" in outcome.notes) == ("", True)
    kept = {"data": "D", "moved": "M"}
    assert tree(bag.home) == kept | {"log": "old log", "bagflow-b-1/log": "why", "out": "half", "all": "1\n"}
    outcome = await bag.apply(failure, success, failure, success)
    assert (outcome.error, outcome.notes) == ("", "")
    assert tree(bag.home) == kept | {"log": "fine", "out": "whole", "all": "1\n1\n"}


async def test_clients_at_once_append_every_line_once(bag):
    results = [result(task, bag.append("log", f"{task}\n", large=task % 2)) for task in range(1, 21)]
    await asyncio.gather(bag.apply(*results[:15]), bag.apply(*results[::-1]), bag.apply(*results, restore=True))
    assert list(tree(bag.home)) == ["log"]
    assert sorted(map(int, (bag.home / "log").read_text().split())) == list(range(1, 21))


async def test_a_later_fetch_undoes_nothing_and_puts_back_what_is_missing(bag):
    bag.put(source="S")
    writes = [bag.write(name, "task") for name in ("edited", "missing", "hollow", "scratch")]
    results = [result(1, *writes, bag.append("log", "1"), bag.delete("source"))]
    await bag.apply(*results)
    results.append(result(2, bag.append("log", "2"), bag.delete("scratch")))
    await bag.apply(*results)
    bag.put(edited="mine", source="S")
    for name in ("missing", "log"):
        (bag.home / name).unlink()
    (bag.home / "hollow").write_text("")  # as after a power cut
    os.utime(bag.home / "hollow", ns=(0, writes[2].after.mtime_ns))
    await bag.apply(*results)
    assert tree(bag.home) == {"edited": "mine", "source": "S", "hollow": ""}
    for _ in range(2):
        assert not (await bag.apply(*results, restore=True)).error
        assert tree(bag.home) == {"edited": "mine", "source": "S", "hollow": "task", "missing": "task", "log": "12"}


async def test_a_reused_result_puts_back_its_files_and_appends_nothing_twice(bag):
    first, second, third = (Bag(bag.home, id=id, name="n") for id in "123")
    old = result(1, *(first.write(name, "old") for name in ("missing", "stale", "edited")), first.append("log", "1"))
    await first.apply(old)
    await second.apply(result(1, second.write("stale", "of other inputs")))
    (bag.home / "missing").unlink()
    bag.put(edited="mine")
    old.reused, old.task = True, 5
    outcome = await third.apply(old)
    assert (outcome.error, outcome.notes) == ("", "put back 1 file:\n  missing")
    assert tree(bag.home) == {"missing": "old", "stale": "old", "edited": "mine", "log": "1"}


async def test_another_directory_gets_copies_and_loses_nothing(bag, tmp_path):
    bag.put(a="A", b="B", edited="old")
    changes = bag.move("a", "moved"), bag.delete("a"), bag.write("edited", "new"), bag.append("log", "1")
    done = result(1, *changes, bag.delete("b"), bag.write(str(tmp_path / "outside"), "O"))
    other = Bag(tmp_path / "other")
    other.put(b="B", edited="old")
    for name in ("b", "edited"):
        os.utime(other.home / name, ns=(0, (bag.home / name).stat().st_mtime_ns))
    home = tree(bag.home)
    assert "edited of task 1" in (await bag.apply(done, restore=True, into=other.home)).error
    aside = {"bagflow-b-1/edited": "new", f"bagflow-b-1{tmp_path}/outside": "O"}
    assert tree(other.home) == {"b": "B", "edited": "old", "moved": "A", "log": "1"} | aside
    assert (tree(bag.home), (bag.home / "a").stat().st_nlink) == (home, 1)


async def test_a_file_that_cannot_be_written_leaves_its_task_for_a_later_fetch(bag, monkeypatch):
    def full(descriptor, data, write=os.write):
        if data == b"too much":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data)

    bag.put(a="A", b="B")
    results = (
        result(1, bag.write("a", "new"), bag.write("b.gz", "too much"), bag.delete("b")),
        result(2, bag.write("c", "C")),
    )
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", full)
        assert "task 1: b.gz: No space left" in (await bag.apply(*results)).error
    assert tree(bag.home) == {"a": "A", "b": "B", "c": "C"}
    await bag.apply(*results)
    assert tree(bag.home) == {"a": "new", "b.gz": "too much", "c": "C"}


async def test_only_what_takes_the_place_of_a_users_file_is_flushed_and_first(bag, monkeypatch):
    flushed = []

    def fsync(descriptor):
        flushed.append((os.fstat(descriptor).st_ino, (bag.home / "a").exists(), (bag.home / "b").read_text()))

    bag.put(a="A", b="B")
    monkeypatch.setattr(os, "fsync", fsync)
    await bag.apply(*(result(task, bag.write(f"new{task}", "N")) for task in (1, 2)))
    assert flushed == []
    await bag.apply(result(3, bag.write("a.gz", "Z"), bag.delete("a")), result(4, bag.write("b", "edited")))
    inodes = {name: (bag.home / name).stat().st_ino for name in ("a.gz", "b", ".")}
    assert {(inodes["a.gz"], True, "B"), (inodes["b"], True, "B"), (inodes["."], True, "edited")} <= set(flushed)


async def test_files_arrive_even_if_no_journal_can_be_kept(bag, state, caplog):
    state.touch()
    outcome = await bag.apply(result(1, bag.write("f", "F")))
    assert (tree(bag.home), outcome.error, "XDG_STATE_HOME" in caplog.text) == ({"f": "F"}, "", True)


async def test_the_journal_goes_with_the_last_bag_of_its_name_or_long_after_delivery(bag, state, monkeypatch):
    bags = [Bag(bag.home, id=id, name=name) for id, name in zip("1234", ["n", "n", "", ""], strict=True)]
    for each in bags:
        await each.apply(result(1, each.write(each.id, "")))

    def kept():
        return [journal.folder_of(each.spec).exists() for each in bags[1:]]

    await forget(bags[0].spec)
    journal.expire(bags[2].spec)
    assert kept() == [True, True, True]
    await forget(bags[1].spec)
    monkeypatch.setattr(journal, "_KEPT_AFTER_DELIVERY_DAYS", -1)
    journal.keep(bags[3].spec)
    journal.expire(bags[3].spec)
    journal.expire(bags[2].spec)
    assert kept() == [False, False, True]
