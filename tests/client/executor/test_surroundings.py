"""What a script sets up holds in its calls, as under the standard pool."""

import concurrent.futures.process
import os
import time

import pytest

import bagflow


def test_the_scripts_settings_hold(standing_mesh, scripts):
    scripts.write("old.py", "import warnings\nwarnings.warn('at import', FutureWarning)\ndef f(): return 'ran'")
    scripts.run(
        standing_mesh,
        """
        import decimal, os, sys, time, warnings, numpy
        with warnings.catch_warnings(action="ignore"):
            import bagflow, old

        class Mine(UserWarning): pass

        decimal.getcontext().prec = 5
        numpy.seterr(divide="raise")
        sys.setrecursionlimit(5000)
        sys.set_int_max_str_digits(0)
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", category=Mine)
        os.environ["TZ"] = "XYZ-3"

        def depth(n): return n and 1 + depth(n - 1)
        def order(_): time.sleep(0.05); return tuple({f"word{n}" for n in range(20)})

        with bagflow.Executor() as pool:
            os.umask(0o027)
            assert pool.submit(lambda: str(decimal.Decimal(1) / 3)).result() == "0.33333"
            assert type(pool.submit(lambda: numpy.ones(1) / 0).exception()) is FloatingPointError
            assert pool.submit(depth, 4000).result() == 4000
            assert pool.submit(lambda: len(str(10**5000))).result() == 5001
            assert type(pool.submit(warnings.warn, "x").exception()) is UserWarning
            assert pool.submit(warnings.warn, "x", Mine).exception() is None
            assert pool.submit(os.umask, 0o027).result() == 0o027
            assert pool.submit(time.strftime, "%Z").result() == "XYZ"
            assert len(set(pool.map(order, range(24)))) == 1
            assert pool.submit(os.getenv, "PYTHONHASHSEED").result() == os.getenv("PYTHONHASHSEED")
            sys.stderr = sys.stdout  # for the warning at import
            assert pool.submit(old.f).result() == "ran"
        """,
    )


def test_log_records_reach_the_clients_handlers_once(standing_mesh, scripts):
    scripts.write(
        "helper.py",
        """
        import logging, sys
        log = logging.getLogger("helper")
        log.propagate = False
        log.addHandler(logging.StreamHandler(sys.stdout))
        def work(): log.info("from a module")
        """,
    )
    source = """
        import logging, os, sys, bagflow, helper
        logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(levelname)s %(funcName)s %(message)s")

        def crash():
            logging.debug("unwanted")
            logging.getLogger("app").info("%d%% of %s", 5, "é" * 100_000)
            os._exit(1)

        with bagflow.Executor() as pool:
            pool.submit(crash).exception()
            pool.submit(helper.work).result()
        """
    assert scripts.run(standing_mesh, source) == f"INFO crash 5% of {'é' * 100_000}\nfrom a module\n"


def test_a_reloaded_module_and_one_from_a_new_path_reach_later_calls(standing_mesh, scripts):
    scripts.write("helper.py", "import time\ndef version(_): time.sleep(0.01); return 'old'")
    scripts.write("lib/late.py", "def name(): return __name__")
    source = """
        import importlib, pathlib, sys, bagflow, helper
        with bagflow.Executor() as pool:
            futures = [pool.submit(helper.version, n) for n in range(30)]
            path = pathlib.Path("helper.py")
            path.write_text(path.read_text().replace("old", "newer"))
            futures.append(pool.submit(helper.version, 0))
            importlib.reload(helper)
            futures += [pool.submit(helper.version, n) for n in range(30)]
            assert [future.result() for future in futures] == ["old"] * 31 + ["newer"] * 30
            sys.path.append("lib")
            import late
            assert pool.submit(late.name).result() == "late"
        """
    scripts.run(standing_mesh, source)


def test_an_initializer_sets_what_later_calls_see(standing_mesh, scripts):
    source = """
        import sqlite3, joblib, numpy, bagflow, bagflow.joblib
        database, CACHE, CFG = None, {}, {"rate": 1}

        class Model:
            layers = []

        def load(table):
            global database, TOTAL
            database = sqlite3.connect(":memory:")
            TOTAL = int(table.sum()) * CFG["rate"]
            CACHE["loads"] = CACHE.get("loads", 0) + 1
            Model.layers.append("dense")

        def look(model):
            return database.execute("SELECT 7").fetchone()[0], TOTAL, CACHE["loads"], model.layers, CFG["rate"]

        with bagflow.Executor(2, None, load, (numpy.ones(50_000),)) as pool:
            for rate in (1, 2, 3):
                CFG["rate"] = rate
                assert pool.submit(look, Model()).result() == (7, 50_000, 1, ["dense"], rate)
        with joblib.parallel_config(backend="bagflow", initializer=load, initargs=[numpy.ones(2)]):
            assert joblib.Parallel(2)([joblib.delayed(look)(Model())]) == [(7, 6, 1, ["dense"], 3)]
        """
    scripts.run(standing_mesh, source)


def test_a_failing_initializer_breaks_the_executor(connect):
    with connect(initializer=int, initargs=["x"]) as pool:
        error = pool.submit(abs, 1).exception()
        assert isinstance(error, concurrent.futures.process.BrokenProcessPool) and "ValueError" in str(error)
        with pytest.raises(concurrent.futures.BrokenExecutor):
            pool.submit(abs, 1)


def test_max_workers_caps_the_calls_that_run_at_once(connect, pool):
    def span(_):
        began = time.monotonic()
        time.sleep(0.05)
        return began, time.monotonic()

    with connect(max_workers=2) as capped:
        spans = list(capped.map(span, range(12)))
    assert max(sum(began <= moment < ended for began, ended in spans) for moment, _ in spans) <= 2
    assert (capped._max_workers, pool._max_workers) == (2, 6)


def test_a_number_of_workers_sizes_a_local_pool_whose_workers_may_be_replaced(monkeypatch):
    monkeypatch.delenv("BAGFLOW_CONNECT", raising=False)
    with bagflow.Executor(1, max_tasks_per_child=2) as pool:
        pids = list(pool.map(lambda _: os.getpid(), range(6)))
    assert [pids.count(pid) for pid in pids] == [2] * 6


def test_a_managers_queue_is_an_argument_like_any_other(standing_mesh, scripts):
    source = """
        import multiprocessing, bagflow
        with multiprocessing.get_context("fork").Manager() as manager, bagflow.Executor() as pool:
            queue = manager.Queue()
            pool.submit(lambda queue: queue.put("hello"), queue).result()
            print(queue.get())
        """
    assert scripts.run(standing_mesh, source) == "hello\n"


def test_joblib_in_a_loop_keeps_its_workers_and_sees_the_present_state(standing_mesh, scripts):
    source = """
        import os, joblib, bagflow.joblib

        def look():
            return os.environ["BAGFLOW_BAG"], RATE, os.environ.get("STAGE"), os.path.basename(os.getcwd())

        def run():
            return joblib.Parallel(2, backend="bagflow")([joblib.delayed(look)()])[0]

        RATE = 1
        bag, *_ = run()
        RATE, os.environ["STAGE"] = 2, "late"
        assert run() == (bag, 2, "late", "project")
        os.mkdir("inner")
        os.chdir("inner")
        assert run()[1:] == (2, "late", "inner")
        """
    scripts.run(standing_mesh, source)
