"""Compares `bagflow run --pipe` with GNU parallel's `--pipe`, with no mesh, and reports their peak memory.

Both read the same file from a pipe and must print the same. Memory is the largest sum of proportional set sizes
over the whole process tree, and disk is the most that bagflow's temporary files took. They are sampled in rounds of
their own, at a quarter of the size and at the full size.
"""

import argparse
import contextlib
import hashlib
import os
import random
import resource
import shlex
import statistics
import subprocess
import time

import psutil

from measuring import BAGFLOW, fresh_mesh, summary
from peers import cut_off, install_gnu_parallel

MIB = 2**20
SAMPLE_S = 0.1


def write_input(path, size_mib):
    """Lines of 10 to 150 letters. No two blocks are equal, so a store that shares equal content gains nothing."""
    rng = random.Random(0)
    text = b"".join(rng.randbytes(rng.randint(5, 75)).hex().encode() + b"\n" for _ in range(MIB // 60))
    with path.open("wb") as file:
        for number in range(size_mib):
            file.write((b"%d " % number + text)[: MIB - 1] + b"\n")


def start(mesh, argv, size_mib):
    line = f"head -c {size_mib}M input | {shlex.join(argv)} > output"
    return subprocess.Popen(cut_off(["sh", "-c", line]), cwd=mesh.cwd, env=mesh.env)


def timed(mesh, argv, size_mib):
    """Seconds on the clock, CPU seconds, and the digest of the output."""
    began, cpu_before = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    assert start(mesh, argv, size_mib).wait() == 0
    seconds, cpu_s = time.monotonic() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before
    with (mesh.cwd / "output").open("rb") as output:
        return seconds, cpu_s, hashlib.file_digest(output, "sha256").digest()


def temporary_bytes(mesh, tree):
    """Counts the files that have a name, and those that are only open."""
    paths = [os.path.join(folder, name) for folder, _, names in os.walk(mesh.env["TMPDIR"]) for name in names]
    for process in tree:
        with contextlib.suppress(OSError):
            links = [entry.path for entry in os.scandir(f"/proc/{process.pid}/fd")]
            paths += [link for link in links if os.readlink(link).startswith(mesh.env["TMPDIR"])]
    sizes = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def peaks(mesh, argv, size_mib):
    """Of memory and of disk, in MiB."""
    process, memory, disk = start(mesh, argv, size_mib), 0, 0
    root = psutil.Process(process.pid)
    while process.poll() is None:
        tree, held = root.children(recursive=True), 0
        for each in tree:
            with contextlib.suppress(psutil.Error):
                held += each.memory_full_info().pss
        memory, disk = max(memory, held), max(disk, temporary_bytes(mesh, tree))
        time.sleep(SAMPLE_S)
    assert process.returncode == 0
    return memory / MIB, disk / MIB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=2048, help="the size of the input")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--slots", type=int, default=2)
    parser.add_argument("--block", default="1M")
    parser.add_argument("--command", default="wc -l")
    options = parser.parse_args()
    install_gnu_parallel()
    common = ["-j", str(options.slots), "-k", "--pipe", "--block", options.block, options.command]
    systems = {"bagflow": [*BAGFLOW, "run", *common], "GNU parallel": ["parallel", "--will-cite", *common]}
    with fresh_mesh() as mesh:
        write_input(mesh.cwd / "input", options.mib)
        runs = {name: [] for name in systems}
        for _ in range(options.rounds):
            for name, argv in systems.items():
                runs[name].append(timed(mesh, argv, options.mib))
        assert len({digest for each in runs.values() for _, _, digest in each}) == 1, "the outputs differ"
        print(f"--pipe {options.command} on {options.mib:,} MiB, in blocks of {options.block} on {options.slots} slots")
        rates = {name: [options.mib / seconds for seconds, _, _ in each] for name, each in runs.items()}
        for name, argv in systems.items():
            print(f"{name}: {summary(rates[name], '.0f')} MiB/s, {summary([run[1] for run in runs[name]])} CPU s")
            for size_mib in (max(1, options.mib // 4), options.mib):
                memory_mib, disk_mib = peaks(mesh, argv, size_mib)
                print(f"  peaks with {size_mib:,} MiB: {memory_mib:.0f} MiB of memory, {disk_mib:.0f} MiB of disk")
        ratio = statistics.median(rates["bagflow"]) / statistics.median(rates["GNU parallel"])
        print(f"bagflow has {ratio:.2f} times GNU parallel's rate; the target is 0.5")


if __name__ == "__main__":
    main()
