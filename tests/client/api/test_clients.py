"""`Client` and `AsyncClient`."""

import asyncio
import concurrent.futures
import datetime
import inspect
import itertools
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import bagflow
from support.harness import free_port, is_running, wait_until


@pytest.fixture
def where(standing_mesh, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"connect": standing_mesh.address, "key_file": standing_mesh.key_file}


@pytest.fixture
def client(where):
    with bagflow.Client(**where) as client:
        yield client


def run_script(mesh, script):
    command = [sys.executable, "-W", "error", "-c", inspect.cleandoc(script)]
    ran = subprocess.run(command, env=mesh.env, cwd=mesh.cwd, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
    return ran.stdout


def test_submit_wait_and_look(client):
    Path("a.txt").write_text("text")
    bag = client.submit(["gzip", "-k", "{}"], values=[Path("a.txt"), "absent"], name="zip", attempts=2)
    status = bag.wait()
    assert (status.bag, status.name, status.state, status.succeeded) == (bag.id, "zip", "finished", 1)
    (failed,) = [result for result in client.bag("zip").results() if result.state != "succeeded"]
    assert (failed.task, failed.values, failed.exit_code, failed.attempt) == (2, {"1": "absent"}, 1, 2)
    assert b"absent" in bag.output(2, stderr=True)
    assert bag.status() in client.status()

    Path("absent").touch()
    bag.retry(timeout=datetime.timedelta(minutes=1))
    assert bag.wait().succeeded == 2
    bag.forget()
    with pytest.raises(bagflow.NotFoundError):
        client.bag("zip")


@pytest.mark.parametrize(
    ("command", "values", "options", "printed"),
    [
        ("echo {rate} $A", [{"rate": 0.5}, {"rate": 2}], {"env": {"A": 1}}, b"0.5 1\n2 1\n"),
        (["echo", 7, "{2}{1}"], ((n, b"x") for n in range(2)), {"memory": 1024}, b"7 x0\n7 x1\n"),
        (None, ["echo a", "echo b"], {}, b"a\nb\n"),
        (["echo", "alone"], None, {}, b"alone\n"),
        ("echo", [], {}, b""),
    ],
)
def test_forms_of_commands_and_values(client, command, values, options, printed):
    bag = client.submit(command, values, **options)
    assert bag.wait().state == "finished"
    assert bag.output() == b"".join(bag.stream_output()) == printed


def test_fetch_into_a_directory(client):
    bag = client.submit("echo {} > {}.out", ["a"], output="{}.out")
    bag.wait()
    assert bag.fetch("results") == [Path("results/a.out")]
    assert Path("results/a.out").read_text() == "a\n"


def test_run_passes_on_output_and_progress_and_groups_failures(client):
    printed, complaints, reports = [], [], []
    summary = client.run(
        "echo out; echo err >&2; touch {}.done; exit {}",
        [0, 3, "03"],
        on_stdout=printed.append,
        on_stderr=complaints.append,
        on_progress=reports.append,
        keep_order=True,
        tag=lambda values: values[0] + b": ",
    )
    assert b"".join(printed) == b"0: out\n3: out\n03: out\n"
    assert b"".join(complaints) == b"0: err\n3: err\n03: err\n"
    assert [(group.cause, group.first_tasks) for group in summary.failures] == [("exit status 3", [2, 3])]
    assert (summary.status.succeeded, summary.error, reports[-1].status) == (1, None, summary.status)
    assert Path("0.done").exists()


def test_run_finishes_the_tasks_before_a_bad_value_and_then_raises(client):
    def values():
        yield "good"
        wait_until(lambda: printed)
        yield object()

    printed = []
    with pytest.raises(bagflow.InputError, match="item 2"):
        client.run(["echo"], values(), on_stdout=printed.append)
    assert printed == [b"good\n"]


def test_a_callback_that_uses_its_client_is_refused_rather_than_stuck(client):
    with pytest.raises(bagflow.Error, match="callback"):
        client.run("true", on_progress=lambda progress: client.peers())


def test_a_callback_that_exits_cancels_its_bag_and_leaves_the_client_working(client):
    with pytest.raises(SystemExit):
        client.run("sleep 600", name="exited", on_progress=lambda progress: sys.exit(3))
    assert client.bag("exited").status().state == "cancelled"


def test_an_error_of_on_progress_is_raised_even_if_no_news_caused_the_call(client):
    def on_progress(progress):
        if progress.obstacles and next(calls) == 0:
            raise ZeroDivisionError

    calls = itertools.count()
    bag = client.submit("true", require={"site": "moon"})
    with pytest.raises(ZeroDivisionError):
        bag.wait(60, on_progress=on_progress)
    bag.forget()


def test_ctrl_c_cancels_the_bag_of_a_run(standing_mesh, client):
    script = f"""
        import bagflow
        with bagflow.Client({standing_mesh.address!r}) as client:
            client.run("touch started; sleep 600", name="interrupted")
        """
    command = [sys.executable, "-c", inspect.cleandoc(script)]
    with subprocess.Popen(command, env=standing_mesh.env, stderr=subprocess.DEVNULL) as program:
        wait_until(Path("started").exists)
        program.send_signal(signal.SIGINT)
    assert client.bag("interrupted").status().state == "cancelled"


def test_a_command_line_is_parsed_and_previewed_and_its_bag_is_read_by_task(client):
    Path("sweep.csv").write_text("rate\n1\n2\n")

    def parsed():
        return bagflow.parse_arguments(["echo {rate} | tee {rate}.txt"], csv_files=["sweep.csv"])

    assert list(client.dry_run(*parsed(), name="parsed")) == [b"echo 1 | tee 1.txt", b"echo 2 | tee 2.txt"]
    assert list(client.dry_run(*parsed())) == list(bagflow.shell_lines(*parsed()))
    bag = client.submit(*parsed(), name="parsed")
    bag.wait()
    assert list(client.dry_run(*parsed(), name="parsed")) == []
    assert bag.columns == ["rate"]
    assert list(bag.output_by_task()) == [(1, b""), (1, b"1\n"), (2, b""), (2, b"2\n")]
    assert [timing.task for timing in bag.trace() if timing.started <= timing.finished] == [1, 2]
    assert bag.status() in client.overview().bags
    assert client.forget("parsed") == [(bag.id, "parsed")]
    with pytest.raises(bagflow.InputError, match="backwards"):
        bagflow.parse_arguments(["echo"], ranges=["2-1"])
    with pytest.raises(bagflow.InputError, match="are lists"):
        bagflow.parse_arguments("echo ::: a")


def test_a_wait_can_time_out_and_a_large_bag_comes_in_pages(client):
    bag = client.submit("true", range(20_000), cores=64)
    with pytest.raises(bagflow.WaitTimeoutError, match="20,000 unfinished"):
        bag.wait(timeout=0.05)
    with pytest.raises(bagflow.WaitTimeoutError):
        bag.wait(timeout="0.05s")
    assert bag.cancel(2).cancelled == 1
    assert bag.cancel().state == "cancelled"
    assert [result.values["1"] for result in bag.results()] == [str(number) for number in range(20_000)]
    assert next(bag.results()).started is None


def test_a_generator_that_raises_leaves_no_bag_running(client):
    def values():
        yield from itertools.repeat("x", 10_000)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        client.submit("true", values(), name="broken", cores=64)
    assert client.bag("broken").status().state == "cancelled"


@pytest.mark.parametrize(
    "keywords", [{"atempts": 2}, {"cores": 1.5}, {"timeout": -1}, {"memory": "x"}, {"values": "abc"}, {"input": "no"}]
)
def test_bad_input_is_a_bagflow_error(client, keywords):
    with pytest.raises(bagflow.InputError):
        client.submit("true", **keywords)


def test_unreachable_and_closed_clients_raise_bagflow_errors(where, client):
    with pytest.raises(bagflow.UnreachableError), bagflow.Client(**where | {"connect": f"127.0.0.1:{free_port()}"}):
        pass
    client.close()
    with pytest.raises(bagflow.Error, match="closed"):
        client.peers()


def test_threads_share_a_client(client):
    def echo(value):
        bag = client.submit("echo", [value])
        bag.wait()
        return int(bag.output())

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert list(threads.map(echo, range(16))) == list(range(16))


async def test_the_asynchronous_client(where):
    async with bagflow.AsyncClient(**where) as client:
        bags = await asyncio.gather(*(client.submit("echo", [value]) for value in "ab"))
        await asyncio.gather(*(bag.wait() for bag in bags))
        assert [await bag.output() for bag in bags] == [b"a\n", b"b\n"]
        assert [result.state async for result in (await client.bag(bags[0].id)).results()] == ["succeeded"]
        assert [peer.name for peer in await client.peers()] == ["a1", "a2", "a3"]
        assert {end for link in await client.overlay() for end in (link.a, link.b)} == {"a1", "a2", "a3"}


@pytest.mark.parametrize("name", ["Client", "Bag"])
def test_both_clients_have_the_same_methods(name):
    def methods(kind):
        public = [method for method in dir(kind) if not method.startswith("_")]
        return {method: list(inspect.signature(getattr(kind, method)).parameters) for method in public}

    assert methods(getattr(bagflow, name)) == methods(getattr(bagflow, "Async" + name))


def test_with_no_mesh_named_bags_outlast_the_client_and_nothing_else_does(mesh):
    printed = run_script(
        mesh,
        """
        import gc, os, psutil, threading, time, bagflow
        environment = dict(os.environ)
        with bagflow.Client() as client:
            bags = [client.submit("echo", [name], name=name) for name in "xy"]
            bags.append(client.submit("echo unnamed"))
            print([bag.wait().succeeded for bag in bags])
        with bagflow.Client() as client:
            print(client.bag("x").output(), sorted(status.name for status in client.status()))
            print(client.submit("echo", ["x", "new"], name="x").wait().succeeded)
        gc.collect()
        while threading.active_count() > 1:
            time.sleep(0.01)
        print(psutil.Process().children(), dict(os.environ) == environment)
        """,
    )
    assert printed.splitlines() == ["[1, 1, 1]", "b'x\\n' ['x', 'y']", "2", "[] True"]


def test_a_forked_copy_does_not_keep_a_dead_clients_agents_alive(mesh):
    script = """
        import os, psutil, sys, bagflow
        client = bagflow.Client()
        client.peers()
        (agent,) = [child for child in psutil.Process().children() if "bagflow_agent.daemon" in child.cmdline()]
        if os.fork():
            print(agent.pid, flush=True)
        else:
            sys.stdin.read()
        os._exit(0)
        """
    command = [sys.executable, "-c", inspect.cleandoc(script)]
    with subprocess.Popen(command, env=mesh.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        agent = int(client.stdout.readline())
        wait_until(lambda: not is_running(agent))


def test_a_client_that_is_never_closed_leaves_nothing(mesh):
    assert run_script(mesh, "import bagflow; bag = bagflow.Client().submit('true'); print(bag.wait().total)") == "1\n"
    assert not list(Path(mesh.env["TMPDIR"]).iterdir())


def test_every_public_name_loads():
    assert [getattr(bagflow, name).__name__ for name in bagflow.__all__] == bagflow.__all__
