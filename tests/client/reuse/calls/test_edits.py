"""An edit runs again the calls that it affects, and no others."""

HELPERS = """
    import functools
    from tools.deep import offset
    FACTOR = 2
    UNUSED = 1

    def scale(n):
        return n * FACTOR

    def shift(n):
        return n + offset()

    def plot():
        return "line"

    class Shape:
        def area(self):
            return 1
"""

SCRIPT = """
    import dataclasses, enum, functools, importlib
    import helpers
    RATE = 0.5
    SETTINGS = {"tags": {"a", "b", "c", "d"}}
    STATE = None

    class Colour(enum.Enum):
        RED = 1
        BLUE = 2

    @dataclasses.dataclass(frozen=True)
    class Point:
        x: int
        colours: frozenset = frozenset(Colour)
        def norm(self):
            return abs(self.x)

    def inner(n):
        return n + 1

    def calls_inner(): return inner(1), stamp()
    def reads_global(): return RATE, stamp()
    def reads_dict(): return sorted(SETTINGS["tags"]), "a" in {"a", "z", "y"}, stamp()
    def has_default(n=3): return n, stamp()
    def takes(value): return stamp()
    def scales(): return helpers.scale(1), stamp()
    def shifts(): return helpers.shift(1), stamp()
    def imports_late():
        import late
        return late.used(), stamp()
    def imports_by_name(): return importlib.import_module("by" + "name").VALUE, stamp()
    def uses_package():
        import installed
        return installed.__name__, stamp()
    def make(captured):
        return lambda: (captured, stamp())
    def initialize(value):
        global STATE
        STATE = value

    with bagflow.Executor(name=NAME, max_workers=1, initializer=initialize, initargs=["first"]) as pool:
        functions = [calls_inner, reads_global, reads_dict, has_default, scales, shifts, imports_late, uses_package]
        calls = {function.__name__: (function,) for function in functions} | {
            "closure": (make("captured"),),
            "argument": (takes, {"k": [1, {"p", "q", "r"}]}),
            "point": (takes, {Point(1), Point(2), Point(3)}),
            "shape": (takes, helpers.Shape()),
            "partial": (functools.partial(takes, value=11),),
            "imports_by_name": (imports_by_name,),
        }
        show({key: pool.submit(*call).result() for key, call in calls.items()})
    title = "A plot"
"""


def test_edits_of_code(study):
    study.install("installed", {"__init__.py": ""})
    study.write("helpers.py", HELPERS)
    study.write("tools/deep.py", "def offset():\n    return 10\n")
    study.write("late.py", "def used():\n    return 1\ndef unused():\n    return 2\n")
    study.write("byname.py", "VALUE = 1\n")
    study.write_script(SCRIPT)
    everything = study.run(PYTHONHASHSEED="1")

    study.edit("script.py", "def inner(n):\n    return n + 1\n", "import decimal\n\n")
    study.edit("script.py", "def initialize", "def inner(n):\n    # moved\n\n    return n + 1\ndef initialize")
    study.edit("script.py", "A plot", "Another plot")
    study.edit("helpers.py", "UNUSED = 1", "import json  # a comment\n\nUNUSED = 2")
    study.edit("helpers.py", '"line"', '"bars"')
    study.edit("late.py", "return 2", "return 3")
    study.write("notes.py", "")
    # A call that imports by name may have used any module that its worker had.
    assert study.run(PYTHONHASHSEED="2") <= {"imports_by_name"}, study.stderr

    study.edit("script.py", "n + 1", "n + 2")
    study.edit("script.py", '"c", "d"', '"c", "e"')
    study.edit("script.py", 'make("captured")', 'make("other")')
    study.edit("script.py", "abs(self.x)", "-self.x")
    study.edit("helpers.py", "FACTOR = 2", "FACTOR = 3")
    study.edit("late.py", "return 1", "return 4")
    changed = {"calls_inner", "reads_dict", "closure", "point", "scales", "imports_late"}
    assert study.run() - {"imports_by_name"} == changed, study.stderr
    for told in ("calls_inner run again, since inner changed", "scales run again, since helpers.FACTOR changed"):
        assert told in study.stderr

    study.edit("script.py", "RATE = 0.5", "RATE = 0.25")
    study.edit("script.py", "n=3", "n=4")
    study.edit("script.py", "[1, {", "[1.0, {")
    study.edit("script.py", "value=11", "value=12")
    study.edit("tools/deep.py", "10", "20")
    study.edit("helpers.py", "return 1\n", "return 2\n")
    study.install("installed", {"__init__.py": ""}, version="2")
    study.edit("byname.py", "1", "2")
    changed = {"reads_global", "has_default", "argument", "partial", "shifts", "shape", "uses_package"}
    assert study.run() == changed | {"imports_by_name"}, study.stderr
    assert study.results["imports_by_name"][0] == 2

    study.edit("script.py", '["first"]', '["second"]')
    assert study.run() == everything
    assert "since the initializer changed" in study.stderr


