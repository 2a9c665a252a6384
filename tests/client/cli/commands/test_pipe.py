"""`--pipe` with no mesh, and on agents that do not share the user's directory."""

import contextlib
import gzip
import json
import random
import shutil
import signal
import socket
import subprocess

import pytest

import bagflow
from support.harness import PATIENCE_S, Mesh, wait_until
from support.isolation import require
from support.machines import start_away

MIB = 2**20
LINES = b"".join(b"%d\n" % number for number in range(450_000))
NOISE = random.Random(2).randbytes(5 * MIB)


def pipe(mesh, data, *arguments, command="run", **keywords):
    return mesh.run(command, "--pipe", *arguments, input=data, text=False, **keywords)


def stored_bytes(mesh):
    total = 0
    for path in mesh.root.glob("*.state/**/*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size if not path.name.startswith("ledger") else 0
    return total


@pytest.fixture(scope="module")
def away(tmp_path_factory):
    with contextlib.closing(Mesh(tmp_path_factory.mktemp("away"))) as mesh:
        start_away(mesh, 2)
        yield mesh


@pytest.fixture
def gate():
    """Tasks wait at this socket until it is closed. A file would not do, since a mirror never sees it change."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def address_of(server):
    return f"/dev/tcp/127.0.0.1/{server.getsockname()[1]}"


def waiting_at(gate):
    return f"read 2> /dev/null < {address_of(gate)} || true"


def test_output_is_gnu_parallels(mesh):
    require(shutil.which("parallel"), "GNU parallel is not installed")
    # `wc` pads its numbers otherwise if its input is a file, and `head` leaves most of a block unread.
    arguments = ["-k", "--header", ":", "echo {#}; if [ {#} = 2 ]; then head -2; else wc; fi"]
    theirs = subprocess.run(["parallel", "--will-cite", "--pipe", *arguments], input=LINES, capture_output=True)
    assert pipe(mesh, LINES, *arguments).stdout == theirs.stdout != b""


def test_large_binary_output_comes_back_whole_and_is_not_stored(away):
    before = stored_bytes(away)
    ran = pipe(away, NOISE, "-k", "--recend", "", "--block", "1500k", "tee /dev/stderr | gzip -1")
    assert gzip.decompress(ran.stdout) == NOISE and ran.stderr.endswith(NOISE)
    assert stored_bytes(away) < before + MIB
    assert "use --name to keep it" in away.run("output", "last", status=None).stderr


def test_endless_input_waits_for_the_tasks_and_ends_with_its_reader(away, gate):
    with subprocess.Popen(["yes", "x" * 99], stdout=subprocess.PIPE) as producer:
        line = f"cat; [ {{#}} = 1 ] || {waiting_at(gate)}"
        run = away.spawn("run", "--pipe", "-k", line, stdin=producer.stdout)
        producer.stdout.close()
        assert run.stdout.readline() == "x" * 99 + "\n"
        for _ in range(10_000):
            run.stdout.readline()
        assert away.json("status", "last")[0]["total"] < 20
        run.stdout.close()
        gate.close()
        assert run.wait(PATIENCE_S) == 128 + signal.SIGPIPE and "Traceback" not in run.stderr.read()
        assert producer.wait(PATIENCE_S) == -signal.SIGPIPE
    assert away.json("status", "last")[0]["state"] == "cancelled"


def test_ctrl_c_cancels_while_the_input_is_silent(away):
    run = away.spawn("run", "--pipe", "-N1", "--line-buffer", "cat; sleep 1000", stdin=subprocess.PIPE)
    print("first", file=run.stdin, flush=True)
    assert run.stdout.readline() == "first\n"
    run.send_signal(signal.SIGINT)
    assert run.wait(PATIENCE_S) == 128 + signal.SIGINT
    assert away.json("status", "last")[0]["state"] == "cancelled"


def test_a_name_reruns_only_the_changed_block(away):
    arguments = ["--name", "sums", "-k", "--block", "200k", "cksum"]
    data = LINES[:900_000]
    first = pipe(away, data, *arguments).stdout.splitlines()
    second = pipe(away, data.replace(b"\n50000\n", b"\n5ooo0\n"), *arguments)
    assert b"reused 4 earlier results; 1 to run" in second.stderr
    assert [old == new for old, new in zip(first, second.stdout.splitlines(), strict=True)] == [1, 0, 1, 1, 1]


@pytest.mark.parametrize("command", ["run", "submit"])
def test_a_retry_has_the_failed_block(away, command):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        line = f"[ {{#}} != 2 ] || true < {address_of(server)} && cat"
        pipe(away, LINES, line, command=command, status=int(command == "run"))
        away.run("wait", "last", status=1)
        server.listen()
        away.run("retry", "last")
        away.run("wait", "last")
    block = away.run("output", "last", 2, text=False).stdout
    assert block == LINES[LINES.rindex(b"\n", 0, MIB) + 1 :][: len(block)] and len(block) > MIB - 10
    if command == "submit":
        assert away.run("output", "last", text=False).stdout == LINES


def test_python_gives_blocks_to_private_tasks_with_attempts(away, monkeypatch):
    monkeypatch.chdir(away.cwd)
    monkeypatch.setenv("XDG_STATE_HOME", away.env["XDG_STATE_HOME"])
    line, printed = "tee part{#}; [ $BAGFLOW_ATTEMPT = 2 ]", []
    with bagflow.Client(away.address, key_file=away.key_file) as client:
        client.run(line, pipe=LINES, attempts=2, output="part{#}", keep_order=True, on_stdout=printed.append)
        assert b"".join(printed) == LINES == b"".join(path.read_bytes() for path in sorted(away.cwd.glob("part?")))
        bag = client.submit(["wc", "-l"], pipe=[b"a\nb", b"\nc\n"], max_replace_args=2)
        assert bag.wait().succeeded == 2 and bag.output() == b"2\n1\n"


def test_a_killed_client_leaves_nothing_waiting(away):
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as producer:
        run = away.spawn("run", "--pipe", "cat", stdin=producer.stdout)
        producer.stdout.close()
        run.stdout.readline()
        run.kill()
    wait_until(lambda: json.loads(away.run("status", "--json", "last").stdout)["state"] == "incomplete")
    wait_until(lambda: not any(peer["running"] for peer in away.json("peers")), "free slots")


def test_each_line_comes_once_although_the_keeper_dies(mesh, gate):
    keeper, *_ = start_away(mesh, 3)
    (source := mesh.root / "lines").write_bytes(LINES)
    line = f"cat; {waiting_at(gate)}"
    with source.open("rb") as stdin:
        run = mesh.spawn("run", "--pipe", "-k", "--line-buffer", "--block", "300k", line, stdin=stdin, text=False)
    first = run.stdout.readline()
    keeper.kill()
    gate.close()
    assert first + run.stdout.read() == LINES and run.wait(PATIENCE_S) == 0
