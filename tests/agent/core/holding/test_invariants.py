"""A corrupted container fails the next check, which tells the task's story."""

import random

import pytest

from agent.core.holder import PEER, Holder
from bagflow_agent.core.effects import Start
from bagflow_agent.core.lifecycle.invariants import InvariantError
from bagflow_agent.core.lifecycle.stories import Stories
from bagflow_agent.core.node import Node
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_DECENTRALIZED, AgentInfo
from bagflow_proto.v1.bag_pb2 import BagSpec, Command, Directory, Seal, Task
from bagflow_proto.v1.client_pb2 import Append
from bagflow_proto.v1.scheduling_pb2 import Move


@pytest.fixture
def holder():
    """Task 1 is reported, 2 runs, 3 awaits a permit, 4 is queued and 5 is in transit."""
    holder = Holder(slots=2)
    holder.release(1, 2)
    holder.end(holder.take()[0])
    holder.release(3, suspicion=1)
    holder.release(4, 5)
    holder.workload.handovers.give(PEER, holder.holding, holder.holding.queue.take(1, 2), Move())
    holder.step(0.2)
    assert [*map(holder.state, range(1, 6))] == ["reported", "running", "awaiting_permit", "queued", "in_transit"]
    return holder


def settle_unnoticed(holder):
    holder.holding.view.maybe_over.add(4)
    holder.holding.view._settled.add(4)


def lose_run(holder, number):
    run = holder.workload.runs.unfinished.pop(number)
    del holder.workload.runs.seated[run.number]


@pytest.mark.parametrize(
    ("corrupt", "task", "problem", "last_event"),
    [
        (lambda it: it.holding.uplink._retained.clear(), 1, "as reported 0 times, not 1", "report"),
        (lambda it: lose_run(it, 2), 2, "as running 0 times, not 1", "start"),
        (lambda it: it.holding.queue.tasks.append(Task(number=2)), 2, "as queued 1 times, not 0", "start"),
        (lambda it: lose_run(it, 3), 3, "as awaiting_permit 0 times, not 1", "ask"),
        (lambda it: it.holding.queue.tasks.clear(), 4, "as queued 0 times, not 1", "arrive"),
        (lambda it: it.holding.queue.tasks.append(Task(number=4)), 4, "as queued 2 times, not 1", "arrive"),
        (lambda it: it.workload.handovers._pending.clear(), 5, "as in_transit 0 times, not 1", "hand_over"),
    ],
)
def test_a_container_must_agree_with_the_states(holder, corrupt, task, problem, last_event):
    corrupt(holder)
    with pytest.raises(InvariantError, match=problem) as caught:
        holder.workload.check_invariants()
    assert (caught.value.bag, caught.value.task) == ("bag", task)
    assert (
        "arrive: absent -> queued" in caught.value.story[0] and f" {last_event}: " in str(caught.value).split("\n")[-1]
    )


@pytest.mark.parametrize(
    ("corrupt", "problem"),
    [
        (lambda it: it.workload.runs.slots.free(it.workload.runs.seated[2].seat), "the free room is miscounted"),
        (lambda it: it.holding.usage.ended(), "its runs are miscounted"),
        (lambda it: it.workload.runs._awaiting_permit.clear(), "the permits awaited are not those of the runs"),
        (lambda it: setattr(it.workload.runs.seated[2].batch.tasks[2], "suspicion", 1), "it runs without a permit"),
        (settle_unnoticed, "it is over, and still queued"),
    ],
)
def test_slots_and_permits_must_agree_with_the_runs(holder, corrupt, problem):
    corrupt(holder)
    holder.holding.queue.add([Task(number=9)])
    with pytest.raises(InvariantError, match=problem):
        holder.workload.check_invariants()


def test_a_gang_must_agree_with_the_states():
    holder = Holder(slots=2, ranks=2)
    holder.release(1)
    holder.step(0.1)
    holder.workload.gangs._leaders.clear()
    with pytest.raises(InvariantError, match=r"(?s)as starting 0 times.*hand_over.*lead: absent -> starting"):
        holder.workload.check_invariants()


def test_a_node_tells_the_story_from_keeper_to_holder():
    me = AgentInfo(id=1, name="a", slots=1)
    node = Node(me, seeds=[], overlay=OVERLAY_KIND_DECENTRALIZED, rng=random.Random(1), now=0, stories=Stories())
    spec = BagSpec(id="bag", command=Command(words=[b"x"], directory=Directory(kind=Directory.KIND_PRIVATE)))
    node.create(spec, 0).append(Append(tasks=[Task(number=1), Task(number=2)], total=2, seal=Seal()), 0)
    (start,) = [effect for effect in node.step(0) if isinstance(effect, Start)]
    node.check_invariants()
    assert node.find_task("bag", 1).run == start.run and node.find_task("bag", 2).since is None
    node._workload.holdings["bag"].queue.tasks.clear()
    with pytest.raises(InvariantError, match=r"(?s)agent a, bag bag, task 2: .*release: .*arrive: absent -> queued"):
        node.check_invariants()
