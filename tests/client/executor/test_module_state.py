"""Calls see the script's modules, and what multiprocessing shares, as they would under a fork."""

CONFIG = """
    import contextvars, dataclasses, enum, functools, random, sqlite3, threading

    LR = 1
    MODE = contextvars.ContextVar("mode", default="fast")
    OPTIONS = {"depth": 1}
    MISSING = object()
    UNUSED = "only for the script"
    LOCK = threading.Lock()
    MEMORY = sqlite3.connect(":memory:")
    RNG = random.Random()
    SEEDED = random.Random(1)
    database = lazy = table = None

    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass
    class Model:
        width: int
        scale = 1

        def size(self):
            return self.width * self.scale * LR

    class Store:
        def __init__(self):
            self.connection, self.limit = sqlite3.connect(":memory:"), 1

    STORE = Store()

    def base():
        return 1

    def depth(options=OPTIONS):
        return options["depth"]

    def connection():
        global lazy
        if lazy is None:
            lazy = sqlite3.connect(":memory:")
        return lazy

    def load(value):
        global table
        table = value
    """
HELPER = """
    import functools
    import config
    from config import MISSING, OPTIONS

    @functools.lru_cache
    def cached(key):
        return config.LR

    def everything():
        return config.LR, OPTIONS["depth"], config.depth(), config.base(), OPTIONS is config.OPTIONS

    def is_missing(name):
        return OPTIONS.get(name) is MISSING

    def by_name(name):
        return getattr(config, name)
    """


def test_calls_see_what_the_script_has_changed_in_its_modules(standing_mesh, scripts):
    scripts.write("config.py", CONFIG)
    scripts.write("helper.py", HELPER)
    scripts.write("late.py", "from config import LR")
    source = """
        import functools, pickle, sqlite3
        from unittest import mock
        import bagflow, config, helper
        from config import MISSING, OPTIONS

        def inner_import():
            from config import LR
            return LR

        def late_import():
            import late
            return late.LR

        def resources():
            with config.LOCK:
                connections = config.MEMORY, config.connection(), config.STORE.connection
                return [each.execute("select 1").fetchone()[0] for each in connections], config.STORE.limit

        with bagflow.Executor(max_workers=2) as pool:
            def same(function, *arguments):
                here, there = function(*arguments), pool.submit(function, *arguments).result()
                assert here == there, (function, here, there)

            config.LR = 3
            assert pool.submit(late_import).result() == 3
            futures = []
            for config.LR in (4, 5, 6):
                OPTIONS["depth"] = -config.LR
                futures.append(pool.submit(helper.everything))
            assert [future.result() for future in futures] == [(n, -n, -n, 1, True) for n in (4, 5, 6)]
            config.Model.scale = 10
            OPTIONS["gap"] = MISSING
            config.STORE.limit = 7
            config.connection()
            config.MODE.set("exact")
            same(lambda: config.MODE.get())
            same(inner_import)
            same(lambda: config.LR)
            same(helper.cached, 1)
            same(helper.by_name, "LR")
            same(helper.is_missing, "gap")
            same(lambda: OPTIONS is config.OPTIONS and MISSING is config.MISSING)
            same(config.Model(2).size)
            same(lambda model, colour: (model.size(), colour), config.Model(2), config.Colour.RED)
            same(lambda module: module.LR, config)
            same(resources)
            config.LR = 8
            assert list(pool.map(config.Model.size, [config.Model(1), config.Model(2)])) == [80, 160]
            base = config.base
            with mock.patch.object(config, "base", functools.wraps(base)(lambda: base() + 1)):
                same(helper.everything)
            same(helper.everything)

            config.database = sqlite3.connect(":memory:")
            error = pool.submit(lambda: config.database.execute("select 1")).exception()
            assert isinstance(error, pickle.PicklingError) and "config.database" in str(error), error
            assert b"only for the script" not in pool._manager.packer.pack(helper.everything, (), {})[0]

        config.SEEDED.seed(5)
        with bagflow.Executor(initializer=config.load, initargs=[9], max_tasks_per_child=1) as pool:
            seen = list(pool.map(lambda _: (config.table, config.SEEDED.random(), config.RNG.random()), range(2)))
        assert seen[0][:2] == seen[1][:2] == (9, config.SEEDED.random()) and seen[0] != seen[1], seen
        """
    scripts.run(standing_mesh, source)


def test_calls_see_what_the_script_has_set_in_libraries(standing_mesh, scripts, tmp_path):
    library = tmp_path / "site-packages"
    library.mkdir()
    (library / "precise.py").write_text(
        "class Context:\n    digits = 15\n"
        "context, limits, _mode = Context(), {'time': 1, 'size': 1}, 'fast'\n"
        "def set_mode(mode):\n    global _mode\n    _mode = mode\n"
        "def describe():\n    return context.digits, limits, _mode\n"
    )
    source = f"""
        import csv, functools, string, sys
        sys.path.append({str(library)!r})
        import bagflow, numpy, precise
        from precise import context

        context.digits = 50
        precise.limits["time"] = 2
        precise.set_mode("exact")
        string.digits = "01"
        csv.field_size_limit(5)
        numpy.set_printoptions(precision=2)
        with bagflow.Executor(max_workers=1) as pool:
            print(pool.submit(functools.partial(precise.describe)).result())
            print(pool.submit(lambda: (string.digits, csv.field_size_limit(), str(numpy.ones(1) / 3))).result())
            context.digits = 60
            print(pool.submit(precise.describe).result()[0])
        """
    assert scripts.run(standing_mesh, source) == "(50, {'time': 2, 'size': 1}, 'exact')\n('01', 5, '[0.33]')\n60\n"


