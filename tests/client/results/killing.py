"""Kills a client before each of its changes to a disk in turn, and has another finish. Run it with a directory."""

import asyncio
import itertools
import os
import signal
import sys
from pathlib import Path

from bagflow.results.journal import ApplyJournal
from client.results.by_hand import Bag, result, tree

ORIGINALS = {"a": "A", "b": "BB", "gz": "G", "file": "F", "folder__inner": "I", "edited": "E", "log": "0\n"}
FINAL = {"a": "BB", "b": "A", "gz.gz": "packed", "file/itself": "F", "folder": "flat", "edited": "edit"}
FINAL |= {"log": "0\nsame\nsame\nlarge\n", "clash": "1", "bagflow-b-2/clash": "2", "link": "-> a", "new": "1\n"}
REPLACED = {"G": "packed", "I": "flat", "E": "edit", "0\n": None}


def results_of(bag):
    swap = bag.move("a", "b"), bag.move("b", "a", mode=0o600)
    kinds = bag.directory("file"), bag.move("file", "file/itself"), bag.write("folder", "flat")
    packing = bag.write("gz.gz", "packed", large=True), bag.delete("gz")
    return [
        result(1, *swap, bag.append("log", "same\n"), bag.write("clash", "1"), bag.append("new", "1\n")),
        result(2, bag.append("log", "same\n"), bag.write("clash", "2"), bag.link("link", "a")),
        result(3, *kinds, bag.delete("folder/inner"), bag.write("edited", "edit")),
        result(4, *packing, bag.append("log", "large\n", large=True)),
    ]


def die_at(count):
    calls = itertools.count()

    def fatal(function, name):
        def call(*arguments, **keywords):
            if next(calls) == count:
                if name == "write":
                    function(arguments[0], arguments[1][:2])
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **keywords)

        return call

    for name in ("write", "rename", "unlink", "rmdir", "mkdir", "link", "symlink", "fchmod", "utime"):
        setattr(os, name, fatal(getattr(os, name), name))
    ApplyJournal.set_batch = fatal(ApplyJournal.set_batch, "set_batch")


def in_child(bag, results, count=None):
    """Returns whether it was killed."""
    if not (child := os.fork()):
        die_at(count)
        error = asyncio.run(bag.apply(*results)).error
        is_as_expected = "1 file" in error and "bagflow-b-2/clash" in error
        if not is_as_expected:
            print(error, flush=True)
        os._exit(not is_as_expected)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), f"{bag.home}: {tree(bag.home)}"
    return bool(status)


def main(root):
    for count in itertools.count():
        bag = Bag(root / str(count))
        bag.put(**ORIGINALS)
        results = results_of(bag)
        if not in_child(bag, results, count):
            break
        present = list(tree(bag.home).values())
        for text in ORIGINALS.values():
            assert text in present or REPLACED[text] in [*present, None], (count, text, present)
        if in_child(bag, results, count % 7):  # the next one may be killed too
            in_child(bag, results)
        assert tree(bag.home) == FINAL, (count, tree(bag.home))
        assert (bag.home / "a").stat().st_mode & 0o777 == 0o600, count
    return count


if __name__ == "__main__":
    print(main(Path(sys.argv[1])))
