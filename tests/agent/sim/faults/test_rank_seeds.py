"""Seeds of the fault simulator for bags with ranks, and proof that its checks of them can fail."""

import pytest

from agent.sim.faults.catching import is_caught
from bagflow_agent.core.gangs.leader import Leader
from bagflow_agent.core.gangs.member import Member
from bagflow_agent.sim.faults.promises import Violation
from bagflow_agent.sim.faults.rank_trial import RankTrial


@pytest.mark.parametrize("seed", [*range(1, 13), 138])
def test_the_promises_hold(seed):
    trial = RankTrial(seed)
    try:
        trial.run()
    except Violation as violation:
        pytest.fail("\n".join([str(violation), *trial.story]))


def never_end_a_lease(monkeypatch):
    expire = Member.expire

    def renew_first(member):
        for booking in member.bookings.all.values():
            booking.heard_at = member._context.now
        expire(member)

    monkeypatch.setattr(Member, "expire", renew_first)


def blame_the_task_for_a_lost_agent(monkeypatch):
    def fail(leader):
        leader._collect([result for hand in leader.crew.hands.values() for result in hand.results])

    monkeypatch.setattr(Leader, "_lose", fail)


# These trials are slow, so each search begins at a seed that is known to catch it.
@pytest.mark.parametrize(
    ("sabotage", "complaint", "first_seed"),
    [
        (never_end_a_lease, "a dead coordinator left a reservation", 6),
        (blame_the_task_for_a_lost_agent, "failed for no reason", 22),
    ],
)
def test_a_broken_rule_is_caught(sabotage, complaint, first_seed, monkeypatch):
    sabotage(monkeypatch)
    assert is_caught(RankTrial, complaint, first_seed)
