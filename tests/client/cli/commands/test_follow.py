"""`output --follow`. The tasks wait for files, so what arrives before those exist came from a running task."""

import json

import bagflow

AWAIT = "until [ -e {} ]; do sleep 0.05; done".format


def test_output_streams_from_an_agent_that_only_dials_out_without_gap_or_repeat(mesh):
    keeper, other = mesh.start_many(2, slots=0)
    mesh.start("--no-listen", join=keeper)
    line = f"echo first; echo aside >&2; {AWAIT('more')}; seq 100000; {AWAIT('end')}; seq 100001 200000; printf last"
    bag = mesh.submit(f": {{}}; {line}", ":::", 1, via=keeper)
    follow, errors = (mesh.spawn("output", "--follow", *flags, bag, 1, via=other) for flags in ([], ["--stderr"]))
    assert follow.stdout.readline() == "first\n"
    assert errors.stdout.readline() == "aside\n"
    (mesh.cwd / "more").touch()
    assert [follow.stdout.readline() for _ in range(100000)] == [f"{n}\n" for n in range(1, 100001)]
    (mesh.cwd / "end").touch()
    assert follow.stdout.read() == "".join(f"{n}\n" for n in range(100001, 200001)) + "last"
    assert (follow.wait(), follow.stderr.read(), errors.stdout.read()) == (0, "", "")


def test_a_task_that_starts_again_is_announced_and_shown_whole(shared):
    line = f": {{}}; echo attempt $BAGFLOW_ATTEMPT; {AWAIT('go$BAGFLOW_ATTEMPT')}; [ $BAGFLOW_ATTEMPT = 3 ]"
    follow = shared.spawn("output", "-f", shared.submit("--attempts", 3, line, ":::", 1), 1)
    assert follow.stdout.readline() == "attempt 1\n"
    (shared.cwd / "go1").touch()
    assert follow.stdout.readline() == "attempt 2\n"
    assert "task 1 started again on a" in follow.stderr.readline()
    (shared.cwd / "go3").touch()
    (shared.cwd / "go2").touch()
    assert follow.stdout.read() == "attempt 3\n"
    assert "task 1" in follow.stderr.read()


def test_a_whole_bag_is_followed_in_task_order(shared):
    line = f"printf '%s\\303' {{}}; [ {{}} != 3 ] || {AWAIT('go')}; printf '\\251'"
    bag = shared.submit("--range", "1-40", line)
    follow = shared.spawn("output", "--follow", "--json", bag, via=shared.agent("a2"))
    pieces = []
    while not pieces or pieces[-1]["task"] < 3:
        pieces.append(json.loads(follow.stdout.readline()))
    assert pieces[-1] == {"task": 3, "stdout": "3"}
    (shared.cwd / "go").touch()
    pieces += map(json.loads, follow.stdout)
    assert "".join(piece["stdout"] for piece in pieces) == "".join(f"{n}é" for n in range(1, 41))
    assert "no task 41" in shared.run("output", "--follow", bag, 41, status=2).stderr


def test_following_from_python_ends_when_the_task_is_cancelled(shared):
    with bagflow.Client(shared.address, key_file=shared.key_file) as client:
        bag = client.submit("echo {}; sleep 600", ["alive"])
        chunks = bag.stream_output(1, follow=True)
        assert next(chunks) == b"alive\n"
        bag.cancel()
        assert list(chunks) == []
