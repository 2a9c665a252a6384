"""Tasks with ranks, on real agents."""

import os
import sys
from pathlib import Path

import pytest

import bagflow
from bagflow.planning.options import new_spec
from support.announcement import first_message
from support.harness import is_running, wait_until

EXAMPLES = Path(__file__).parents[4] / "examples"
# The first start of each rank notes its process and agent, and hangs. A later one says which attempt it is.
HANG_ONCE = (
    'if [ -e again ]; then echo "attempt $BAGFLOW_ATTEMPT"; exit; fi; '
    'echo "$$ $BAGFLOW_AGENT" > draft$BAGFLOW_RANK; mv draft$BAGFLOW_RANK rank$BAGFLOW_RANK; exec sleep 200 # {}'
)


def hanging_ranks(directory, count):
    """Each rank's process and agent."""
    notes = [directory / f"rank{rank}" for rank in range(count)]
    wait_until(lambda: all(note.exists() for note in notes), "all ranks to start")
    (directory / "again").touch()
    return [(int(pid), agent) for pid, agent in (note.read_text().split() for note in notes)]


@pytest.fixture
def client(standing_mesh, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("home"))  # where the tasks' files come back to
    with bagflow.Client(standing_mesh.address, key_file=standing_mesh.key_file) as client:
        yield client


def test_one_temporary_agent_holds_several_ranks(mesh):
    line = "echo {} $BAGFLOW_RANK/$BAGFLOW_RANKS $(wc -l < $BAGFLOW_HOSTFILE)"
    printed = mesh.run("run", "-k", "-j", 2, "--ranks", 2, line, ":::", "a", "b").stdout
    assert printed.splitlines() == ["a 0/2 2", "a 1/2 2", "b 0/2 2", "b 1/2 2"]


def test_the_all_reduce_example_meets_at_the_leader(standing_mesh):
    command = [sys.executable, "-S", EXAMPLES / "allreduce.py", "{}", ":::", 10, 100, 1000]
    printed = standing_mesh.run("run", "-k", "--ranks", 3, "--pattern", "master-worker", *command).stdout
    assert printed.splitlines() == [f"rank {rank} of 3: {n}" for n in (385, 338350, 333833500) for rank in range(3)]


def test_output_of_any_size_is_kept_per_rank(standing_mesh, client):
    bag = client.submit("yes $BAGFLOW_RANK | head -n {}; echo $BAGFLOW_AGENT >&2", [1, 100_000], ranks=6)
    bag.wait()
    assert bag.output(1) == b"0\n1\n2\n3\n4\n5\n"
    assert bag.output(2, rank=5) == b"5\n" * 100_000
    assert sorted(bag.output(1, stderr=True).split()) == [b"a1", b"a1", b"a2", b"a2", b"a3", b"a3"]
    assert standing_mesh.run("output", "--rank", 4, bag.id, 1).stdout == "4\n"
    with pytest.raises(bagflow.Error, match="ranks are 0 to 5"):
        bag.output(rank=6)


def test_a_failed_rank_stops_the_others_and_uses_an_attempt(client, tmp_path):
    line = (
        'echo "rank $BAGFLOW_RANK"; touch $BAGFLOW_ATTEMPT.$BAGFLOW_RANK; [ $BAGFLOW_RANK = 2 ] || exec sleep 200; '
        "until [ $(ls $BAGFLOW_ATTEMPT.* | wc -l) = 4 ]; do sleep 0.05; done; exit 7"
    )
    bag = client.submit(line, ranks=4, attempts=2, workdir=tmp_path)
    bag.wait()
    (result,) = bag.results()
    assert (result.state, result.exit_code, result.attempt) == ("failed", 7, 2)
    assert result.error.startswith("rank 2 on a") and result.error.endswith("exit status 7")
    assert bag.output() == b"rank 0\nrank 1\nrank 2\nrank 3\n"


def test_a_time_out_fails_the_task(client):
    bag = client.submit("[ $BAGFLOW_RANK = 0 ] || sleep 200", ranks=2, timeout=0.3)
    bag.wait()
    assert [(result.state, result.error[:6]) for result in bag.results()] == [("failed", "rank 1")]


def test_cancelling_stops_every_rank(client, tmp_path):
    bag = client.submit(HANG_ONCE, ["a"], ranks=5, workdir=tmp_path)
    ranks = hanging_ranks(tmp_path, 5)
    assert bag.status().running == 1
    bag.cancel()
    wait_until(lambda: not any(is_running(pid) for pid, _ in ranks), "the ranks to be stopped")


