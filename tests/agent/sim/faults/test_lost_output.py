"""Ranks whose output never reaches their leader are given up, and for the right reason."""

from bagflow_agent.core.gangs.leader import OUTPUT_WAS_LOST
from bagflow_agent.core.holding.starting.batch import Batch
from bagflow_agent.sim.faults.drawing import Kind
from bagflow_agent.sim.faults.machines.machine import FaultyMachine
from bagflow_agent.sim.faults.trial import Trial
from bagflow_proto.v1.bag_pb2 import Blob


def has_ranks_with_large_output(trial):
    bag, *others = trial.mesh.bags.values()
    is_plain = not (others or bag.deadly or bag.unfit_agents or bag.spec.at_most_once)
    return is_plain and bag.spec.ranks.count > 4 and any(size > 65536 for size in bag.output_bytes.values())


def test_lost_output_is_not_blamed_on_a_task_that_kills_its_agent(monkeypatch):
    verdicts = []
    condemn = Batch.condemn
    monkeypatch.setattr(Batch, "condemn", lambda *args: verdicts.append(args[-1]) or condemn(*args))
    monkeypatch.setattr(FaultyMachine, "new_output", lambda _, size: Blob(digest=b"nowhere", size_bytes=size))
    trial = next(filter(has_ranks_with_large_output, (Trial(seed, faults=0, kind=Kind.BAGS) for seed in range(3000))))
    trial.storm.note("all agents lose new outputs")
    trial.run()
    assert set(verdicts) == {OUTPUT_WAS_LOST}
