"""Each test breaks one rule of the core, which proves that the fault simulator's check of that rule can fail."""

from itertools import islice

import pytest
from pyroaring import BitMap

from bagflow_agent.core.gangs.leader import Leader
from bagflow_agent.core.gangs.member import GangMember
from bagflow_agent.core.health.races import Races
from bagflow_agent.core.keeping.graph.graph import TaskGraph
from bagflow_agent.core.keeping.tasks.claims import Claims
from bagflow_agent.core.keeping.tasks.permits import Permits
from bagflow_agent.core.keeping.tasks.window import Window
from bagflow_agent.core.keeping.term.copies import Copies
from bagflow_agent.core.log.relatives import Conditions
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.node import Node
from bagflow_agent.core.quiet.admission import Admission
from bagflow_agent.sim.faults import trial as trial_module
from bagflow_agent.sim.faults.drawing import Kind
from bagflow_agent.sim.faults.plans import Violation
from bagflow_agent.sim.faults.promises import BagPromises
from bagflow_agent.sim.faults.trial import Trial
from bagflow_common.lineage import DONE, Lineage
from bagflow_common.tasksets import span
from bagflow_proto.v1.bag_pb2 import Data
from support.lan import Lan


@pytest.fixture(autouse=True)
def only_the_promises_judge(monkeypatch):
    monkeypatch.setattr(Node, "check_invariants", lambda node: None)
    monkeypatch.setattr(trial_module, "HEALING_S", 70.0)


def crash(trial, machine):
    machine.crash(resets_links=True)
    trial.storm.restart(machine, "is killed", 1.0)


def is_caught(complaint, suits=lambda bag: True, fault=None):
    """Tries a few seeds whose only bag suits. The fault hits an agent that runs a task and is not the keeper."""

    def strike(trial):
        victims = [it for it in trial.mesh.living() if it.runner.busy and not it.node.keeper("bag0")]
        if victims:
            fault(trial, victims[0])
        else:
            trial.mesh.clock.call_at(trial.mesh.clock.now + 0.1, strike, trial)

    trials = (Trial(seed, faults=0, kind=Kind.BAGS) for seed in range(1, 3000))
    suitable = (trial for trial in trials if len(trial.mesh.bags) == 1 and suits(trial.mesh.bags["bag0"]))
    for _, trial in zip(range(30), suitable, strict=False):
        if fault:
            trial.mesh.clock.call_at(2, strike, trial)
        try:
            trial.run()
        except Violation as violation:
            if complaint in str(violation):
                return True
    return False


def is_caught_in(kind, complaint, suits=lambda bag: True, fault=None):
    """Tries a few seeds of one kind whose first bag suits. The fault comes once a third of that bag has succeeded."""

    def strike(trial):
        bag = trial.mesh.bags["bag0"]
        if 3 * len(bag.record.successes) >= len(bag.calls or bag.tasks):
            fault(trial)
            trial.storm.note("the fault comes")
        else:
            trial.mesh.clock.call_at(trial.mesh.clock.now + 0.1, strike, trial)

    trials = (Trial(seed, faults=0, kind=kind) for seed in range(1, 3000))
    for trial in islice((trial for trial in trials if suits(trial.mesh.bags["bag0"])), 30):
        if fault:
            trial.mesh.clock.call_at(2, strike, trial)
        try:
            trial.run()
        except Violation as violation:
            if complaint in str(violation):
                return True
    return False


def lose_values(trial):
    for machine in trial.mesh.living():
        machine.drop_values(machine.disk.values)


def is_a_tangle(bag):
    return sum(len(call.parents) for call in bag.calls) > len(bag.calls) > 15


def has_ranks(bag):
    return bag.spec.ranks.count > 1 and not bag.spec.at_most_once


def test_acknowledging_before_the_copies_have_it(monkeypatch):
    advance = Copies._advance_safe

    def hastily(copies):
        advance(copies)
        copies.safe.update(copies._replica.stored)

    monkeypatch.setattr(Copies, "_advance_safe", hastily)
    assert is_caught("acknowledged before a copy had it")


