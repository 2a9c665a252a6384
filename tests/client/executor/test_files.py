"""Calls on agents that do not see the script's directory use its files as they would at home."""

import contextlib
import textwrap

import pytest

from support.harness import Mesh
from support.isolation import require_namespaces, with_hidden
from support.machines import UNPRIVILEGED, WITHOUT_NAMESPACES, refusing

MACHINES = {"far": UNPRIVILEGED, "bare": WITHOUT_NAMESPACES, "sandbox": refusing("seccomp")}


@pytest.fixture(scope="module")
def far_mesh(tmp_path_factory):
    """An agent on each kind of machine. None sees anything of `far_mesh.laptop`."""
    require_namespaces()
    with contextlib.closing(Mesh(tmp_path_factory.mktemp("far"))) as mesh:
        mesh.laptop = tmp_path_factory.mktemp("laptop")
        for name, prefix in MACHINES.items():
            labels = ["--label", f"machine={name}", "--label", f"mirrors={name != 'sandbox'}"]
            mesh.start(*labels, name=name, slots=1 + (name == "far"), prefix=with_hidden(mesh.laptop, prefix))
        yield mesh


@pytest.fixture
def run(far_mesh, scripts, tmp_path):
    """Runs a script in a directory that the agents lack, with `pool` open."""
    scripts.directory = far_mesh.laptop / tmp_path.name / "project"
    scripts.directory.mkdir(parents=True)

    def run(source, machine=None):
        require = {"machine": machine} if machine else {"mirrors": True}
        start = "import glob, logging, os, time, bagflow\nfrom pathlib import Path\n"
        start += f"pool = bagflow.Executor(require={require})\n"
        return scripts.run(far_mesh, start + textwrap.dedent(source))

    return run


def test_each_file_is_there_when_its_future_resolves(run):
    run(
        """
        import concurrent.futures, joblib, bagflow.joblib

        def write(n):
            os.makedirs("out", exist_ok=True)
            Path(f"out/{n}.txt").write_text(str(n) * (50_000 if n % 8 == 0 else 1))
            return n

        def check(numbers):
            for n in numbers:
                assert Path(f"out/{n}.txt").read_text().startswith(str(n))

        check(future.result() for future in concurrent.futures.as_completed(pool.submit(write, n) for n in range(24)))
        check(pool.map(write, range(24, 48)))
        check(joblib.Parallel(backend="bagflow")(joblib.delayed(write)(n) for n in range(48, 72)))
        assert sorted(os.listdir()) == ["out", "script.py"] and len(os.listdir("out")) == 72
        """
    )


def test_calls_find_files_by_pattern_and_beside_the_script(run, scripts):
    for name in ("data.csv", "work/a.csv", "work/b.csv"):
        scripts.write(name, name)
    scripts.write("helper.py", "import pathlib\nTABLE = (pathlib.Path(__file__).parent / 'data.csv').read_text()")
    run(
        """
        import helper
        os.chdir("work")
        assert pool.submit(lambda: sorted(glob.glob("*.csv"))).result() == ["a.csv", "b.csv"]
        assert pool.submit(lambda: (Path(__file__).parent / "data.csv").read_text()).result() == "data.csv"
        assert pool.submit(lambda: helper.TABLE).result() == "data.csv"
        assert pool.submit(os.getcwd).result() == os.getcwd()
        pool.submit(lambda: (Path(__file__).parent / "beside.txt").write_text("x")).result()
        assert Path("../beside.txt").read_text() == "x"
        """,
        "far",
    )


def test_a_call_sees_what_the_script_and_earlier_calls_wrote(run):
    run(
        """
        def look(_):
            time.sleep(0.02)  # so that every worker gets a turn
            return {name: Path(name).read_text() for name in glob.glob("*.txt")}

        def check(**texts):
            for seen in pool.map(look, range(8)):
                assert seen == {f"{name}.txt": text for name, text in texts.items()}, (seen, texts)

        check()
        for word in ("one", "two"):
            Path("a.txt").write_text(word)
            check(a=word)
            pool.submit(Path("a.txt").write_text, word.upper()).result()
            check(a=word.upper())
        pool.submit(os.rename, "a.txt", "b.txt").result()
        check(b="TWO")
        os.unlink("b.txt")
        check()
        """
    )


def test_a_log_that_workers_hold_open_gets_every_line_once(run):
    run(
        """
        def note(n):
            log = logging.getLogger("run")
            if not log.handlers:
                log.addHandler(logging.FileHandler("run.log"))
            log.warning("%d", n)
            time.sleep(0.01)

        for start in (0, 20):
            list(pool.map(note, range(start, start + 20)))
            assert sorted(map(int, Path("run.log").read_text().split())) == list(range(start + 20))
        """
    )


def test_a_call_that_fails_or_crashes_brings_back_its_new_files(run):
    run(
        """
        def fail(name, end):
            Path(name).write_text("last words")
            end()

        assert type(pool.submit(fail, "raised.log", lambda: 1 / 0).exception()) is ZeroDivisionError
        assert "status 3" in str(pool.submit(fail, "crashed.log", lambda: os._exit(3)).exception())
        assert Path("raised.log").read_text() == Path("crashed.log").read_text() == "last words"
        Path("kept.txt").write_text("the user's")
        error = pool.submit(fail, "kept.txt", lambda: 1 / 0).exception()
        assert type(error) is ZeroDivisionError and "kept.txt" in error.__notes__[0]
        assert Path("kept.txt").read_text() == "the user's"
        """
    )


