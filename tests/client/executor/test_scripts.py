"""Whole scripts, as users write them."""

import json
import sys
from pathlib import Path

import pytest

import bagflow
from support.harness import PATIENCE_S, is_running, wait_until
from support.isolation import require_namespaces, with_hidden

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_a_script_without_guard_or_shutdown_runs_once_and_completely(mesh, scripts):
    stdout = scripts.run(
        mesh,
        """
        import pathlib, time, psutil, bagflow
        print("top level")
        def note(name):
            time.sleep(0.01)
            pathlib.Path(f"{name}.ran").touch(exist_ok=False)
        pool = bagflow.Executor(slots=2)
        for number in range(20):
            pool.submit(note, number)
        pool.map(note, range(20, 200))
        print(*(child.pid for child in psutil.Process().children(recursive=True)))
        """,
    )
    greeting, children = stdout.splitlines()
    assert greeting == "top level"
    assert len(list(scripts.directory.glob("*.ran"))) == 200
    assert children and not any(is_running(int(pid)) for pid in children.split())
    assert not list(Path(mesh.env["TMPDIR"]).iterdir())


def test_the_users_process_is_left_as_it_was(mesh, scripts):
    scripts.run(
        mesh,
        """
        import asyncio, logging, os, random, signal, subprocess, sys, threading, time, warnings
        import psutil

        def state():
            (loop := asyncio.new_event_loop()).close()
            return {
                "signals": [signal.getsignal(number) for number in signal.valid_signals()],
                "wakeup": signal.set_wakeup_fd(-1),
                "environment": dict(os.environ),
                "a child's environment": subprocess.check_output(["env"]),
                "kind of loop": type(loop),
                "logging": (logging.root.handlers[:], logging.root.level),
                "hooks": (sys.excepthook, sys.stdout, sys.stderr, sys.path[:], sys.meta_path[:]),
                "random": random.getstate(),
                "directory": os.getcwd(),
            }

        before = state()
        import bagflow
        with bagflow.Executor(slots=1) as pool:
            pool.submit(time.sleep, 0.05).add_done_callback(id)
            assert list(pool.map(abs, [-1])) == [1]
            during = state()
        for now in (during, state()):
            assert now == before, [name for name in now if now[name] != before[name]]
        assert threading.enumerate() == [threading.main_thread()], threading.enumerate()
        assert not psutil.Process().children()
        """,
    )


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_child_of_multiprocessing_can_send_the_scripts_functions(standing_mesh, scripts, method):
    source = """
        import dataclasses, functools, multiprocessing, sys, bagflow

        @dataclasses.dataclass
        class Box:
            content: int

        @functools.cache
        def pack(number):
            return Box(number)

        def child():
            with bagflow.Executor() as pool:
                print(pool.submit(pack, 7).result() == Box(7))

        if __name__ == "__main__":
            multiprocessing.get_context(sys.argv[1]).Process(target=child).start()
        """
    assert scripts.run(standing_mesh, source, method) == "True\n"


@pytest.mark.parametrize(
    ("minor", "definitions"),
    [
        (12, "type Pair[T] = tuple[T, T]\ndef f(pair: Pair[int] = (3, 4)): return sum(pair)"),
        (14, "def f(frame: Unimported = 2, *, n: int = 5): return f(frame + 1, n=n - 1) if n else frame"),
        (14, "@dataclasses.dataclass\nclass Row:\n    frame: Unimported | None\ndef f(): return Row(7).frame"),
        (15, "lazy import statistics\nlazy from math import isqrt\ndef f(): return statistics.mode([isqrt(49)])"),
    ],
    ids=["type statement", "annotation for type checkers", "the same in a dataclass", "lazy import"],
)
def test_a_script_may_use_newer_syntax(standing_mesh, scripts, minor, definitions):
    if sys.version_info < (3, minor):
        pytest.skip(f"it needs Python 3.{minor}")
    use = "with bagflow.Executor() as pool: print(pool.submit(f).result())"
    assert scripts.run(standing_mesh, f"import dataclasses, bagflow\n{definitions}\n{use}") == "7\n"