def test_the_files_of_all_ranks_come_back(client, tmp_path):
    line = "echo $BAGFLOW_RANK | tee part$BAGFLOW_RANK > log; echo same > common"
    bag = client.submit(line, ranks=3, workdir="private")
    bag.wait()
    files = {str(path.relative_to(tmp_path)): path.read_text().strip() for path in bag.fetch(tmp_path)}
    logs = {"log": "0", "rank-1/log": "1", "rank-2/log": "2"}
    assert files == {"part0": "0", "part1": "1", "part2": "2", "common": "same"} | logs


def test_only_rank_0_has_to_write_an_output(client):
    for writer, state in ((0, "succeeded"), (1, "failed")):
        bag = client.submit(f"[ $BAGFLOW_RANK != {writer} ] || touch out", ranks=2, output="out")
        bag.wait()
        assert [result.state for result in bag.results()] == [state]


def test_a_program_that_no_agent_has_fails_the_tasks(client):
    bag = client.submit(["no-such-solver", "{}"], ["a", "b"], ranks=3)
    bag.wait()
    assert [(r.state, "no-such-solver" in r.error) for r in bag.results()] == [("failed", True)] * 2


def test_a_mesh_that_is_too_small_says_so_until_an_agent_joins(mesh):
    mesh.start()
    run = mesh.spawn("run", "--ranks", 2, "echo {} $BAGFLOW_RANK", ":::", "a")
    assert "a task has 2 ranks; all the agents together have room for 1" in first_message(run)
    mesh.start()
    assert run.stdout.read() == "a 0\na 1\n"


def test_a_lost_agent_stops_the_other_ranks_and_uses_no_attempt(mesh):
    mesh.start(slots=0)
    mesh.start_many(3)
    bag = mesh.submit("--ranks", 2, HANG_ONCE, ":::", "a")
    (survivor, _), (_, victim) = hanging_ranks(mesh.cwd, 2)
    mesh.agent(victim).kill()
    mesh.run("wait", bag)
    assert mesh.run("output", bag).stdout == "attempt 1\n" * 2
    wait_until(lambda: not is_running(survivor), "rank 0 to be stopped")


def test_a_leaving_agent_hands_its_ranks_task_over(mesh):
    mesh.start_many(3, "--grace", "0.1s")
    bag = mesh.submit("--ranks", 2, HANG_ONCE, ":::", "a")
    ranks = hanging_ranks(mesh.cwd, 2)
    assert mesh.agent(ranks[0][1]).stop() == 0
    assert not any(is_running(pid) for pid, _ in ranks)
    mesh.run("wait", bag)
    assert mesh.run("output", bag).stdout == "attempt 1\n" * 2


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"ranks": 0}, "--ranks must be a whole number from 1 to 4,096"),
        ({"ranks": 4097}, "--ranks must be a whole number from 1 to 4,096"),
        ({"pattern": "mesh2d"}, "--pattern describes a task of several ranks"),
        ({"link_threshold": "auto"}, "--link-threshold describes a task of several ranks"),
        ({"ranks": 2, "pattern": "ring"}, "--pattern is one of none, master-worker, all-to-all, mesh2d"),
        ({"ranks": 2, "traffic": "fast"}, "--traffic: "),
        ({"ranks": 2, "link_threshold": 80}, "--link-threshold must be a fraction"),
        ({"ranks": 2, "split_threshold": "nan"}, "--split-threshold must be a fraction"),
        ({"ranks": 2, "policy": "vector"}, "cannot go with --ranks"),
    ],
)
def test_bad_options_are_refused(client, options, complaint):
    with pytest.raises(bagflow.Error, match=complaint):
        client.submit(["true"], **options)


def test_a_named_bag_reuses_only_results_of_as_many_ranks(client):
    def printed(ranks):
        bag = client.submit("echo $BAGFLOW_BAG", name=name, ranks=ranks)
        bag.wait()
        return bag.output().split()

    name = f"ranks-{os.getpid()}"
    assert len(first := printed(2)) == 2
    assert printed(2) == first
    assert len(printed(3)) == 3


@pytest.mark.parametrize(
    ("options", "thresholds"),
    [
        ({}, (1.0, 0.0)),
        ({"pattern": "mesh2d"}, (1.0, 0.6)),
        ({"traffic": "1M", "link_threshold": "auto"}, (None, 0.6)),
        ({"traffic": "1M", "split_threshold": "auto", "link_threshold": 0.5}, (0.5, None)),
    ],
)
def test_the_thresholds_are_fixed_unless_auto_is_asked_for(options, thresholds):
    ranks = new_spec({"ranks": 2} | options).ranks
    fields = ("link_threshold", "split_threshold")
    assert tuple(getattr(ranks, field) if ranks.HasField(field) else None for field in fields) == thresholds
