"""Runs CPython's tests of concurrent.futures and joblib's tests of its backends, with bagflow as the process pool.

    python scripts/conformance.py [--suite cpython|joblib] [options of pytest]

The tests are run from where they are installed: CPython's come with Debian's libpython3.11-testsuite, and joblib's
with joblib. This file is also the pytest plug-in that puts bagflow in place. It needs no mesh.
"""

import argparse
import collections
import importlib.util
import inspect
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CPYTHON_TESTS = Path("/usr/lib/python{}.{}/test".format(*sys.version_info))

# Every interpreter that the tests start reads it, so that their scripts use bagflow too.
SITE_CUSTOMIZE = """
import os, sys

if "BAGFLOW_AGENT" not in os.environ and not any("bagflow_agent" in word for word in sys.orig_argv):
    if os.environ["CONFORMANCE_SUITE"] == "cpython":
        import concurrent.futures, bagflow

        concurrent.futures.ProcessPoolExecutor = type("ProcessPoolExecutor", (bagflow.Executor,), {})
    else:
        import bagflow.joblib, joblib.parallel

        joblib.parallel.BACKENDS["loky"] = bagflow.joblib.MeshBackend
        # It is now joblib's default backend, which takes one job unless told otherwise. Chosen by name, it takes all.
        bagflow.joblib.MeshBackend.default_n_jobs = 1
"""

PRIVATE = "reads the private attribute "
LEFT_OUT = {
    "cpython": {
        "FailingInitializerTest::test_initializer": PRIVATE + "_broken",
        "test_processes_terminate": PRIVATE + "_processes",
        "test_context_manager_shutdown": PRIVATE + "_processes",
        "test_del_shutdown": PRIVATE + "_executor_manager_thread",
        "test_shutdown_no_wait": PRIVATE + "_processes",
        "test_killed_child": PRIVATE + "_processes",
        "test_saturation": PRIVATE + "_processes",
        "test_idle_process_reuse_one": PRIVATE + "_processes",
        "test_idle_process_reuse_multiple": PRIVATE + "_processes",
        "test_max_tasks_per_child": PRIVATE + "_processes",
        "test_max_tasks_per_child_defaults_to_spawn_context": PRIVATE + "_mp_context",
        "test_shutdown_deadlock_pickle": PRIVATE + "_executor_manager_thread",
    },
    "joblib": {
        "test_parallel_as_context_manager": PRIVATE + "_workers",
        "test_error_capture": PRIVATE + "_workers",
        "test_loky_reuse_workers": "looks at loky's own executor",
        "test_parallel_pickling": "checks loky's wording",
        "test_parallel_with_interactively_defined_bound_method_loky": "checks that a process is called LokyProcess",
        "test_nested_parallelism_limit": "checks that the backend is called LokyBackend",
        "test_backend_hinting_and_constraints": "checks that the backend is a LokyBackend",
        "test_backend_context_manager": "checks that the backend is a LokyBackend",
        "test_nested_parallel_warnings": "checks loky's warnings, for cases in which only loky cannot run",
        "test_multiple_generator_call_separated_gc": "checks loky's error, for a case in which only loky fails",
        "test_auto_memmap_on_arrays_from_generator": "checks that large arrays arrive as loky's temporary memmaps",
        "test_memmapping_leaks": "checks that large arrays arrive as loky's temporary memmaps",
    },
}

_outcomes = collections.defaultdict(list)


def is_about_the_pool(suite, item):
    if suite == "cpython":
        # The classes for the three start methods have the same tests, and `mp_context` has no effect.
        return item.cls is not None and item.cls.__name__.startswith("ProcessPoolSpawn")
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if backends := [value for name, value in parameters.items() if "backend" in name]:
        return "loky" in backends
    return "Parallel(" in inspect.getsource(item.function) or "loky" in item.name  # loky is the default


def reason_to_leave_out(suite, item):
    named = f"{item.cls.__name__ if item.cls else ''}::{item.originalname}"
    endings = ((name if "::" in name else f"::{name}", reason) for name, reason in LEFT_OUT[suite].items())
    return next((reason for ending, reason in endings if named.endswith(ending)), None)


def pytest_collection_modifyitems(items):
    suite = os.environ["CONFORMANCE_SUITE"]
    items[:] = [item for item in items if is_about_the_pool(suite, item)]
    if suite == "cpython":
        # It collects garbage 300 times after each test, and then only warns that gRPC keeps an ended Thread object.
        sys.modules["test.support.threading_helper"].threading_cleanup = lambda *counts: None
    for item in items[:]:
        if reason := reason_to_leave_out(suite, item):
            _outcomes["left out"].append(f"{item.nodeid.partition('::')[2]}: {reason}")
            items.remove(item)


def pytest_runtest_logreport(report):
    name = report.nodeid.partition("::")[2]
    if report.skipped:
        reason = getattr(report, "wasxfail", None) or report.longrepr[2]
        _outcomes["skipped by the suite"].append(f"{name}: {reason}")
    elif report.failed or report.when == "call":
        _outcomes[report.outcome].append(name)


def pytest_terminal_summary(terminalreporter):
    kinds = ("passed", "failed", "left out", "skipped by the suite")
    for kind in kinds[1:]:
        for line in _outcomes[kind]:
            terminalreporter.write_line(f"{kind}: {line}")
    counts = ", ".join(f"{len(_outcomes[kind])} {kind}" for kind in kinds)
    terminalreporter.write_line(f"{os.environ['CONFORMANCE_SUITE']}: {counts}")


def run(suite, pytest_arguments):
    with tempfile.TemporaryDirectory() as temporary:
        # Under this name, its modules count as installed.
        site = Path(temporary, "site-packages")
        site.mkdir()
        (site / "sitecustomize.py").write_text(SITE_CUSTOMIZE)
        (site / "conformance.py").symlink_to(Path(__file__).resolve())
        if suite == "cpython":
            if not (CPYTHON_TESTS / "test_concurrent_futures.py").exists():
                raise SystemExit(f"CPython's tests are not in {CPYTHON_TESTS}; install libpython3.11-testsuite")
            (site / "test").symlink_to(CPYTHON_TESTS)
            tests = site / "test" / "test_concurrent_futures.py"
        else:
            tests = Path(importlib.util.find_spec("joblib").origin).with_name("test") / "test_parallel.py"
        python = make_environment(Path(temporary, "environment"), site)
        work = Path(temporary, "work")
        work.mkdir()
        (work / "pytest.ini").touch()
        environment = {name: value for name, value in os.environ.items() if name != "BAGFLOW_CONNECT"}
        options = ["-q", "-c", "pytest.ini", "-p", "conformance", "-p", "no:cacheprovider", "-p", "no:asyncio"]
        command = [python, "-m", "pytest", *options, "--basetemp=base", "--timeout=300", str(tests), *pytest_arguments]
        return subprocess.run(command, cwd=work, env=environment | {"CONFORMANCE_SUITE": suite}).returncode


def make_environment(directory, site):
    """A Python that has `site` first on its path, and then all that this one has. Some tests ignore PYTHONPATH."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    (packages,) = directory.glob("lib/python*/site-packages")
    lines = [f"import sys; sys.path.insert(0, {str(site)!r})", *filter(os.path.isdir, sys.path[1:])]
    (packages / "conformance.pth").write_text("\n".join(lines) + "\n")
    return str(directory / "bin" / "python")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--suite", choices=LEFT_OUT, help="the default is both")
    arguments, rest = parser.parse_known_args()
    sys.exit(max(run(suite, rest) for suite in ([arguments.suite] if arguments.suite else LEFT_OUT)))