def test_a_function_sees_what_it_would_under_the_standard_pool(standing_mesh, scripts):
    scripts.write("data/lib/late.py", "VALUE = 'imported late'")
    scripts.write("data/file.txt", "relative")
    stdout = scripts.run(
        standing_mesh,
        """
        import concurrent.futures, json, multiprocessing, os, sys, bagflow

        def look():
            import late
            names = "FROM_SHELL", "FROM_SCRIPT", "OMP_NUM_THREADS", "PATH"
            seen = [os.getcwd(), sys.path, sys.argv, [os.environ[name] for name in names], hash("seeded")]
            return [*seen, late.VALUE, open("file.txt").read(), __file__, __name__, sys.stdin.read()]

        standard = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        for pool in bagflow.Executor(), standard:
            with pool:
                if "FROM_SCRIPT" not in os.environ:
                    os.environ["FROM_SCRIPT"] = "2"
                    os.chdir("data")
                    sys.path.insert(0, os.path.abspath("lib"))
                print(json.dumps(pool.submit(look).result()))
        """,
        "--rate",
        "3",
        env={"FROM_SHELL": "1", "OMP_NUM_THREADS": "5", "PYTHONHASHSEED": "7", "PYTHONWARNINGS": "ignore"},
    )
    ours, standard = map(json.loads, stdout.splitlines())
    assert ours == standard


def test_lambdas_closures_and_classes_from_main(standing_mesh, scripts):
    scripts.run(
        standing_mesh,
        """
        import collections, dataclasses, enum, functools, multiprocessing, os, pickle, bagflow

        class Colour(enum.Enum):
            RED = 1

        @dataclasses.dataclass
        class Point:
            x: int
            colour: Colour = Colour.RED
            def moved(self, by):
                return Point(self.x + by)

        Pair = collections.namedtuple("Pair", "a b")

        def factorial(n):
            return 1 if n < 2 else n * factorial(n - 1)

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        def adder(n):
            return lambda x: x + n

        def main():
            with multiprocessing.get_context("fork").Pool(1) as children:
                return pickle.dumps(Point(children.apply(factorial, [3])))

        with bagflow.Executor(cores=2) as pool:
            assert pickle.loads(pool.submit(main).result()) == Point(6)
            assert list(pool.map(Point(1).moved, [1, 2])) == [Point(2), Point(3)]
            assert list(pool.map(Point.moved, [Point(1)] * 3, range(3))) == [Point(1), Point(2), Point(3)]
            assert pool.submit(Point, 1).result().colour is Colour.RED
            assert type(pool.submit(Pair, 1, 2).result()) is Pair
            assert pool.submit(fibonacci, 80).result() == pool.submit(lambda: fibonacci(80)).result() == fibonacci(80)
            assert pool.submit(factorial, 5).result() == 120
            assert [pool.submit(adder(n), 1).result() for n in range(3)] == [1, 2, 3]
            assert pool.submit(os.getenv, "MKL_NUM_THREADS").result() == "2"
        """,
    )


def test_each_run_sees_its_own_version_of_a_module(standing_mesh, scripts):
    source = """
        import bagflow, helper
        with bagflow.Executor() as pool:
            print("ready", flush=True)
            input()
            print(*set(pool.map(helper.version, range(12))))
        """
    runs = []
    for version in ("old", "new"):
        scripts.write("helper.py", f"import time\ndef version(_): time.sleep(0.05); return {version!r}")
        runs.append(scripts.spawn(standing_mesh, source, env={"PYTHONDONTWRITEBYTECODE": "1"}))
        assert runs[-1].stdout.readline() == "ready\n"
    for run in runs:
        print(file=run.stdin, flush=True)
    assert [run.communicate(timeout=PATIENCE_S) for run in runs] == [("old\n", ""), ("new\n", "")]


def test_modules_beside_the_script_are_shipped_and_a_missing_package_is_named(mesh, scripts, tmp_path):
    require_namespaces()
    mesh.start(name="far", prefix=with_hidden(tmp_path, []))
    scripts.write("helper.py", "from tools import deep\ndef work(x):\n    import lazy\n    return deep.N + lazy.N / x")
    scripts.write("tools/__init__.py", "")
    scripts.write("tools/deep.py", "N = 10")
    scripts.write("lazy.py", "N = 20")
    scripts.write("loose/part.py", "def name(): return __name__")
    scripts.write("../packages/thirdparty.py", "def work(): return 'done'")
    source = """
        import os, traceback, bagflow, helper, loose.part, thirdparty

        def import_inside():
            import thirdparty

        with bagflow.Executor(workdir="private") as pool:
            assert pool.submit(os.path.exists, helper.__file__).result() is False
            assert pool.submit(helper.work, 1).result() == 30
            assert pool.submit(loose.part.name).result() == "loose.part"
            assert "deep.N + lazy.N / x" in "".join(traceback.format_exception(pool.submit(helper.work, 0).exception()))
            shown = str(pool.submit(lambda: 1 / 0).exception().__cause__)
            assert 'script.py", line' in shown and "lambda: 1 / 0" in shown, shown
            futures = [pool.submit(thirdparty.work), pool.submit(import_inside), pool.submit(abs, -1)]
            for future in futures[:2]:
                error = future.exception()
                assert type(error) is ModuleNotFoundError and "'thirdparty' on agent far" in str(error), error
            assert futures[2].result() == pool.submit(abs, -1).result() == 1
        """
    env = {"PYTHONPATH": str(tmp_path / "packages")}
    scripts.run(mesh, source, env=env)

    mesh.start(name="near")
    source = """
        import bagflow, thirdparty
        with bagflow.Executor(workdir="private") as pool:
            print(*{future.result() for future in [pool.submit(thirdparty.work) for _ in range(20)]})
        """
    assert scripts.run(mesh, source, env=env) == "done\n"


