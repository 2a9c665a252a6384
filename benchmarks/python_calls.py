"""No-op Python calls on two slots: bagflow beside Dask, Ray, Parsl and ProcessPoolExecutor.

Each round runs every system once, in a new process that runs this file with a step's name and the system's.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peers import cut_off, python_with_peers

SLOTS = 2
NAMED = "bagflow with a name"
PEERS = ("dask", "ray", "parsl")
# Sized so that each measurement takes a second or two.
CALLS = {"bagflow": 50_000, NAMED: 25_000, "ProcessPoolExecutor": 10_000, "dask": 1_000, "ray": 3_000, "parsl": 2_000}
WARM_UP_CALLS = 200
ROUND_TRIPS = 200
JOBLIB_ROUNDS = 50
JOBLIB_BACKENDS = {"bagflow": "bagflow", "ProcessPoolExecutor": "loky"}  # loky is joblib's own process pool
PATIENCE_S = 300


def no_op(value):
    return value


# Each system yields `submit`, `gather` and `map_all`: the ways that its documentation gives, with its defaults.


def results_of(futures):
    return [future.result() for future in futures]


@contextlib.contextmanager
def as_system(executor):
    with executor as pool:
        yield (lambda value: pool.submit(no_op, value)), results_of, lambda values: list(pool.map(no_op, values))


def open_bagflow(**options):
    import bagflow

    return as_system(bagflow.Executor(local=1, slots=SLOTS, **options))


def open_standard_pool():
    from concurrent.futures import ProcessPoolExecutor

    return as_system(ProcessPoolExecutor(SLOTS))


@contextlib.contextmanager
def open_dask():
    from distributed import Client

    with Client(n_workers=SLOTS, threads_per_worker=1, dashboard_address=None, host="127.0.0.1") as client:
        yield (
            lambda value: client.submit(no_op, value, pure=False),
            client.gather,
            lambda values: client.gather(client.map(no_op, values, pure=False)),
        )


@contextlib.contextmanager
def open_ray():
    import ray

    ray.init(num_cpus=SLOTS, include_dashboard=False, _node_ip_address="127.0.0.1")
    try:
        submit = ray.remote(no_op).remote
        yield submit, ray.get, lambda values: ray.get([submit(value) for value in values])
    finally:
        ray.shutdown()


@contextlib.contextmanager
def open_parsl():
    import parsl

    executor = parsl.HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=SLOTS)
    # Its default is a debug log, which would slow it down.
    with parsl.load(parsl.Config(executors=[executor], initialize_logging=False)):
        submit = parsl.python_app(no_op)
        yield submit, results_of, lambda values: results_of([submit(value) for value in values])


SYSTEMS = {
    "bagflow": open_bagflow,
    NAMED: lambda: open_bagflow(name=f"no-ops-{os.getpid()}"),
    "ProcessPoolExecutor": open_standard_pool,
    "dask": open_dask,
    "ray": open_ray,
    "parsl": open_parsl,
}


def seconds_for(work, expected):
    started = time.perf_counter()
    results = work()
    seconds = time.perf_counter() - started
    if results != expected:
        raise SystemExit("wrong results")
    return seconds


def one_call(name):
    with SYSTEMS[name]() as (submit, gather, _):
        seconds_for(lambda: gather([submit(1)]), [1])


def joblib_round_ms(backend):
    """A new `Parallel` of ten calls, as in the loop of an optimiser."""
    from joblib import Parallel, delayed

    import bagflow.joblib  # noqa: F401

    def one_round():
        return Parallel(n_jobs=SLOTS, backend=backend)(delayed(no_op)(value) for value in range(10))

    return 1000 * statistics.median(seconds_for(one_round, list(range(10))) for _ in range(JOBLIB_ROUNDS))


def measure(name):
    values = list(range(CALLS[name]))
    with SYSTEMS[name]() as (submit, gather, map_all):
        map_all(values[:WARM_UP_CALLS])
        trips_s = [seconds_for(lambda: gather([submit(1)]), [1]) for _ in range(ROUND_TRIPS)]
        figures = {
            "submit_per_s": len(values) / seconds_for(lambda: gather([submit(value) for value in values]), values),
            "map_per_s": len(values) / seconds_for(lambda: map_all(values), values),
            "round_trip_ms": 1000 * statistics.median(trips_s),
        }
    if name in JOBLIB_BACKENDS:
        figures["joblib_round_ms"] = joblib_round_ms(JOBLIB_BACKENDS[name])
    if name in PEERS:
        figures["version"] = sys.modules[name].__version__
    Path("figures.json").write_text(json.dumps(figures))


def timed_one_call(name):
    """Inside the namespaces, so that making them is not timed."""
    started = time.perf_counter()
    subprocess.run([sys.executable, __file__, "one_call", name], check=True)
    Path("figures.json").write_text(json.dumps({"start_to_exit_s": time.perf_counter() - started}))


STEPS = {step.__name__: step for step in (measure, timed_one_call, one_call)}


def run_isolated(python, *arguments, script=__file__, **variables):
    """Returns what the script has written to figures.json."""
    with tempfile.TemporaryDirectory() as home:
        (Path(home) / "ray_bootstrap_config.yaml").touch()
        environment = {
            "PATH": f"{Path(python).parent}:{os.environ['PATH']}:/usr/sbin:/sbin",
            "HOME": home,
            "TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            **variables,
        }
        command = cut_off([python, os.path.abspath(script), *arguments])
        ran = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True, timeout=PATIENCE_S)
        if ran.returncode:
            raise SystemExit(f"{' '.join(arguments)} failed:\n{ran.stdout}{ran.stderr}")
        return json.loads((Path(home) / "figures.json").read_text())


def report(samples):
    columns = {
        "submit_per_s": ("Calls/s by `submit`", ",.0f"),
        "map_per_s": ("Calls/s by `map`", ",.0f"),
        "round_trip_ms": ("Round trip, ms", ".2f"),
        "start_to_exit_s": ("Start, one call, exit, s", ".2f"),
    }
    print("| System |", " | ".join(title for title, _ in columns.values()), "|")
    print("| --- " * (1 + len(columns)) + "|")
    for name, rounds in samples.items():
        cells = []
        for figure, (_, form) in columns.items():
            values = [figures[figure] for figures in rounds]
            cells.append(f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})")
        print("|", f"{name} {rounds[0].get('version', '')}".strip(), "|", " | ".join(cells), "|")

    def ratio(figure, best, names):
        medians = {name: statistics.median(figures[figure] for figures in samples[name]) for name in samples}
        return medians["bagflow"] / best(medians[name] for name in names)

    print(f"\nsubmit: {ratio('submit_per_s', max, PEERS):.1f} times the fastest peer (target: 4)")
    print(f"map: {ratio('map_per_s', max, PEERS):.1f} times the fastest peer (target: 10)")
    print(f"map: {ratio('map_per_s', max, ['ProcessPoolExecutor']):.1f} times ProcessPoolExecutor (target: above 1)")
    print(f"round trip: {ratio('round_trip_ms', min, PEERS):.2f} of the fastest peer's time (target: at most 1)")
    for way in ("submit", "map"):
        share = 1 / ratio(f"{way}_per_s", max, [NAMED])
        print(f"{way} with a name: {share:.2f} of the rate without (target: 0.5)")
    for name, backend in JOBLIB_BACKENDS.items():
        round_ms = statistics.median(figures["joblib_round_ms"] for figures in samples[name])
        print(f"joblib in a loop, {backend}: {round_ms:.1f} ms a round" + " (target: under 50)" * (name == "bagflow"))
    print(f"start to exit: {ratio('start_to_exit_s', min, ['dask', 'ray']):.2f} of Dask's or Ray's (target: under 0.5)")


def calls(rounds):
    """No-op Python calls on two slots."""
    samples = {name: [] for name in SYSTEMS}
    for _ in range(rounds):
        for name, figures in samples.items():
            python = python_with_peers() if name in PEERS else sys.executable
            # In this order, so that bytecode and the page cache are warm when the start is timed.
            figures.append(run_isolated(python, "measure", name) | run_isolated(python, "timed_one_call", name))
    report(samples)


if __name__ == "__main__":
    STEPS[sys.argv[1]](sys.argv[2])
