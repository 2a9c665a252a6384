"""Whole scripts: on agents that share no disk, while an agent dies, and under Ctrl-C."""

import signal
from pathlib import Path

import pandas as pd

from support.environments import VirtualEnvironment
from support.harness import PATIENCE_S, is_running, wait_until
from support.isolation import require_namespaces, with_hidden

EXAMPLE = Path(__file__).parents[4] / "examples" / "dask_weather.py"


def test_the_example(mesh, scripts):
    assert scripts.run(mesh, EXAMPLE.read_text()) == "coast: 14\nhills: 9\nvalley: 12\n5% are far from the mean\n"


def test_files_and_shuffles_on_agents_that_share_no_disk(mesh, scripts):
    require_namespaces()
    mesh.start_many(2, prefix=with_hidden(scripts.directory, with_hidden(mesh.env["TMPDIR"], [])))
    table = pd.DataFrame({"key": [number % 17 for number in range(600)], "x": range(600)})
    for part in range(3):
        table[part::3].to_csv(scripts.directory / f"in{part}.csv", index=False)
    stdout = scripts.run(
        mesh,
        """
        import dask, dask.bag as db, dask.dataframe as dd, bagflow
        with bagflow.Executor() as pool, dask.config.set(scheduler=pool.get):
            frame = dd.read_csv("in*.csv").set_index("x")
            frame.to_parquet("sorted")
            dd.read_parquet("sorted").to_csv("all.csv", single_file=True)
            lines = db.read_text("in*.csv").groupby(lambda line: line.split(",")[0])
            print(lines.starmap(lambda key, group: len(group)).sum().compute())
        """,
    )
    assert stdout == "603\n"
    pd.testing.assert_frame_equal(pd.read_csv(scripts.directory / "all.csv")[["key", "x"]], table)


def test_an_agent_needs_no_dask(mesh, scripts):
    require_namespaces()
    user = VirtualEnvironment(scripts.directory / ".venv").with_bagflow().with_packages("dask")
    bare = VirtualEnvironment(mesh.root / "bare").with_bagflow()
    mesh.start(prefix=with_hidden(scripts.directory, bare.as_python()))
    source = """
        import dask.bag as db, bagflow
        with bagflow.Executor() as pool:
            groups = db.range(9, npartitions=3).groupby(lambda number: number % 2)
            print(sorted(groups.starmap(lambda key, numbers: sum(numbers)).compute(scheduler=pool.get)))
    """
    assert scripts.run(mesh, source, python=user.python) == "[16, 20]\n"


def test_values_are_dropped_during_a_computation_and_after_it(mesh, scripts):
    agent = mesh.start()
    source = """
        import os, sys, time, dask, bagflow

        def stored():
            sizes_bytes = []
            for entry in os.scandir(sys.argv[1]):
                try:
                    sizes_bytes.append(entry.stat().st_size)
                except FileNotFoundError:
                    pass
            return sum(1_000_000 <= size_bytes < 1_100_000 for size_bytes in sizes_bytes)

        def wait_for_none(_=None):
            while stored():
                time.sleep(0.02)
            return "none"

        parts = [dask.delayed(os.urandom)(1_000_000) for _ in range(6)]
        with bagflow.Executor() as pool, dask.config.set(scheduler=pool.get):
            seen = dask.delayed(lambda _: stored())(parts)
            print(*dask.compute(seen, dask.delayed(wait_for_none)(seen)))
            kept = dask.persist(*parts)
            print(stored())
            del kept
            print(wait_for_none())
    """
    assert scripts.run(mesh, source, str(agent.state_dir / "blobs")) == "6 none\n6\nnone\n"


def test_a_computation_survives_the_agent_that_keeps_it_and_half_of_its_chunks(mesh, scripts):
    first, *_ = mesh.start_many(3)
    script = scripts.spawn(
        mesh,
        """
        import os, pathlib, time, dask, bagflow

        def make(number):
            pathlib.Path(f"made-by-{os.environ['BAGFLOW_AGENT']}").touch()
            while not os.path.exists("made-by-a1"):
                time.sleep(0.02)
            return os.urandom(100_000)

        def count(parts):
            pathlib.Path("counting").touch()
            while not os.path.exists("go"):
                time.sleep(0.02)
            return sum(map(sum, parts))

        parts = [dask.delayed(make)(number) for number in range(12)]
        total = dask.delayed(count)(parts)
        rests = [dask.delayed(lambda part, total: total / 12 - sum(part))(part, total) for part in parts]
        with bagflow.Executor() as pool:
            print(abs(sum(dask.compute(*rests, scheduler=pool.get))) < 0.01)
        """,
    )
    wait_until((scripts.directory / "counting").exists)
    first.kill()
    (scripts.directory / "go").touch()
    assert script.communicate(timeout=PATIENCE_S)[0] == "True\n"


def test_ctrl_c_ends_the_tasks_and_leaves_the_executor_usable(mesh, scripts):
    script = scripts.spawn(
        mesh,
        """
        import os, signal, time, dask, bagflow
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def hang(number):
            print(os.getpid(), flush=True)
            time.sleep(1000)

        with bagflow.Executor(1) as pool:
            try:
                dask.compute([dask.delayed(hang)(number) for number in range(500)], scheduler=pool.get)
            except KeyboardInterrupt:
                print(dask.delayed(abs)(-7).compute(scheduler=pool.get))
        """,
    )
    pid = int(script.stdout.readline())
    script.send_signal(signal.SIGINT)
    stdout, stderr = script.communicate(timeout=PATIENCE_S)
    assert (stdout.splitlines()[-1], stderr) == ("7", "")
    assert not is_running(pid)
