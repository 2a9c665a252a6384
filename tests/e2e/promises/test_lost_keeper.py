"""A real keeper is lost with most of a large bag in its queue."""

import contextlib
import sqlite3

from bagflow_proto.v1.bag_pb2 import Head
from support.harness import wait_until


def permit_commits(agent):
    agent.kill()
    with contextlib.closing(sqlite3.connect(agent.state_dir / "ledger.sqlite")) as ledger:
        return sum(bool(Head.FromString(head).permitted) for (head,) in ledger.execute("SELECT head FROM entries"))


def wait_for_results(mesh):
    wait_until(lambda: any(row["succeeded"] and row["copies"] for row in mesh.json("status")), "some results")


def test_its_queued_tasks_share_their_permits(mesh):
    keeper, heir = mesh.start_many(2, slots=2)
    # No task ends before the keeper dies, so the heir never looks fast enough to be given most of the queue.
    command = "until [ -e go ] && [ $BAGFLOW_AGENT != a1 ]; do sleep 0.05; done # {}"
    client = mesh.spawn("run", "--range", "1-4000", command)
    wait_until(lambda: any((it["total"], it["running"]) == (4000, 4) and it["copies"] for it in mesh.json("status")))
    keeper.kill()
    (mesh.cwd / "go").touch()
    assert client.wait() == 0
    reissued = sum(int(line.split()[-6]) for line in heir.log().splitlines() if "nobody holds" in line)
    assert reissued > 1000
    assert 0 < permit_commits(heir) < reissued / 10


def test_a_bag_with_large_outputs_ends_while_its_keeper_stays_frozen(mesh):
    keeper, *_ = mesh.start_many(3, slots=2)
    client = mesh.spawn("run", "--output", "out/{}", "--range", "1-150", "sleep 0.1; printf %40000s {} > out/{}")
    wait_for_results(mesh)
    keeper.freeze()
    assert client.wait() == 0
    assert all((mesh.cwd / "out" / str(task)).read_text() == f"{task:40000}" for task in range(1, 151))
