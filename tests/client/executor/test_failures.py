"""Whatever goes wrong with a call, it fails that call's future and no other."""

import ctypes
import dataclasses
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures.process import BrokenProcessPool

import pytest

import bagflow
from support.harness import is_running, wait_until


def shown(error):
    return "".join(traceback.format_exception(error))


def test_an_exception_keeps_its_type_and_shows_the_remote_traceback(pool):
    def deep_inside():
        raise KeyError("absent")

    error = pool.submit(lambda: deep_inside()).exception()
    assert (type(error), error.args) == (KeyError, ("absent",))
    assert "in deep_inside" in shown(error) and "on agent a" in shown(error)
    assert pool.submit(open, "/no/such").exception().filename == "/no/such"


def test_exits_interrupts_and_crashes_each_fail_one_future(pool):
    def interrupt():
        raise KeyboardInterrupt

    calls = [(sys.exit, 3), (os._exit, 1), (interrupt,), (ctypes.string_at, 0)]
    bad, good = [], []
    for call in calls:
        good += [pool.submit(abs, -number) for number in range(200)]
        bad.append(pool.submit(*call))
    exited, died, interrupted, crashed = (future.exception() for future in bad)
    assert (type(exited), exited.code, type(interrupted)) == (SystemExit, 3, KeyboardInterrupt)
    assert isinstance(died, bagflow.Error) and "status 1" in str(died)
    assert isinstance(crashed, bagflow.Error) and "signal 11" in str(crashed)
    assert [future.result() for future in good] == [*range(200)] * len(calls)


def test_exceptions_that_pickle_badly_keep_their_type(pool):
    class TwoArguments(Exception):
        def __init__(self, code, reason):
            super().__init__(f"{code}: {reason}")
            self.code = code
            self.lock = threading.Lock()

    class Decorating(Exception):
        def __init__(self, name):
            super().__init__(f"no such thing as {name}")

    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    def throw(kind, *arguments):
        raise kind(*arguments)

    error = pool.submit(throw, TwoArguments, 7, "why").exception()
    assert (type(error), str(error), error.code) == (TwoArguments, "7: why", 7)
    assert "in throw" in shown(error)
    assert str(pool.submit(throw, Decorating, "x").exception()) == "no such thing as x"
    assert pool.submit(throw, Frozen, 3).exception().code == 3


def test_an_exception_that_cannot_travel_is_described(pool):
    def throw():
        raise LookupError(threading.Lock())

    error = pool.submit(throw).exception()
    assert isinstance(error, bagflow.Error) and str(error).startswith("LookupError: <unlocked")
    assert "in throw" in shown(error)


def test_what_cannot_be_pickled_or_unpickled_fails_its_own_future(pool):
    class Trap:
        def __reduce__(self):
            return int, ("not a number",)

    assert isinstance(pool.submit(id, threading.Lock()).exception(), TypeError)
    assert isinstance(pool.submit(threading.Lock).exception(), TypeError)
    for future in (pool.submit(id, Trap()), pool.submit(Trap)):
        assert isinstance(future.exception(), ValueError) and isinstance(future.exception(), BrokenProcessPool)
    assert isinstance(pool.submit(os._exit, 1).exception(), BrokenProcessPool)
    assert pool.submit(abs, -1).result() == 1


def test_a_time_out_ends_the_calls_whole_tree_and_keeps_its_output(connect, capsys):
    def hang():
        print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
        time.sleep(600)

    with connect(timeout=2) as pool:
        futures = [pool.submit(hang), *(pool.submit(abs, -number) for number in range(50))]
    error = futures[0].exception()
    assert isinstance(error, TimeoutError) and isinstance(error, bagflow.Error)
    assert [future.result() for future in futures[1:]] == list(range(50))
    assert not is_running(int(capsys.readouterr().out))


def test_attempts_repeat_a_failing_call(connect, tmp_path):
    def third_time_lucky():
        with open(tmp_path / "tries", "a") as file:
            file.write("x")
        if (tries := len((tmp_path / "tries").read_text())) == 1:
            os._exit(1)
        return 1 / (tries - 2)

    with connect(attempts=3) as pool:
        assert pool.submit(third_time_lucky).result() == 1


def test_a_call_may_fork_or_close_its_streams(connect):
    with connect() as pool:
        assert pool.submit(os.fork).result() > 0
        assert pool.submit(lambda: (sys.stdout.close(), os.close(2))).result() == (None, None)
        assert list(pool.map(abs, range(20))) == list(range(20))


def test_what_a_call_prints_comes_back_before_its_result(pool, capsys):
    def chatter():
        print("from Python: é")
        print("a warning", file=sys.stderr, end="")
        subprocess.run(["echo", "from a child"], check=True)
        ctypes.CDLL(None).printf(b"from C")

    pool.submit(chatter).result()
    assert capsys.readouterr() == ("from Python: é\nfrom a child\nfrom C", "a warning")
    pool.submit(print, "é" * 1_500_000).result()
    assert capsys.readouterr().out == "é" * 1_500_000 + "\n"
    pool.submit(lambda: (print("last words"), os._exit(1))).exception()
    assert capsys.readouterr().out == "last words\n"
    list(pool.map(print, range(500)))
    assert sorted(map(int, capsys.readouterr().out.split())) == list(range(500))


def test_calls_that_no_agent_can_run_wait_with_a_warning(connect, caplog):
    pool = connect(cores=64)
    future = pool.submit(abs, 1)
    wait_until(lambda: "64" in caplog.text)
    pool.shutdown(cancel_futures=True)
    assert future.cancelled()


def test_a_call_survives_the_death_of_its_agent_and_keeper(mesh, gate):
    first = mesh.start()
    with bagflow.Executor(mesh.address, key_file=mesh.key_file) as pool:
        try:
            shared = bytes(200_000)
            hold = gate.hold
            future = pool.submit(lambda data: (hold("call"), len(data)), shared)
            ((_, _, pid),) = wait_until(gate.started)
            second = mesh.start()
            wait_until(lambda: [row["copies"] for row in mesh.json("status")] == [[second.name]])
            wait_until(lambda: second.address in pool._manager._session._fallbacks)
            first.kill()
            wait_until(lambda: not is_running(int(pid)), "the worker to die with its agent")
        finally:
            gate.open()
        assert future.result() == ("call", 200_000)
        assert pool.submit(len, shared).result() == 200_000
    assert sorted(agent for _, agent, _ in gate.started()) == [first.name, second.name]


@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_calls_end_with_their_client(standing_mesh, scripts, signal_name):
    client = scripts.spawn(
        standing_mesh,
        """
        import os, pathlib, signal, time, bagflow
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def hang():
            pathlib.Path(f"{os.getpid()}.pid").touch()
            time.sleep(600)
        with bagflow.Executor() as pool:
            pool.submit(hang)
        """,
    )
    (path,) = wait_until(lambda: list(scripts.directory.glob("*.pid")))
    client.send_signal(signal.Signals[signal_name])
    wait_until(lambda: client.poll() is not None and not is_running(int(path.stem)))
