"""`bagflow explain`, on real agents."""

import subprocess

import pytest

import bagflow
from support.harness import wait_until

AWAIT_GO = "until [ -e go ]; do sleep 0.05; done; : {}"


@pytest.fixture
def client(shared):
    with bagflow.Client(shared.agent("a2").address, key_file=shared.key_file) as client:
        yield client


def obstacles(bag):
    return {obstacle.kind: obstacle.message for obstacle in bag.explain().obstacles}


def test_failures_are_grouped_by_cause_with_examples_and_advice(shared):
    line = """case {} in
        1) ;; 2) sleep 60;; 3) seq 50000 >&2; printf '\\033[2Jthe end\\n' >&2; exit 3;;
        *0) echo 'no licence' >&2; exit 1;; *) echo cannot read {}.dat >&2; exit 1;; esac"""
    bag = shared.submit("--name", "\x1b[31mred", "--timeout", "2s", "--range", "1-300", line)
    assert "cannot read 4.dat" in shared.run("wait", bag, status=1).stderr
    (found,) = shared.json("explain", bag, via=shared.agent("a3"))
    assert (found["status"]["failed"], found["obstacles"], found["other_failures"]) == (299, [], 0)
    common, *rare = found["failures"]
    assert (common["cause"], common["count"], common["first_tasks"]) == ("exit status 1", 297, [4, 5, 6, 7, 8])
    assert sum(common["agents"].values()) == 297
    examples = [(each["task"], each["last_words"], each["count"]) for each in common["examples"]]
    assert examples == [(4, "cannot read 4.dat", 267), (10, "no licence", 30)]
    rare = {group["cause"]: group for group in rare}
    assert "--timeout" in rare["timed out after 2s"]["advice"]
    assert rare["exit status 3"]["examples"][0]["last_words"] == "\x1b[2Jthe end"

    text = shared.run("explain", bag).stdout + shared.run("explain", bag, 3).stdout
    assert all(line.isprintable() for line in text.split("\n"))
    assert rf"bag {bag} (\x1b[31mred) is finished: 1 of 300 tasks succeeded, 299 failed" in text
    assert "297 tasks (4, 5, 6, 7, 8 and 292 more) failed: exit status 1" in text
    assert text.count(r"its last words: \x1b[2Jthe end") == 2
    assert "no task 301" in shared.run("explain", bag, 301, status=2).stderr


def test_a_task_tells_its_route_while_it_waits_runs_and_after(mesh):
    keeper = mesh.start(slots=0)
    bag = mesh.submit(AWAIT_GO, ":::", "a", "b")
    assert "every agent has 0 slots" in mesh.run("explain", bag, 1).stdout
    mesh.start("--no-listen")

    def both():
        tasks = {task["state"]: task for number in (1, 2) for task in mesh.json("explain", bag, number)}
        return tasks.keys() == {"running", "queued"} and tasks

    tasks = wait_until(both)
    running = tasks["running"]
    assert (running["agent"], running["route"], running["obstacles"]) == ("a2", ["a1", "a2"], [])
    assert [obstacle["kind"] for obstacle in tasks["queued"]["obstacles"]] == ["busy"]
    (mesh.cwd / "go").touch()
    mesh.run("wait", bag)
    (done,) = mesh.json("explain", bag, running["task"])
    assert (done["state"], done["command"], done["last_move"]) == (
        "succeeded",
        running["command"],
        running["last_move"],
    )
    assert [done["last_move"][key] for key in ("giver", "taker", "phase")] == [keeper.name, "a2", "flood"]
    assert done["last_move"]["rtt_ms"] > 0
    text = mesh.run("explain", bag, running["task"]).stdout
    assert "route: a1 -> a2\n  last move: from a1 to a2" in text


@pytest.mark.parametrize(
    ("needs", "words"),
    [
        ({"cores": 64}, "a task needs 64 cores; the largest agent has 2"),
        ({"memory": "900T"}, "a task needs 900T of memory; the largest agent has "),
        ({"require": {"site": "moon"}}, "a1, a2, a3 (lacks the label site=moon)"),
    ],
)
def test_needs_that_fit_nowhere(client, needs, words):
    bag = client.submit("true", **needs)
    assert words in obstacles(bag)["unfit"]
    bag.cancel()
    assert obstacles(bag) == {}


def test_a_limit_and_a_bag_of_higher_priority(shared, client):
    limited = client.submit(AWAIT_GO, range(5), max_running=2, workdir=shared.cwd)
    wait_until(lambda: limited.status().running == 2)
    assert obstacles(limited) == {"max_running": "--max-running allows 2 tasks at once; the agents have room for 6"}
    urgent = client.submit(AWAIT_GO, range(20), priority=5, name="urgent", workdir=shared.cwd)
    wait_until(lambda: urgent.status().running == 4)
    assert "urgent (priority 5, 4 running, " in obstacles(limited)["priority"]
    assert obstacles(urgent) == {"sharing": f"other bags use the same agents: {limited.id} (2 running)"}
    (shared.cwd / "go").touch()
    assert (limited.wait().succeeded, urgent.wait().succeeded) == (5, 20)


def test_an_unsealed_bag(shared, client):
    run = shared.spawn("run", "--name", "still open", "echo", stdin=subprocess.PIPE)
    print("a", file=run.stdin, flush=True)
    assert run.stdout.readline() == "a\n"
    assert "still sending tasks (1 so far)" in obstacles(client.bag("still open"))["unsealed"]
    run.stdin.close()
    assert run.wait() == 0
