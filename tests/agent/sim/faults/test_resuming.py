"""How soon work resumes on a LAN after an agent dies, in virtual time."""

import itertools

import pytest

from bagflow_agent.sim.faults.machines.machine import FaultyMachine
from support.lan import Lan

TASKS = 40


@pytest.mark.parametrize("resets_links", [True, False], ids=["killed", "silent"])
@pytest.mark.parametrize("is_keeper", [True, False], ids=["keeper", "other"])
def test_results_flow_and_its_own_tasks_restart_within_15_s(is_keeper, resets_links):
    for seed in range(2):
        lan = Lan([1.0] * TASKS, agents=4, seed=seed)
        lan.run_for(lan.mesh.rng.uniform(1, 4))
        died_at, before = lan.clock.now, lan.succeeded()
        lan.victim(is_keeper).crash(resets_links)
        lan.run_for(15)
        assert lan.succeeded() > before + 3
        lan.finish(within_s=25)
        interrupted = {run.task for run in lan.world.executions if run.finished_at is None}
        restarted_at = max(run.started_at for run in lan.world.executions if run.task in interrupted)
        assert 0 < restarted_at - died_at < 15


def test_the_rate_holds_after_a_keeper_dies_with_thousands_queued():
    lan = Lan([0.02] * 6000, slots=2)
    lan.run_for(2)
    died_at = lan.clock.now
    lan.victim(is_keeper=True).crash(resets_links=True)
    lan.finish(within_s=60)
    before = [at for at in lan.start_times() if died_at - 2 < at < died_at]
    after = [at for at in lan.start_times() if at > died_at + 11]
    assert len(after) > 1000
    assert len(after) / (after[-1] - after[0]) / 4 > 0.95 * len(before) / 2 / 6
    assert sum(bool(entry.head.permitted) for entry in lan.entries()) < len(after) / 10


def test_blobs_that_only_a_frozen_keeper_has_hold_nothing_up(monkeypatch):
    def search_long_in_vain(machine, blobs, then):
        if all(any(b.digest in it.disk.blobs for it in lan.machines() if not it.is_frozen) for b in blobs):
            end_fetch(machine, blobs, then)
        else:
            vain.append(blobs)

    end_fetch, vain, tasks = FaultyMachine._end_fetch, [], 600
    lan = Lan([0.1] * tasks, with_output=range(1, tasks + 1))
    monkeypatch.setattr(FaultyMachine, "_end_fetch", search_long_in_vain)
    lan.run_for(2)
    lan.victim(is_keeper=True).freeze()
    lan.finish(within_s=60)
    assert vain
    assert max(later - earlier for earlier, later in itertools.pairwise(lan.start_times())) < 15
