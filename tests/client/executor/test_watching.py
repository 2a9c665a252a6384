"""What a call prints and logs arrives while it runs."""

import contextvars
import json
import logging
import subprocess
import sys

import pytest

import bagflow
from bagflow.executor.output import CallOutput
from bagflow_common.calls.log_records import MARK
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


async def whole(*parts):
    for part in parts:
        yield part


async def test_parts_may_be_repeated_split_or_replaced(capsys):
    output = CallOutput(contextvars.copy_context())
    for offset, part in ((0, b"a\n\xc3"), (0, b"a\n\xc3"), (3, b"\xa9\n"), (3, b"\xa9\n"), (5, b"first try\n")):
        output.show_part(offset, part, 0, b"")
    await output.show_rest(whole(b"a", b"\n\xc3\xa9\nsec", b"ond\n"), whole())
    assert capsys.readouterr().out == "a\né\nfirst try\nsecond\n"


@pytest.mark.parametrize("is_live", [True, False])
async def test_a_log_record_waits_for_what_was_printed_before_it(capsys, monkeypatch, is_live):
    monkeypatch.setattr(logging.getLogger("talk"), "handlers", [logging.StreamHandler(sys.stdout)])
    record = (MARK + json.dumps(["talk", {"msg": "logged", "levelno": logging.INFO}, 6]) + "\nwarned\n").encode()
    output = CallOutput(contextvars.copy_context())
    if is_live:
        output.show_part(0, b"1\n", 0, record)
        assert capsys.readouterr() == ("1\n", "")
    await output.show_rest(whole(b"1\n", b"2\n", b"3\n4\n"), whole(record))
    assert capsys.readouterr() == ("1\n" * (not is_live) + "2\n3\nlogged\n4\n", "warned\n")
