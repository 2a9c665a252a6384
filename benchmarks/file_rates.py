"""Tasks that each read a file and write its checksum, on two agents of one slot that do not see the directory."""

import contextlib
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from measuring import fresh_mesh, summary, with_hidden

KB, MB = 10**3, 10**6
AGENTS = 2
LINE = "cksum < {} > out/{/}"
DECLARED = ["--input", "{}", "--output", "out/{/}"]
IMPORTS = 60


def make_inputs(directory, count, size_bytes):
    """Returns what each output must hold, by its name."""
    (directory / "in").mkdir()
    names = [f"{number:05}" for number in range(count)]
    for name in names:
        (directory / "in" / name).write_bytes(random.randbytes(size_bytes))
    listed = subprocess.check_output(["cksum", *names], cwd=directory / "in", text=True)
    return {name: f"{crc} {size}\n" for crc, size, name in map(str.split, listed.splitlines())}


@contextlib.contextmanager
def checked_outputs(directory, expected):
    (directory / "out").mkdir()
    os.sync()  # or this run would pay for writing what the last one left
    yield
    found = {path.name: path.read_text() for path in (directory / "out").iterdir()}
    assert found == expected, f"{len(found.items() ^ expected.items()):,} outputs are missing or wrong"
    shutil.rmtree(directory / "out")


@contextlib.contextmanager
def agents(hidden=None):
    """New ones for each run, so that nothing is cached."""
    with fresh_mesh() as mesh:
        mesh.start_many(AGENTS, prefix=with_hidden(hidden, []) if hidden else ())
        mesh.wait_for_peers(AGENTS)
        yield mesh


def bagflow_s(directory, expected, options):
    """From the start of `bagflow run` to its exit."""
    values = "".join(f"in/{name}\n" for name in expected)
    with agents(hidden=directory) as mesh, checked_outputs(directory, expected):
        began = time.monotonic()
        mesh.run("run", *options, LINE, input=values, cwd=directory)
        return time.monotonic() - began


def taskvine_s(directory, expected, taskvine):
    """From the first declaration to the last result, with the workers connected."""
    with checked_outputs(directory, expected):
        script = Path(__file__).with_name("taskvine_rate.py")
        return float(subprocess.check_output([f"{taskvine}/bin/python", script], cwd=directory).split()[-1])


def compare(taskvine, runs, count, size_bytes, ways):
    """Returns the median rate of each way."""
    with fresh_mesh() as scratch:
        directory = scratch.cwd
        expected = make_inputs(directory, count, size_bytes)
        seconds = {name: [] for name in ("TaskVine", *ways)}
        for _ in range(runs):
            seconds["TaskVine"].append(taskvine_s(directory, expected, taskvine))
            for way in ways:
                seconds[way].append(bagflow_s(directory, expected, DECLARED if way == "declared" else []))
    rates = {name: count / statistics.median(times) for name, times in seconds.items()}
    print(f"{count:,} tasks that each read {size_bytes:,} bytes")
    for name, times in seconds.items():
        ratio = f", {rates[name] / rates['TaskVine']:.2f} of TaskVine's rate" * (name != "TaskVine")
        print(f"  {name:10} {summary(times)} s, {rates[name]:,.1f} tasks a second{ratio}", flush=True)
    return rates


def import_s(directory, is_mirrored):
    """The median run time of a task, as its agent measures it."""
    with agents(hidden=directory if is_mirrored else None) as mesh:
        command = [sys.executable, "-c", "import numpy; print(numpy.arange({}).size)"]
        printed = mesh.run("run", "-k", "--range", f"1-{IMPORTS}", *command, cwd=directory).stdout
        assert printed.split() == [str(number + 1) for number in range(IMPORTS)]
        (bag,) = mesh.json("status")
        return statistics.median(row["seconds"] for row in mesh.json("results", bag["bag"]))


def compare_imports(runs):
    with fresh_mesh() as scratch:
        pairs = [(import_s(scratch.cwd, True), import_s(scratch.cwd, False)) for _ in range(runs)]
    mirrored, shared = zip(*pairs, strict=True)
    print(f"import numpy: {summary(mirrored, '.3f')} s in a mirror, {summary(shared, '.3f')} s in a shared directory")
    print(f"  {summary([first / second for first, second in pairs])} times as long", flush=True)


def compare_all(taskvine, cases, ways, runs):
    small = compare(taskvine, runs, 2000, 4 * KB, ways) if "small" in cases else None
    if "large" in cases:
        compare(taskvine, runs, 8, 128 * MB, ways)
    if "tree" in cases:
        rates = compare(taskvine, runs, 20_000, 4 * KB, ways)
        for name in rates if small else ():
            print(f"  {name:10} {rates[name] / small[name]:.0%} of its rate with 2,000 tasks")
    if "numpy" in cases:
        compare_imports(runs)
    print("TaskVine runs with no encryption, checksums or copies, and is told each task's files.")