def test_a_conflict_raises_from_the_future_and_loses_neither_version(run, scripts):
    scripts.write("notes.txt", "first")
    run(
        """
        import socket
        with socket.create_server(("127.0.0.1", 0)) as server:
            def edit(address):
                text = Path("notes.txt").read_text()
                with socket.create_connection(address) as script:
                    script.recv(1)
                Path("notes.txt").write_text(text.upper())
                return len(text)

            future = pool.submit(edit, server.getsockname())
            with server.accept()[0]:
                Path("notes.txt").write_text("the user's")
        assert isinstance(future.exception(), bagflow.StorageError) and "notes.txt" in str(future.exception())
        assert (list(future.exception().conflicts), future.exception().result) == (["notes.txt"], 5)
        assert Path(future.exception().conflicts["notes.txt"]).read_text() == "FIRST"
        assert Path("notes.txt").read_text() == "the user's"
        assert "FIRST" in [path.read_text() for path in Path().rglob("notes*")]
        """
    )


def test_a_writable_memmap_is_refused_away_from_its_file(run):
    run(
        """
        import numpy
        error = pool.submit(numpy.memmap("grid", "f8", "w+", shape=4).fill, 1).exception()
        assert isinstance(error, OSError) and "writable memmap" in str(error), error
        """,
        "far",
    )


def test_without_namespaces_a_call_is_right_or_fails_with_the_paths_name(run, scripts):
    scripts.write("data.csv", "rows")
    scripts.write("tools/__init__.py", "")
    scripts.write(
        "tools/table.py", "import pathlib\nTEXT = (pathlib.Path(__file__).parents[1] / 'data.csv').read_text()"
    )
    run(
        """
        def from_a_module():
            import inspect, tools.table
            assert inspect.stack()[0].code_context
            return tools.table.TEXT

        def whatever_happens(path):
            try:
                return Path(path).read_text()
            except OSError:
                return "a wrong result"

        assert pool.submit(from_a_module).result() == "rows"
        assert pool.submit(lambda: (Path(__file__).parent / "data.csv").read_text()).result() == "rows"
        assert pool.submit(lambda: lambda: 7).result()() == 7
        error = pool.submit(lambda: 1 / 0).exception()
        assert f'File "{__file__}"' in str(error.__cause__)
        assert type(error) is ZeroDivisionError and "lambda: 1 / 0" in str(error.__cause__), error
        paths = "data.csv", os.path.abspath("data.csv"), "data.csv"
        futures = [pool.submit(whatever_happens, path) for path in paths]
        assert paths[1] in str(futures[1].exception())
        assert futures[0].result() == futures[2].result() == "rows"
        assert "without user namespaces" in str(pool.submit(os.getcwd).exception())
        """,
        "bare",
    )


def test_a_call_that_one_agent_cannot_serve_moves_to_another(run, scripts):
    scripts.write("data.csv", "rows")
    run(
        """
        def read(path):
            time.sleep(0.05)
            return os.path.exists(path) and Path(path).read_text()

        with bagflow.Executor() as anywhere:
            assert set(anywhere.map(read, [os.path.abspath("data.csv")] * 40)) == {"rows"}
        """
    )


def test_without_a_mirror_only_a_private_directory_will_do(run, scripts):
    scripts.write("helper.py", "import os\ndef look(): return os.listdir()")
    run(
        """
        import helper
        assert 'workdir="private"' in str(pool.submit(helper.look).exception())
        with bagflow.Executor(require={"machine": "sandbox"}, workdir="private") as private:
            assert private.submit(helper.look).result() == []
        """,
        "sandbox",
    )


def test_an_agent_that_shares_only_the_working_directory_shows_what_a_call_names(run, scripts, tmp_path):
    scripts.write("../data/a.csv", "rows")
    scripts.write("../out/keep", "")
    run(
        f"""
        DATA, OUT = os.path.abspath("../data"), Path("../out").resolve()
        os.chdir({str(tmp_path)!r})

        def copy(name):
            found = glob.glob(DATA + "/*.csv")
            (OUT / name).write_text(Path(found[0]).read_text())
            Path(name).write_text("here")
            return found

        assert pool.submit(copy, "b").result() == [DATA + "/a.csv"]
        assert ((OUT / "b").read_text(), Path("b").read_text()) == ("rows", "here")
        """,
        "far",
    )


def test_a_directory_that_only_an_argument_names_is_shown_too(far_mesh, scripts):
    (far_mesh.laptop / "named").mkdir()
    (far_mesh.laptop / "named" / "a.csv").touch()
    source = """
        import os, pathlib, sys, bagflow
        def is_trapped(): return "Seccomp:\\t2" in pathlib.Path("/proc/self/status").read_text()
        with bagflow.Executor(require={"machine": "far"}) as pool:
            assert pool.submit(is_trapped).result() == is_trapped()
            for kind in (str, pathlib.Path):
                assert pool.submit(os.listdir, kind(sys.argv[1])).result() == ["a.csv"]
        """
    scripts.run(far_mesh, source, str(far_mesh.laptop / "named"))


def test_without_namespaces_a_script_may_lie_outside_a_shared_directory(run, scripts, tmp_path):
    scripts.write("data.csv", "rows")
    run(
        f"""
        def read():
            import fractions
            return (Path(__file__).parent / "data.csv").read_text(), os.getcwd()

        os.chdir({str(tmp_path)!r})
        assert pool.submit(read).result() == ("rows", os.getcwd())
        """,
        "bare",
    )


def test_a_child_sees_the_files_that_its_ancestors_wrote(run):
    run(
        """
        def step(n, previous):
            text = Path(f"{n - 1}.txt").read_text() if n else ""
            Path(f"{n}.txt").write_text(text + str(n))
            return bytes(100_000 * (n % 2))

        last = None
        for n in range(6):
            last = pool.options(require={"machine": ["far", "bare"][n // 3]}).submit(step, n, pool.submit(len, [last]))
        assert pool.submit(lambda _: Path("5.txt").read_text(), last).result() == "012345"
        """
    )
