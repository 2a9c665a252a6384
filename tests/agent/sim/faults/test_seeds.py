"""A quick set of the fault simulator's seeds, and proof that its checks can fail."""

from dataclasses import replace

import pytest
from pyroaring import BitMap

from agent.sim.faults.catching import is_caught
from bagflow_agent.core.effects import Ran
from bagflow_agent.core.keeping.claims import Claims
from bagflow_agent.core.keeping.copies import Copies
from bagflow_agent.core.keeping.permits import Permits
from bagflow_agent.core.keeping.window import Window
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.execution.blame import HOLD_S
from bagflow_agent.sim.faults.host import Host
from bagflow_agent.sim.faults.promises import Violation
from bagflow_agent.sim.faults.trial import Trial


def play(seeds):
    for seed in seeds:
        trial = Trial(seed)
        try:
            trial.run()
        except Violation as violation:
            pytest.fail("\n".join([f"seed {seed}: {violation}", *trial.story]))


@pytest.mark.parametrize("first", range(1, 81, 20))
def test_the_promises_hold(first):
    play(range(first, first + 20))


def test_the_promises_hold_when_results_come_after_their_slot_is_free(monkeypatch):
    tell, found_by_explain = Host._ran, []

    def release(host, news):
        if run := host.node.workload.runs.vacated.get(news.run):
            found_by_explain.extend(host.node.workload.find_run(run.holding, task) for task in run.tasks)
        tell(host, news)

    def as_in_a_slurm_job(host, news):
        if news.ended and news.results:
            host._clock.call_at(host._clock.now + HOLD_S, release, host, Ran(news.run, news.results))
            news = replace(news, results=[], ended=False, vacated=True)
        tell(host, news)

    monkeypatch.setattr(Host, "_ran", as_in_a_slurm_job)
    play(range(1, 11))
    assert found_by_explain and all(found_by_explain)


RARE_RACES = {
    "a twin of an at-most-once bag": 871,
    "a late release": 1611,
    "a failed fetch": 1989,
    "two restarts of one agent": 1991,
    "a beacon that outlives its keeper's log": 3218,
    "the same, after its disk was lost": 5319,
    "a grantor that was released before it knew its role": 4296,
    "a lost result of a retried task": 4850,
    "a copy that is chosen just after it erased the bag": 7398,
    "a keeper that dies before its copies know of the tasks": 170,
}


@pytest.mark.parametrize("seed", RARE_RACES.values(), ids=RARE_RACES)
def test_rare_races_end_well(seed):
    trial = Trial(seed)
    trial.run()  # raises Violation
    assert trial.story


def test_a_seed_always_plays_the_same():
    assert [Trial(seed).run() for seed in range(5)] == [Trial(seed).run() for seed in range(5)]


def acknowledge_before_the_copies_have_it(monkeypatch):
    advance = Copies._advance_safe

    def hastily(copies):
        advance(copies)
        copies.safe.update(copies._replica.stored)

    monkeypatch.setattr(Copies, "_advance_safe", hastily)


def permit_without_recording(monkeypatch):
    request = Permits.request

    def forgetfully(permits, path_back, asked):
        with monkeypatch.context() as patch:
            patch.setattr(permits._journal, "write", lambda head: None)
            request(permits, path_back, asked)

    monkeypatch.setattr(Permits, "request", forgetfully)


def ignore_claims(monkeypatch):
    monkeypatch.setattr(Claims, "claimed", lambda claims, now: BitMap())
    monkeypatch.setattr(Claims, "taken", lambda claims, now: BitMap())


def copy_results_without_their_output(monkeypatch):
    monkeypatch.setattr(Replica, "offer", Replica.add)


def never_reissue(monkeypatch):
    monkeypatch.setattr(Window, "reissue", lambda window, tasks: None)


@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [
        (acknowledge_before_the_copies_have_it, "acknowledged before a copy had it"),
        (permit_without_recording, "started twice"),
        (ignore_claims, "wrote at once"),
        (copy_results_without_their_output, "lacks a result's output"),
        (never_reissue, "no progress after healing"),
    ],
)
def test_a_broken_rule_is_caught(sabotage, complaint, monkeypatch):
    sabotage(monkeypatch)
    # Without claims, some earlier seeds reissue their tasks for minutes.
    assert is_caught(Trial, complaint, first_seed=22 if sabotage is ignore_claims else 1)