def test_what_the_script_sets_in_a_module_counts_and_unstable_pickles_are_explained(study):
    study.write("helpers.py", "FACTOR = 2\nOTHER = 1\ndef scale(n):\n    return n * FACTOR\n")
    study.write_script("""
        import helpers
        helpers.FACTOR = 5
        def through():
            return helpers.scale(1)
        class Unstable:
            def __reduce__(self):
                return str, (stamp(),)
        MODEL = Unstable()
        def predict():
            return MODEL
        with bagflow.Executor(name=NAME, max_workers=1) as pool:
            pool.submit(predict), pool.submit(len, Unstable())
            show({"direct": pool.submit(helpers.scale, 1).result(), "through": pool.submit(through).result()})
    """)
    study.run()
    study.run()
    assert "reused 2 earlier" in study.stderr
    study.edit("script.py", "FACTOR = 5", "FACTOR = 7")
    study.run()
    assert study.results == {"direct": 7, "through": 7}
    for told in ("MODEL changed, as in the run before", "their arguments are all new"):
        assert f"since {told}. An object whose pickle differs in every process" in study.stderr


FILES = """
    import functools, glob, subprocess
    from pathlib import Path
    import table
    CONFIG = {"suffix": ".txt"}

    def read(n): return Path(f"in/{n}" + CONFIG["suffix"]).read_text(), stamp()
    def cat(): return subprocess.check_output(["cat", "cat.txt"], text=True), stamp()
    def lists(): return sorted(glob.glob("many/*")), stamp()
    def looks(): return os.path.exists("in/optional"), stamp()
    def write(n):
        os.makedirs("out", exist_ok=True)
        Path(f"out/{n}").write_text("x" * 100_000 * n)
        with open("log", "a") as log:
            print(n, file=log)
        return stamp()
    def imported(): return table.size(), stamp()

    with bagflow.Executor(name=NAME, max_workers=1) as pool:
        calls = {f"{each.__name__} {n}": (each, n) for each in (read, write) for n in range(4)}
        calls |= {each.__name__: (each,) for each in (cat, lists, looks, imported)}
        show({key: pool.submit(*call).result() for key, call in calls.items()})
"""


def test_edits_of_files(any_study):
    study = any_study
    for path in ("in/0.txt", "in/1.txt", "in/2.txt", "in/3.txt", "cat.txt", "many/a", "table.txt", "unread"):
        study.write(path, "old")
    study.write("table.py", "TEXT = open('table.txt').read()\ndef size():\n    return len(TEXT)\n")
    study.write_script(FILES)
    study.run()
    study.write("unread", "new")
    study.write("in/1.txt", "old")
    assert study.run() == set(), study.stderr
    assert (study.directory / "log").read_text() == "0\n1\n2\n3\n"

    for path in ("in/0.txt", "cat.txt", "many/b", "in/optional", "out/2"):
        study.write(path, "new")
    (study.directory / "out/1").unlink()
    assert study.run() == {"read 0", "write 1", "write 2", "cat", "lists", "looks"}, study.stderr
    assert "calls of read run again, since in/0.txt changed" in study.stderr
    assert (study.directory / "out/1").stat().st_size == 100_000

    study.write("table.txt", "longer")
    assert "imported" in study.run()
    assert study.results["imported"][0] == 6


LIBRARY = """
    import ctypes
    from . import memory
    class Reader:
        texts = {}
        def get(self, path):
            if path not in self.texts:
                self.texts[path] = open(path).read()
            return self.texts[path]
    def through_module(path):
        return memory.texts.get(path) or memory.texts.setdefault(path, open(path).read())
    libc, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(4)
    def natively(path):
        if not buffer.value:
            libc.read(libc.open(path.encode(), 0), buffer, 3)
        return buffer.value.decode()
"""