def test_calls_use_a_librarys_own_objects_and_see_what_its_setters_set(standing_mesh, scripts, tmp_path):
    library = """
        import contextlib, sys, threading, types

        class Context:
            digits = 15

            @contextlib.contextmanager
            def using(self, digits):
                self.digits = digits
                yield

        context, limits, _local = Context(), {"time": 1}, threading.local()

        def set_range(low, high):
            _local.range = low, high

        def get_range():
            return getattr(_local, "range", (0, 1))

        sys.modules[__name__].__class__ = type("Callable", (types.ModuleType,), {})
        """
    scripts.write("../site-packages/precise.py", library)
    source = f"""
        import locale, sys
        sys.path.append({str(tmp_path / "site-packages")!r})
        import bagflow, precise
        from precise import context, limits

        def configure():
            limits["size"] = 3
            with context.using(30):
                return precise.context.digits, precise.limits

        limits["time"] = 2
        locale.setlocale(locale.LC_ALL, "C")
        with bagflow.Executor(max_workers=1) as pool:
            assert pool.submit(configure).result() == (30, dict(time=2, size=3))
            assert pool.submit(locale.getencoding).result() == locale.getencoding()
            for high in (5, 6, 1):
                precise.set_range(0, high)
                assert pool.submit(precise.get_range).result() == (0, high)
        """
    scripts.run(standing_mesh, source)


def test_calls_see_what_the_script_has_done_to_a_global_that_cannot_be_pickled(standing_mesh, scripts):
    held = """
        import sqlite3

        DATABASE, FILE = sqlite3.connect(":memory:"), open(__file__, "rb")
        DATABASE.execute("create table seen(number)")
        FRESH, USED = ((number for number in range(5)) for _ in range(2))

        def look():
            return DATABASE.execute("select count(*) from seen").fetchone()[0], FILE.tell()
        """
    scripts.write("held.py", held)
    source = """
        import pickle, bagflow, held

        next(held.USED)
        with bagflow.Executor(max_workers=1) as pool:
            for count in (1, 2):
                held.DATABASE.execute("insert into seen values (1)")
                held.FILE.read(1)
                assert pool.submit(held.look).result() == (count, count)
            assert pool.submit(lambda: next(held.FRESH)).result() == 0
            assert isinstance(pool.submit(lambda: next(held.USED)).exception(), pickle.PicklingError)
        """
    scripts.run(standing_mesh, source)


def test_calls_share_what_multiprocessing_shares(mesh, scripts):
    scripts.write("shared.py", "import multiprocessing\ntotal = multiprocessing.Value('i', 0)")
    source = """
        import mmap, multiprocessing, pickle, threading
        from multiprocessing import shared_memory
        import bagflow, numpy, shared

        counter, raw = multiprocessing.Value("i", 0), multiprocessing.RawArray("d", 4)
        view = numpy.frombuffer(raw)
        barrier, done, guard = multiprocessing.Barrier(2), multiprocessing.Event(), threading.Lock()
        segment = shared_memory.SharedMemory(create=True, size=16)
        cells = numpy.ndarray(2, "i8", segment.buf)
        log = open("log", "a")

        def start(*given):
            global queue, lock
            queue, lock = given

        def work(number):
            assert multiprocessing.parent_process() and multiprocessing.current_process().name != "MainProcess"
            barrier.wait(60)
            for _ in range(100):
                with counter.get_lock(), guard:
                    counter.value += 1
                with lock:
                    shared.total.value += 1
            raw[number], view[2 + number], cells[number] = 1, 2, 3
            shared_memory.SharedMemory(segment.name).close()
            print(number, file=log)
            queue.put(number)
            done.set()

        numbers = multiprocessing.Queue()
        with bagflow.Executor(2, initializer=start, initargs=(numbers, multiprocessing.Lock())) as pool:
            list(pool.map(work, range(2)))
            anonymous = numpy.frombuffer(mmap.mmap(-1, 8))
            assert isinstance(pool.submit(lambda: anonymous.fill(1)).exception(), pickle.PicklingError)
        print(counter.value, shared.total.value, list(raw), cells, done.is_set())
        print(sorted(numbers.get(timeout=60) for _ in range(2)), sorted(open("log").read().split()))
        shared_memory.SharedMemory(segment.name).close()
        del cells
        segment.unlink()
        """
    assert scripts.run(mesh, source) == "200 200 [1.0, 1.0, 2.0, 2.0] [3 3] True\n[0, 1] ['0', '1']\n"


def test_a_workers_import_does_not_repeat_what_the_clients_wrote(standing_mesh, scripts):
    report = """
        import pathlib

        pathlib.Path("table.csv").write_text("header\\n")
        LOG = open("run.log", "w", buffering=1)
        print("began", file=LOG)

        def note(text):
            print(text, file=LOG)
        """
    scripts.write("report.py", report)
    source = """
        import bagflow, report

        with open("table.csv", "a") as table:
            table.write("row\\n")
        report.note("script")
        with bagflow.Executor() as pool:
            pool.submit(report.note, "call").result()
        print(open("table.csv").read().split(), open("run.log").read().split())
        """
    assert scripts.run(standing_mesh, source) == "['header', 'row'] ['began', 'script', 'call']\n"
