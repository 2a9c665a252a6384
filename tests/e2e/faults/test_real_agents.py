"""Real daemons are killed, frozen and told to leave while bags run.

Tasks record their own starts, and wait at a gate that the test opens, so no test depends on timing.
"""

from collections import Counter

from support.gates import GATED, open_gate, outputs, starts, status
from support.harness import wait_until
from support.isolation import isolated


def wait_for_copies(mesh, bag, count, without=()):
    def holders():
        row = status(mesh, bag)
        names = [row["keeper"], *row["copies"]]
        return row if row["keeper"] and len(row["copies"]) == count and not set(names) & set(without) else None

    return wait_until(holders, f"a keeper and {count} copies")


def test_the_client_and_the_keeper_are_killed_half_way(mesh):
    keeper, *_ = mesh.start_many(4, slots=2)
    client = mesh.spawn("run", "--name", "b", "--range", "1-100", GATED.format(50))
    wait_until(lambda: any(row["succeeded"] >= 40 for row in mesh.json("status")), "some results")
    client.kill()
    keeper.kill()
    open_gate(mesh)
    mesh.run("wait", "b")
    for survivor in mesh.agents[1:]:
        assert mesh.run("output", "b", via=survivor).stdout == outputs(100)
    assert {row["attempt"] for row in mesh.json("results", "b")} == {1}


def test_results_survive_the_loss_of_every_agent_but_the_last(mesh):
    mesh.start_many(4)
    bag = mesh.submit("--range", "1-6", "echo out{}; head -c 200000 /dev/zero >&2")
    mesh.run("wait", bag)
    results, dead = mesh.json("results", bag), []
    for copies in (2, 2, 1):
        dead.append(wait_for_copies(mesh, bag, copies, without=dead)["keeper"])
        mesh.agent(dead[-1]).kill()
    assert mesh.json("results", bag) == results
    assert mesh.run("output", bag).stdout == outputs(6)
    assert len(mesh.run("output", "--stderr", bag).stdout) == 6 * 200_000


def test_a_bag_goes_on_after_every_agent_restarts(mesh):
    mesh.start_many(3)
    bag = mesh.submit("--range", "1-12", GATED.format(1))
    (first,) = wait_until(lambda: mesh.json("results", bag))
    for agent in mesh.agents:
        agent.kill()
    open_gate(mesh)
    for agent in mesh.agents:
        agent.restart()
    mesh.run("wait", bag)
    assert mesh.run("output", bag).stdout == outputs(12)
    assert starts(mesh)[first["task"]] == 1


def test_a_waiting_client_moves_on_and_a_thawed_keeper_agrees(mesh):
    keeper, other, _ = mesh.start_many(3)
    client = mesh.spawn("run", "-k", "--name", "b", "--range", "1-12", GATED.format(0))
    wait_until(lambda: len(starts(mesh)) == 3, "a task on each agent")
    keeper.freeze()
    open_gate(mesh)
    assert client.communicate()[0] == outputs(12)
    assert client.returncode == 0
    reported = mesh.json("results", "b", via=other)
    keeper.thaw()
    mesh.wait_for_peers(3, via=keeper)
    wait_for_copies(mesh, "b", 2)
    assert mesh.json("results", "b", via=keeper) == mesh.json("results", "b", via=other)
    assert [row["state"] for row in mesh.json("results", "b")] == [row["state"] for row in reported]


def test_three_of_four_agents_leave_and_no_task_is_blamed(mesh):
    *leavers, _ = mesh.start_many(4, "--grace", "0.2s")
    bag = mesh.submit("--attempts", "1", "--range", "1-16", GATED.format(0))
    wait_until(lambda: len(starts(mesh)) == 4, "a task on each agent")
    for agent in leavers:
        agent.process.terminate()
        agent.wait_for_log("leaving")
    assert [agent.wait() for agent in leavers] == [0, 0, 0]
    open_gate(mesh)
    mesh.run("wait", bag)
    assert mesh.run("output", bag).stdout == outputs(16)
    assert "nobody holds" not in mesh.agents[-1].log(), "the tasks were reissued, not handed over"


def test_a_leaving_agent_lets_its_task_finish_within_the_grace(mesh):
    keeper, _ = mesh.start_many(2, "--grace", "10m")
    bag = mesh.submit("--range", "1-6", GATED.format(0))
    wait_until(lambda: len(starts(mesh)) == 2, "a task on each agent")
    keeper.process.terminate()
    wait_until(lambda: status(mesh, bag, via=mesh.agents[1])["keeper"] == "a2", "the bag to be handed over")
    open_gate(mesh)
    assert keeper.wait() == 0
    mesh.run("wait", bag)
    assert starts(mesh) == Counter(range(1, 7))


def test_an_at_most_once_bag_waits_for_its_grantor_and_reruns_nothing(mesh):
    grantor, *_ = mesh.start_many(3)
    bag = mesh.submit("--at-most-once", "--range", "1-9", GATED.format(0))
    wait_until(lambda: len(starts(mesh)) == 3, "a task on each agent")
    grantor.kill()
    open_gate(mesh)
    waiting = mesh.spawn("wait", bag)
    assert "a1" in waiting.stderr.readline()
    wait_until(lambda: status(mesh, bag)["lost"] == 1, "the dead agent's task to be lost")
    assert len(starts(mesh)) == 3
    grantor.restart()
    assert waiting.wait() == 1
    assert starts(mesh) == Counter(range(1, 10))
    assert Counter(row["state"] for row in mesh.json("results", bag)) == {"succeeded": 8, "lost": 1}


@isolated()
def test_a_task_that_kills_its_agents_is_stopped_and_named(mesh):
    mesh.start_many(5, slots=2)
    for agent in mesh.agents:
        (mesh.cwd / f"{agent.name}.pid").write_text(str(agent.pid))
    command = 'if [ {} = 7 ]; then kill -KILL $(cat "$BAGFLOW_AGENT.pid"); sleep 600; fi'
    run = mesh.run("run", "--name", "b", "--range", "1-100", command, status=1)
    assert "kill its agent" in run.stderr
    assert [row["task"] for row in mesh.json("results", "b") if row["state"] != "succeeded"] == [7]
    assert sum(agent.is_alive for agent in mesh.agents) == 2


def test_tasks_that_saturate_every_core_start_once(mesh):
    mesh.start_many(3, slots=2)
    # Longer than a lease and than the silence that ends a link.
    mesh.run("run", "--range", "1-6", "echo {} >> starts; while [ $SECONDS -lt 10 ]; do :; done")
    assert starts(mesh) == Counter(range(1, 7))
    assert not any("now keeping" in agent.log() for agent in mesh.agents)