def test_permitting_without_a_record(monkeypatch):
    request = Permits.request

    def forgetfully(permits, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(permits._journal, "write", lambda head: None)
            request(permits, *arguments)

    monkeypatch.setattr(Permits, "request", forgetfully)
    assert is_caught("started twice", lambda bag: bag.spec.at_most_once and not bag.spec.ranks.count, crash)


def test_ignoring_claims(monkeypatch):
    monkeypatch.setattr(Claims, "claimed", lambda claims, now: BitMap())
    monkeypatch.setattr(Claims, "taken", lambda claims, now: BitMap())
    monkeypatch.setattr("bagflow_agent.core.keeping.tasks.running.patience_s", lambda *_: 0.0)
    lan = Lan([30.0], slots=2)
    lan.run_for(15)
    with pytest.raises(Violation, match="wrote at once"):
        BagPromises(lan.mesh, lan.bag).check_one_writer()


def test_copying_results_without_their_output(monkeypatch):
    monkeypatch.setattr(Replica, "offer", Replica.add)
    assert is_caught("lacks a result's output", lambda bag: bag.output_bytes)


def test_never_reissuing(monkeypatch):
    monkeypatch.setattr(Window, "reissue", lambda window, tasks: None)
    assert is_caught("no progress after healing", lambda bag: not bag.spec.at_most_once, crash)


def test_never_ending_a_reservation(monkeypatch):
    monkeypatch.setattr(GangMember, "_expires_at", lambda member, booking: float("inf"))
    assert is_caught("a dead coordinator left a reservation", has_ranks, crash)


def test_blaming_a_task_for_a_lost_agent(monkeypatch):
    def fail(leader, cause):
        leader._collect([result for member in leader.gang.members.values() for result in member.results])

    monkeypatch.setattr(Leader, "_lose", fail)
    assert is_caught("failed for no reason", has_ranks, crash)


def test_releasing_a_task_before_its_parents_have_succeeded(monkeypatch):
    monkeypatch.setattr(Window, "_obstructed", property(lambda window: BitMap()))
    monkeypatch.setattr(TaskGraph, "_values", lambda graph, number, unread: [Data() for _ in graph._parents[number]])
    assert is_caught("before its parent", lambda bag: bag.parents)


def test_recording_another_value_than_the_children_saw(monkeypatch):
    sort_results = TaskGraph.sort_results

    def swap_roots(graph, results):
        final, early = sort_results(graph, results)
        for result in final:
            if result.task not in graph._state.dependent:
                result.value.inline = b"of another run"
        return final, early

    monkeypatch.setattr(TaskGraph, "sort_results", swap_roots)
    monkeypatch.setattr("bagflow_agent.sim.faults.machines.runner.check_parents_succeeded", lambda *_: None)
    assert is_caught("that is not recorded", lambda bag: bag.parents)


def test_starting_a_step_before_its_parent_has_succeeded(monkeypatch):
    monkeypatch.setattr(Conditions, "ready_by", lambda conditions, parent: span(1, conditions.total))
    assert is_caught_in(Kind.PIPELINE, "a task started before bag")


def test_never_reviving_what_a_retry_has_freed(monkeypatch):
    monkeypatch.setattr("bagflow_agent.core.keeping.tasks.gate.revivable", lambda state, doomed: BitMap())

    def suits(bag):
        return bag.retries_failures and bag.is_followed and set(bag.failing.values()) == {1} and not bag.spec.attempts

    assert is_caught_in(Kind.PIPELINE, "stays skipped", suits)


def test_keeping_what_was_computed_from_a_lost_value(monkeypatch):
    lose = Lineage.lose

    def lose_alone(lineage, nodes):
        finished = [(child, node) for node in nodes for child in node.children if child.state is DONE]
        for child, node in finished:
            del node.children[child]
            child.parents = [parent for parent in child.parents if parent is not node]
        lose(lineage, nodes)

    monkeypatch.setattr(Lineage, "lose", lose_alone)
    monkeypatch.setattr(Lineage, "check_invariants", lambda lineage, nodes: None)
    assert is_caught_in(Kind.EXECUTOR, "two runs of a call", is_a_tangle, lose_values)


def test_showing_a_value_before_those_beside_it_have_copies(monkeypatch):
    begin_copying = Lineage.begin_copying
    monkeypatch.setattr(Lineage, "begin_copying", lambda lineage: begin_copying(lineage)[:0])
    assert is_caught_in(Kind.EXECUTOR, "final with no copy", is_a_tangle)


def test_racing_in_a_shared_directory(monkeypatch):
    def hang(trial):
        max(trial.mesh.living(), key=lambda machine: len(machine.runner.runs)).runner.hang_tasks(20)

    monkeypatch.setattr(Races, "_is_isolated", lambda races, task: True)
    assert is_caught_in(Kind.BAGS, "wrote at once", lambda bag: bag.spec.speculate and len(bag.tasks) > 9, hang)


def test_never_letting_a_bag_out_of_its_line(monkeypatch):
    monkeypatch.setattr(Admission, "step", lambda admission: [])
    assert is_caught_in(Kind.CROWD, "no progress after healing")
