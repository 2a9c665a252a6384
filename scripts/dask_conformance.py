"""Runs the tests of Dask's own packages through `Executor.get`, and those that fail with the synchronous scheduler.

    python scripts/dask_conformance.py [--suite array|bag|delayed|dataframe]... [--sample FRACTION] [options of pytest]

The tests are run from where Dask is installed, in a network namespace that has only loopback. Wherever a test asks for
the default scheduler or names one of Dask's, it gets the one under test. This file is also the pytest plug-in that
arranges that. It needs no mesh. It fails if a test passes only with the synchronous scheduler, and no reason is known.
"""

import argparse
import collections
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import pytest

SUITES = {
    "array": "array/tests",
    "bag": "bag/tests",
    "delayed": "tests/test_delayed.py",
    "dataframe": "dataframe/tests",
}
DEFAULT_SUITES = ("array", "bag", "delayed")
# Dask's own settings, which its wheel lacks: many tests count on these.
PYTEST_INI = """
[pytest]
filterwarnings = error:::dask
markers =
    slow
    network
    gpu
    flaky
    normal_and_array_expr
    skip_with_pyarrow_strings
    xfail_with_pyarrow_strings
"""

_COPY = "it expects the script's own object as a result, and gets a copy"
_SIDE_EFFECT = "it expects a task to change an object of the script"
KNOWN_DIFFERENCES = {
    "test_traverse_false": _COPY,
    "test_bag_with_single_callable": _COPY,
    "test_repartition_partition_size_complex_dtypes": _COPY,
    "test_to_delayed_optimize_graph": _SIDE_EFFECT,
    "test_from_array_getitem": _SIDE_EFFECT,
    "test_store_delayed_target": _SIDE_EFFECT,
    "test_store_sources_unoptimized_nocompute": _SIDE_EFFECT,
    "test_from_array_with_lock": "it expects a lock that the script holds to be held in a worker",
}

_outcomes = {}
_computing = set()


def pytest_collection_modifyitems(items):
    """The tests are shuffled, so that a run that is interrupted is a fair sample too."""

    def place(item):
        return zlib.crc32(item.name.encode()) / 2**32

    only, sample = set(json.loads(Path("only.json").read_text())), float(os.environ["CONFORMANCE_SAMPLE"])
    items[:] = [
        item
        for item in sorted(items, key=place)
        if place(item) < sample
        and (not only or item.nodeid in only)
        and not any(map(item.get_closest_marker, ("slow", "network", "gpu")))
    ]
    print(f"{len(items)} tests to run")


@pytest.fixture(autouse=True, scope="session")
def scheduler_under_test():
    import dask
    import dask.base

    import bagflow

    def counted(get):
        def counting_get(*arguments, **options):
            _computing.add(os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0])
            return get(*arguments, **options)

        return counting_get

    with bagflow.Executor(local=1, slots=2) as pool:
        get = counted(pool.get if os.environ["CONFORMANCE_SCHEDULER"] == "bagflow" else dask.get)
        dask.base.named_schedulers.update(dict.fromkeys(dask.base.named_schedulers, get))
        with dask.config.set(scheduler=get):
            yield


def pytest_runtest_logreport(report):
    if not report.passed or report.when == "call":
        message = getattr(getattr(report.longrepr, "reprcrash", None), "message", "").partition("\n")[0]
        _outcomes[report.nodeid] = report.outcome, message[:150], report.nodeid in _computing
        if report.failed:
            print(f"\n{report.nodeid}: {message[:150]}", flush=True)


def pytest_collectreport(report):
    if report.failed:
        print(f"{report.nodeid} cannot be imported: {report.longreprtext.splitlines()[-1]}", flush=True)


def pytest_sessionfinish():
    Path(os.environ["CONFORMANCE_OUTCOMES"]).write_text(json.dumps(_outcomes))


def run(suite, scheduler, sample, pytest_arguments, only=()):
    """By test: its outcome, its error, and whether it used the scheduler."""
    with tempfile.TemporaryDirectory() as temporary:
        site, work, outcomes = (Path(temporary, name) for name in ("site-packages", "work", "outcomes.json"))
        site.mkdir()  # under this name, its modules count as installed
        (site / "dask_conformance.py").symlink_to(Path(__file__).resolve())
        work.mkdir()
        (work / "pytest.ini").write_text(PYTEST_INI)
        (work / "only.json").write_text(json.dumps(only))
        package = Path(importlib.util.find_spec("dask").origin).parent
        environment = {name: value for name, value in os.environ.items() if name != "BAGFLOW_CONNECT"}
        environment |= {"CONFORMANCE_SCHEDULER": scheduler, "CONFORMANCE_SAMPLE": str(sample)}
        environment |= {"CONFORMANCE_OUTCOMES": str(outcomes), "PYTHONPATH": str(site)}
        options = ["-q", "--tb=no", "-rN", "--disable-warnings", "-c", "pytest.ini", f"--rootdir={package}"]
        options += ["-p", "dask_conformance", "-p", "no:cacheprovider", "-p", "no:asyncio", "--timeout=300"]
        options += ["--continue-on-collection-errors", *pytest_arguments]
        paths = sorted({name.partition("::")[0] for name in only}) or [SUITES[suite]]
        command = [sys.executable, "-m", "pytest", *options, *(str(package / path) for path in paths)]
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        cut_off = ["unshare", *user, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        ran = subprocess.run([*cut_off, *command], cwd=work, env=environment, stdout=sys.stderr)
        if ran.returncode == pytest.ExitCode.INTERRUPTED:
            print(f"{suite} was interrupted, so the counts are of a sample")
        elif ran.returncode not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) or not outcomes.exists():
            raise SystemExit(f"pytest could not run the tests of {suite}")
        return json.loads(outcomes.read_text())


def compare(suite, sample, pytest_arguments):
    """Prints the counts. Returns how many tests differ for no known reason."""
    started = time.monotonic()
    outcomes = run(suite, "bagflow", sample, pytest_arguments)
    counts = collections.Counter(outcome for outcome, _, _ in outcomes.values())
    computing = sum(outcome == "passed" and has_computed for outcome, _, has_computed in outcomes.values())
    print(
        f"{suite}: {counts['passed']} passed ({computing} of them compute), {counts['failed']} failed,"
        f" {counts['skipped']} skipped or expected to fail, in {time.monotonic() - started:.0f} s",
        flush=True,
    )
    failures = {name: message for name, (outcome, message, _) in outcomes.items() if outcome == "failed"}
    with_sync = run(suite, "sync", sample, pytest_arguments, only=list(failures)) if failures else {}
    by_reason = collections.defaultdict(list)
    for name, message in failures.items():
        fails_anyway = with_sync.get(name, [None])[0] == "failed"
        by_reason["it fails with the synchronous scheduler too" if fails_anyway else reason_for(name, message)] += [
            name
        ]
    for reason, names in by_reason.items():
        print(f"  {len(names)}: {reason or 'no known reason'}")
        print(*(f"    {name}: {failures[name]}" for name in names), sep="\n", flush=True)
    return len(by_reason[None])


def reason_for(name, message):
    if "DID NOT WARN" in message:
        return "it expects a task's warning in its own process, and a worker prints that"
    return KNOWN_DIFFERENCES.get(name.rpartition("::")[2].partition("[")[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--suite", choices=SUITES, action="append", help="the default is all but dataframe")
    parser.add_argument("--sample", type=float, default=1.0, metavar="FRACTION", help="the same tests each time")
    arguments, rest = parser.parse_known_args()
    sys.exit(sum(compare(suite, arguments.sample, rest) for suite in arguments.suite or DEFAULT_SUITES) > 0)
