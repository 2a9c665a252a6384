"""What a call prints and logs arrives while it runs."""

import contextvars
import logging
import subprocess
import sys

import bagflow
from bagflow.executor.output import CallOutput
from support.harness import wait_until


def test_a_long_call_is_seen_as_it_runs_in_order_and_once(standing_mesh, scripts, tmp_path):
    source = """
        import ctypes, logging, os, sys, time
        import bagflow

        logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="log %(message)s")

        def talk(go):
            print("one")
            logging.info("two")
            ctypes.CDLL(None).puts(b"three")
            while not os.path.exists(go):
                time.sleep(0.02)
            print(*range(50_000), sep="\\n")
            logging.info("last")

        with bagflow.Executor() as pool:
            print(pool._manager.first.bag.spec.id, flush=True)
            pool.submit(talk, sys.argv[1]).result()
            print("done")
        """
    script = scripts.spawn(standing_mesh, source, str(tmp_path / "go"), env={"PYTHONUNBUFFERED": ""})
    bag = script.stdout.readline().strip()
    assert [script.stdout.readline() for _ in range(3)] == ["one\n", "log two\n", "three\n"]
    command = [sys.executable, "-m", "bagflow", "output", "--follow", bag, "1"]
    environment = standing_mesh.env | {"BAGFLOW_CONNECT": standing_mesh.agents[-1].address}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as follower:
        try:
            assert [follower.stdout.readline() for _ in range(2)] == ["one\n", "three\n"]
        finally:
            (tmp_path / "go").touch()
        numbers = [str(number) for number in range(50_000)]
        assert script.stdout.read().splitlines() == [*numbers, "log last", "done"]
        assert follower.stdout.read().splitlines() == numbers
    with bagflow.Client(standing_mesh.address, key_file=standing_mesh.key_file) as client:
        assert client.bag(bag).output(1, stderr=True) == b"INFO:root:two\nINFO:root:last\n"


def test_a_call_that_crashes_or_is_tried_again_repeats_nothing(connect, capsys, caplog, gate, tmp_path):
    hold = gate.hold

    def flaky():
        import os

        print("loading")
        hold("flaky")
        if not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            os._exit(1)
        print("loaded")
        logging.getLogger("flaky").warning("at last")

    with connect(attempts=2) as pool:
        future = pool.submit(flaky)
        try:
            wait_until(lambda: capsys.readouterr().out == "loading\n")
        finally:
            gate.open()
        future.result()
    assert capsys.readouterr().out == "loaded\n"
    assert caplog.messages == ["at last"]


async def test_parts_may_be_repeated_split_or_replaced(capsys):
    async def whole(*parts):
        for part in parts:
            yield part

    output = CallOutput(contextvars.copy_context())
    for offset, part in ((0, b"a\n\xc3"), (0, b"a\n\xc3"), (3, b"\xa9\n"), (3, b"\xa9\n"), (5, b"first try\n")):
        output.show_part(offset, part, 0, b"")
    await output.show_rest(whole(b"a", b"\n\xc3\xa9\nsec", b"ond\n"), whole())
    assert capsys.readouterr().out == "a\né\nfirst try\nsecond\n"
