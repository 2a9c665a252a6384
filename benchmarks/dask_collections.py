"""Dask's collections on two slots: `Executor.get` beside `distributed`.

    python benchmarks/dask_collections.py [--gigabytes 2] [--tasks 20000] [--rounds 3] [WORKLOAD ...]

It needs `pip install 'dask[complete]'` beside bagflow, so that both use the same Dask, NumPy and pandas. `distributed`
runs as two processes of one thread, and as one process of two; the better figure counts. Each system first starts its
workers and runs the workload at a small size. Memory is the peak of the proportional set sizes of all its processes.

By default it runs the workloads that have a target. `two_passes` and `shuffle` move every chunk between tasks.
"""

import argparse
import contextlib
import functools
import importlib.util
import json
import operator
import statistics
import sys
import threading
import time
from pathlib import Path

import psutil

from python_calls import SLOTS, run_isolated

CHUNK_BYTES = 64e6
SAMPLE_EVERY_S = 0.2
# How many times as fast as `distributed` each is to be. The first two are also to take no more memory.
TARGETS = {"groupby": 1, "reduction": 1, "tiny": 4}


def rows(seed, count):
    import numpy as np
    import pandas as pd

    generator = np.random.default_rng(seed)
    columns = {name: generator.random(count) for name in "xyz"}
    return pd.DataFrame({"id": generator.integers(0, 1000, count), **columns})


def frame(size_bytes):
    import dask.dataframe as dd

    parts = max(round(size_bytes / CHUNK_BYTES), 8)
    return dd.from_map(functools.partial(rows, count=int(size_bytes / parts / 32)), range(parts), meta=rows(0, 0))


def array(size_bytes):
    import dask.array as da

    side = int((size_bytes / 8) ** 0.5)
    return da.random.default_rng(0).random((side, side), chunks=min(int((CHUNK_BYTES / 8) ** 0.5), side // 3))


def groupby(size_bytes, tasks):
    return frame(size_bytes).groupby("id").agg({"x": "mean", "y": "sum", "z": "std"})


def reduction(size_bytes, tasks):
    return (array(size_bytes) ** 2).mean(axis=0)


def tiny(size_bytes, tasks):
    """A tree of additions."""
    import dask

    level = [dask.delayed(operator.neg)(number) for number in range(tasks // 2)]
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=False)
        level = [dask.delayed(operator.add)(*pair) for pair in pairs] + level[len(level) // 2 * 2 :]
    return level[0]


def two_passes(size_bytes, tasks):
    """Every chunk is kept until the mean is known."""
    values = array(size_bytes)
    return abs(values - values.mean()).max(axis=0)


def shuffle(size_bytes, tasks):
    return frame(size_bytes).shuffle("id").map_partitions(lambda part: part.sum().to_frame().T).sum()


WORKLOADS = {each.__name__: each for each in (groupby, reduction, tiny, two_passes, shuffle)}


@contextlib.contextmanager
def open_bagflow():
    import bagflow

    with bagflow.Executor(local=1, slots=SLOTS) as pool:
        yield pool.get


@contextlib.contextmanager
def open_distributed(workers):
    from distributed import Client

    options = {"dashboard_address": None, "host": "127.0.0.1"}
    with Client(n_workers=workers, threads_per_worker=SLOTS // workers, **options) as client:
        yield client.get


SYSTEMS = {
    "bagflow": open_bagflow,
    "distributed, processes": functools.partial(open_distributed, SLOTS),
    "distributed, threads": functools.partial(open_distributed, 1),
}


def total(measure):
    """Over all processes, as this PID namespace holds no others."""
    amount = 0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            amount += measure(process)
    return amount


def cpu_s():
    return total(lambda process: sum(process.cpu_times()[:4]))


def sample_memory(samples, is_over):
    while True:
        samples.append(total(lambda process: process.memory_full_info().pss))
        if is_over.wait(SAMPLE_EVERY_S):
            return


def measure(system, name, size_bytes, tasks):
    """Runs in a process of its own."""
    import numpy as np

    with SYSTEMS[system]() as get:
        for _ in range(2):
            WORKLOADS[name](1e7, 200).compute(scheduler=get)
        collection = WORKLOADS[name](float(size_bytes), int(tasks))
        samples, is_over = [], threading.Event()
        threading.Thread(target=sample_memory, args=(samples, is_over)).start()
        started, started_cpu_s = time.perf_counter(), cpu_s()
        try:
            result = collection.compute(scheduler=get)
            figures = {"seconds": time.perf_counter() - started, "cpu_s": cpu_s() - started_cpu_s}
        finally:
            is_over.set()
    figures |= {"megabytes": max(samples) / 1e6, "checksum": float(np.sum(np.asarray(result)))}
    Path("figures.json").write_text(json.dumps(figures))


def compare(name, options):
    from measuring import summary

    samples = {system: [] for system in SYSTEMS}
    for _ in range(options.rounds):
        for system, rounds in samples.items():
            arguments = "--measure", system, name, str(options.gigabytes * 1e9), str(options.tasks)
            rounds.append(run_isolated(sys.executable, *arguments, script=__file__))
    if len(checksums := {f"{each['checksum']:.8g}" for rounds in samples.values() for each in rounds}) > 1:
        raise SystemExit(f"the results of {name} differ: {checksums}")
    forms = {"seconds": ".2f", "cpu_s": ".2f", "megabytes": ".0f"}
    for system, rounds in samples.items():
        cells = (summary([each[figure] for each in rounds], form) for figure, form in forms.items())
        print(f"| `{name}` | {system} |", " | ".join(cells), "|")
    ratios = {}
    for figure in ("seconds", "megabytes"):
        ours, *theirs = (statistics.median(each[figure] for each in rounds) for rounds in samples.values())
        ratios[figure] = min(theirs) / ours
    print(
        f"| `{name}` | the better peer's over ours (target: {TARGETS.get(name, 'none')}) |",
        f"{ratios['seconds']:.2f} | | {ratios['megabytes']:.2f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--tasks", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"some of: {', '.join(WORKLOADS)}")
    options = parser.parse_intermixed_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"{min(unknown)} is none of {', '.join(WORKLOADS)}")
    if not importlib.util.find_spec("distributed"):
        parser.error("it needs distributed: pip install 'dask[complete]'")
    print("| Workload | System | Seconds | CPU seconds | Peak memory, MB |\n| --- | --- | --- | --- | --- |")
    for name in options.workloads or TARGETS:
        compare(name, options)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    else:
        main()