def test_calls_run_only_on_the_same_python_and_commands_everywhere(mesh, scripts, gate):
    scripts.write("other/sitecustomize.py", "import sys\nsys.implementation.name = 'otherpython'")
    mesh.start(name="other", env={"PYTHONPATH": str(scripts.directory / "other")})
    mesh.start(name="same")
    with bagflow.Executor(mesh.address, key_file=mesh.key_file) as pool:
        try:
            futures = [pool.submit(gate.hold, number) for number in range(8)]
            wait_until(gate.started)
            assert mesh.run("run", "echo $BAGFLOW_AGENT #", ":::", "1").stdout == "other\n"
        finally:
            gate.open()
    assert [future.result() for future in futures] == list(range(8))
    assert {agent for _, agent, _ in gate.started()} == {"same"}


def test_in_a_notebook(standing_mesh, scripts):
    from jupyter_client.manager import start_new_kernel

    scripts.write("helper.py", "def double(x): return 2 * x")
    env = standing_mesh.env | {"BAGFLOW_CONNECT": standing_mesh.address}
    manager, kernel = start_new_kernel(startup_timeout=PATIENCE_S, cwd=str(scripts.directory), env=env)

    def cell(source):
        printed = []

        def hear(message):
            printed.append(message["content"].get("text", ""))

        reply = kernel.execute_interactive(source, output_hook=hear, timeout=PATIENCE_S)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return "".join(printed)

    try:
        cell("import asyncio, bagflow, helper\npool = bagflow.Executor()")
        cell("SCALE = 1\ndef f(x):\n    print('got', x)\n    return SCALE * helper.double(x)")
        assert cell("print(pool.submit(f, 1).result())") == "got 1\n2\n"
        assert cell("SCALE = 10\nprint(*pool.map(f, [2]))") == "got 2\n40\n"
        assert cell("print(await asyncio.get_running_loop().run_in_executor(pool, f, 3))") == "got 3\n60\n"
        assert (
            cell("pool.shutdown()\nwith bagflow.Executor(local=1) as p: print(p.submit(f, 4).result())")
            == "got 4\n80\n"
        )
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


def test_the_sweep_example(mesh, scripts):
    lines = scripts.run(mesh, (EXAMPLES / "sweep.py").read_text()).splitlines()
    assert len(lines) == 13
    assert lines[-1].startswith("best: ")


def test_the_regression_example(mesh, scripts):
    stdout = scripts.run(mesh, (EXAMPLES / "regression.py").read_text())
    assert stdout == "y = 2.0 + 3.0x, and no point is off by more than 0.5\n"


def test_the_grid_search_example_gives_the_scores_of_a_serial_run_on_several_agents(standing_mesh, scripts):
    scripts.write("grid_search.py", (EXAMPLES / "grid_search.py").read_text())
    stdout = scripts.run(
        standing_mesh,
        """
        import joblib, grid_search
        ours, serial = grid_search.main(), grid_search.search(n_jobs=1)
        assert list(ours.cv_results_["mean_test_score"]) == list(serial.cv_results_["mean_test_score"])
        """,
    )
    assert stdout.startswith("best: ")
    bag = standing_mesh.json("status")[-1]["bag"]
    assert len({row["agent"] for row in standing_mesh.json("results", bag)}) > 1


def test_the_joblib_backend_takes_options_and_raises_a_calls_error(mesh, scripts):
    scripts.run(
        mesh,
        """
        import os, time, joblib, bagflow.joblib
        with joblib.parallel_config(backend="bagflow", local=1, slots=1):
            squares = joblib.Parallel(n_jobs=-1)(joblib.delayed(pow)(n, exp=2) for n in range(500))
            assert squares == [n * n for n in range(500)]
            try:
                joblib.Parallel(n_jobs=2)([joblib.delayed(int)("x"), joblib.delayed(time.sleep)(600)])
            except ValueError:
                pass
            else:
                raise SystemExit("no error")
            assert joblib.Parallel()([joblib.delayed(os.getenv)("BAGFLOW_AGENT")]) == ["local-1"]
        """,
    )
