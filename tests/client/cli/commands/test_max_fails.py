"""`--max-fails` stops a bag early."""

import itertools
import json
import time

import bagflow
from bagflow.planning.plan import plan_bag
from support.harness import wait_until


def test_a_typo_stops_a_large_bag_of_quick_tasks(shared, client):
    bag = client.submit("false", range(3000), max_fails=5)
    ended = shared.run("wait", "--json", bag.id, status=1)
    status = json.loads(ended.stdout)
    assert 5 <= status["failed"] < 100 and status["failed"] + status["cancelled"] == 3000
    assert status["halted"] and "--max-fails was reached" in ended.stderr
    bag.forget()


def test_a_missing_program_fails_no_more_tasks_than_that(client):
    assert 2 <= client.submit(["./no-such-program", "{}"], range(500), max_fails=2).wait().failed <= 6


def test_a_percentage_of_a_known_number_applies_before_all_are_sent():
    assert plan_bag("false", range(100_000), {"max_fails": "0.1%"}).spec.max_fails == 100
    assert plan_bag("false", itertools.count(), {"max_fails": "0.1%"}).spec.max_fails == 0


def test_running_tasks_finish_and_a_retry_continues(mesh, monkeypatch):
    mesh.start(slots=2)
    monkeypatch.chdir(mesh.cwd)
    monkeypatch.setenv("XDG_STATE_HOME", mesh.env["XDG_STATE_HOME"])
    line = "if [ {} = 1 ]; then until [ -e gate ]; do sleep 0.02; done; else [ -e gate ]; fi"
    with bagflow.Client(mesh.address, key_file=mesh.key_file) as client:
        bag = client.submit(line, range(1, 11), max_fails="20%")
        wait_until(lambda: bag.status().pending == 1)
        (mesh.cwd / "gate").touch()
        status = bag.wait()
        assert (status.succeeded, status.failed, status.cancelled) == (1, 2, 7)
        bag.retry()
        status = bag.wait()
    assert (status.succeeded, status.halted) == (10, False)


def test_a_run_ends_although_its_input_does_not(client, monkeypatch):
    def endless():
        while True:
            yield "x"
            time.sleep(0.05)

    monkeypatch.setattr("bagflow.submit.halting._PATIENCE_S", 0)
    assert client.run("false", endless(), max_fails=1).status.halted
