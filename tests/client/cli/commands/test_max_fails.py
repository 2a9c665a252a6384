"""`--max-fails` stops a bag early."""

import json
import subprocess

from support.harness import wait_until


def test_a_typo_stops_a_large_bag_of_quick_tasks_whose_client_has_gone(shared):
    bag = shared.submit("--max-fails", 5, "--range", "1-20000", "false")
    ended = shared.run("wait", "--json", bag, status=1)
    status = json.loads(ended.stdout)
    assert 5 <= status["failed"] < 100 and status["failed"] + status["cancelled"] == 20000
    assert status["halted"] and "--max-fails was reached" in ended.stderr
    shared.run("forget", bag)


def test_a_missing_program_fails_no_more_tasks_than_that(shared):
    shared.run("run", "--max-fails", 2, "--range", "1-500", "./no-such-program", "{}", status=1)
    assert 2 <= shared.json("status", "last")[0]["failed"] <= 6


def test_running_tasks_finish_and_a_retry_continues(mesh):
    mesh.start(slots=2)
    line = "if [ {} = 1 ]; then until [ -e gate ]; do sleep 0.02; done; else [ -e gate ]; fi"
    bag = mesh.submit("--max-fails", "20%", "--range", "1-10", line)
    wait_until(lambda: mesh.json("status", bag)[0]["pending"] == 1)
    (mesh.cwd / "gate").touch()
    (status,) = mesh.json("wait", bag, status=1)
    assert (status["succeeded"], status["failed"], status["cancelled"]) == (1, 2, 7)
    mesh.run("retry", bag)
    (status,) = mesh.json("wait", bag)
    assert (status["succeeded"], status["halted"]) == (10, False)


def test_a_run_ends_although_its_input_does_not(shared):
    with subprocess.Popen(["sh", "-c", "while echo x; do sleep 0.05; done"], stdout=subprocess.PIPE) as endless:
        assert "--max-fails" in shared.run("run", "--max-fails", 1, "false", stdin=endless.stdout, status=1).stderr
        endless.kill()