def test_a_call_depends_on_the_files_that_its_worker_remembers(any_study, request):
    """Each way to remember has a worker of its own, whose first call reads the file."""
    study = any_study
    study.install("library", {"__init__.py": LIBRARY, "memory.py": "texts = {}"})
    study.write_script("""
        import functools, linecache, library
        MEMO = {}
        def initialize():
            global LOADED
            LOADED = open("first").read()
        @functools.cache
        def cached():
            return open("data").read()
        def memoized():
            return MEMO.get("text") or MEMO.setdefault("text", open("data").read())
        def after_failure(n):
            text = memoized()
            assert n
            return text

        ways = {
            "cache": lambda n: cached(),
            "global": lambda n: memoized(),
            "failure": after_failure,
            "linecache": lambda n: linecache.getline("data", 1).strip(),
            "library's class": lambda n: library.Reader().get("data"),
            "library's module": lambda n: library.through_module("data"),
            "compiled code": lambda n: library.natively("data"),
            "initializer": lambda n: LOADED,
        }
        with bagflow.Executor(name=NAME, max_workers=1, max_tasks_per_child=2, initializer=initialize) as pool:
            results = {}
            for key in sys.argv[1:] or ways:
                pool.submit(ways[key], 0).exception()
                results[key] = pool.submit(ways[key], 1).result()
            show(results)
    """)
    study.write("first", "old")
    study.write("data", "old")
    is_mirrored = request.node.callspec.id == "mirrored"
    ways = ("failure", "linecache", "compiled code", "initializer") if is_mirrored else ()
    study.run(*ways)
    study.write("data", "new")
    assert study.run(*ways) == study.results.keys() - {"initializer"}, study.stderr
    assert "reused 2 earlier" in study.stderr
    study.write("first", "new")
    assert study.run("initializer") == {"initializer"}


def test_the_variables_that_a_call_may_read_count(study):
    study.install("compiled", {"__init__.py": "", "core.so": "getenv\0THREADS\0"})
    study.write_script("""
        import compiled, subprocess
        calls = {
            "plain": stamp,
            "package": lambda: (compiled.__name__, stamp()),
            "named": lambda: (os.getenv("SLURM_ARRAY_TASK_ID"), stamp()),
            "child": lambda: (subprocess.getoutput("echo $MODE"), stamp()),
        }
        with bagflow.Executor(name=NAME, max_workers=1) as pool:
            show({key: pool.submit(call).result() for key, call in calls.items()})
    """)
    study.run()
    assert study.run(MODE="fast", TMUX_PANE="2") == {"child"}
    assert study.results["child"][0] == "fast"
    assert study.run(MODE="fast", SLURM_ARRAY_TASK_ID="7") == {"named", "child"}
    assert "package" in study.run(MODE="fast", SLURM_ARRAY_TASK_ID="7", THREADS="2")


def test_code_that_a_call_reaches_unseen_counts(study):
    study.install("base", {"__init__.py": "VALUE = 1"})
    study.install("undeclared", {"__init__.py": "import base\ndef value(): return base.VALUE"})
    study.install("loader", {"__init__.py": "from pkgutil import resolve_name as load"})
    study.write("helpers.py", "def named(): return 0\ndef looked_up(): return 1\n")
    study.write("elsewhere/site-packages/only_there.py", "")
    study.write("env.sh", "export PYTHONPATH=$PYTHONPATH:$PWD/elsewhere/site-packages")
    study.write_script("""
        import base, helpers, loader, undeclared
        def on_agents():
            import only_there
            return stamp()
        calls = {
            "names the package": lambda: base.VALUE,
            "undeclared": lambda: undeclared.value(),
            "names the module": helpers.named,
            "by text": lambda: loader.load("helpers:looked_up")(),
            "on agents": on_agents,
            "plain": stamp,
        }
        with bagflow.Executor(name=NAME, max_workers=1, max_tasks_per_child=2, setup=". ./env.sh") as pool:
            show({key: pool.submit(call).result() for key, call in calls.items()})
    """)
    study.run()
    study.install("base", {"__init__.py": "VALUE = 22"}, version="2")
    study.edit("helpers.py", "return 1", "return 2")
    assert study.run() >= {"names the package", "undeclared", "by text", "on agents"}, study.stderr
    assert "only agents have the package only_there" in study.stderr
    study.write("env.sh", "export PYTHONPATH=$PYTHONPATH:$PWD/elsewhere/site-packages MODE=fast")
    study.run()
    assert "since a file of the setup line changed" in study.stderr


def test_a_file_that_each_call_overwrites_in_turn_is_written_again(study):
    study.write_script("""
        from pathlib import Path
        def overwrite(path, n):
            Path(path).write_text(str(n))
            return stamp()
        with bagflow.Executor(name=NAME, max_workers=1) as pool:
            in_turn = [pool.submit(overwrite, "handed", n).result() and Path("handed").read_text() for n in range(3)]
            show({"in turn": in_turn})
    """)
    study.run()
    study.run()
    assert study.results == {"in turn": ["0", "1", "2"]}
