"""What an overlay makes of results, in the cases that real agents reach only by chance."""

import pytest
from pyroaring import BitMap

from bagflow_common.files.inherited.entries import MISSING, NOTHING, REGULAR, HomeFile, JournalsNeeded, Version
from bagflow_common.files.inherited.journals import run_of
from bagflow_common.files.inherited.overlay import Overlay
from bagflow_common.tasksets import pack
from bagflow_proto.v1.bag_pb2 import Change, File, Result
from bagflow_proto.v1.client_pb2 import Row
from bagflow_proto.v1.inheritance_pb2 import Ancestor

ANCESTORS = [
    Ancestor(bag="a", label="first", directory=b"/home"),
    Ancestor(bag="b", label="second", directory=b"/home", follows=pack(BitMap([0]))),
]


def version(size_bytes, mtime_ns):
    return Version(REGULAR, 0o644, size_bytes, mtime_ns)


def row(task, *changes):
    return Row(result=Result(task=task, started_unix_s=task, is_isolated=True, changes=changes))


def write(path, content, mtime_ns, before=NOTHING, **fields):
    after = version(len(content), mtime_ns).as_file(path)
    after.inline = content
    return Change(after=after, before=before.as_file(b""), **fields)


def rename(old, new, source):
    moved = Change(after=source.as_file(new), before=File(kind=MISSING), moved_from=old, source=source.as_file(b""))
    return moved, Change(after=File(path=old, kind=MISSING), before=source.as_file(b""))


def test_an_append_that_another_task_saw_at_home_is_not_added_again():
    overlay, second = Overlay(ANCESTORS), row(2, write(b"log", b"2\n", 20, version(2, 10), appended=True))
    overlay.add(0, row(1, write(b"log", b"1\n", 30, version(4, 20), appended=True)))
    overlay.add(0, second)
    entry = overlay.get(b"/home/log")
    with pytest.raises(JournalsNeeded):
        entry.compose({b"/home/log": HomeFile(version(4, 20))})
    composition = entry.compose({b"/home/log": HomeFile(version(4, 20), {run_of(second.result)})})
    assert (composition.version, [piece.inline for piece in composition.pieces]) == (version(6, 30), [b"1\n"])


@pytest.mark.parametrize("now_at", [b"/home/a", b"/home/b", b"/home/c", None])
def test_a_renamed_file_is_found_however_far_the_client_has_come(now_at):
    overlay, source = Overlay(ANCESTORS), version(5, 10)
    overlay.add(0, row(1, *rename(b"a", b"b", source)))
    overlay.add(1, row(1, *rename(b"b", b"c", source)))
    entry = overlay.get(b"/home/c")
    home = {place.path: HomeFile(source if place.path == now_at else NOTHING) for place in entry.places}
    composition = entry.compose(home)
    assert (composition and composition.start.path) == now_at


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_tasks_the_one_that_found_the_others_version_prevails(order):
    overlay = Overlay(ANCESTORS)
    for each in [row(1, write(b"f", b"old", 10)), row(2, write(b"f", b"newer", 20, version(3, 10)))][::order]:
        overlay.add(0, each)
    assert (overlay.get(b"/home/f").piece.inline, overlay.get(b"/home/f").clash) == (b"newer", "")


def test_a_later_step_that_rewrites_a_file_ends_a_clash():
    overlay = Overlay(ANCESTORS)
    for task in (1, 2):
        overlay.add(0, row(task, write(b"f", b"%d" % task, task)))
    assert "task 1 of first and task 2 of first" in overlay.get(b"/home/f").clash
    overlay.add(1, row(1, write(b"f", b"3", 3)))
    assert not overlay.get(b"/home/f").clash


def test_a_tasks_own_changes_leave_the_common_ones_as_they_are():
    common = Overlay(ANCESTORS)
    common.add(0, row(1, write(b"log", b"0\n", 10)))
    own = Overlay(ANCESTORS, common)
    own.add(1, row(1, write(b"log", b"1\n", 20, version(2, 10), appended=True)))
    assert [each.get(b"/home/log").version for each in (common, own)] == [version(2, 10), version(4, 20)]


@pytest.mark.parametrize("is_applied", [False, True])
def test_a_swap_of_files_that_look_alike_is_told_by_the_journal(is_applied):
    overlay, alike = Overlay(ANCESTORS), version(5, 10)
    swap = row(1, rename(b"a", b"b", alike)[0], rename(b"b", b"a", alike)[0])
    overlay.add(0, swap)
    found = HomeFile(alike, {run_of(swap.result)} if is_applied else ())
    composition = overlay.get(b"/home/b").compose({b"/home/a": found, b"/home/b": found})
    assert composition.start.path == (b"/home/b" if is_applied else b"/home/a")
