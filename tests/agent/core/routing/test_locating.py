"""How long a request looks for its bag's keeper, and why it gives up."""

from types import SimpleNamespace

import pytest

from bagflow_agent.core.routing.locating import (
    TAKEOVER_PATIENCE_S,
    UNKNOWN_PATIENCE_S,
    AskKeeper,
    GiveUp,
    KeeperPaths,
    Lookup,
    SurveyMesh,
)
from bagflow_proto.v1.relay_pb2 import BAG_ROLE_FORGOTTEN, BAG_ROLE_HOLDER, BAG_ROLE_KEEPER, Finding

HOLDER, TOMBSTONE = Finding(bag_role=BAG_ROLE_HOLDER), Finding(bag_role=BAG_ROLE_FORGOTTEN)
KEEPER = Finding(bag_role=BAG_ROLE_KEEPER, path=[2, 3])


@pytest.fixture
def paths():
    return KeeperPaths(
        SimpleNamespace(
            replicas={}, rouse=lambda bag: None, is_forgotten=lambda bag: False, path_to_keeper=lambda bag: None
        )
    )


def survey_until_decided(paths, findings, is_partial=False):
    lookup, now = Lookup(paths, "bag", may_repeat=True), 0.0
    step = lookup.begin()
    while isinstance(step, SurveyMesh):
        now += step.after_s
        step = lookup.surveyed(paths.conclude("bag", findings, is_partial), now)
    return step, now


@pytest.mark.parametrize(
    ("findings", "is_partial", "decision", "after_s"),
    [
        ([HOLDER, KEEPER], False, AskKeeper([2, 3]), 0),
        ([KEEPER, TOMBSTONE], False, GiveUp.FORGOTTEN, 0),
        ([], False, GiveUp.UNKNOWN, UNKNOWN_PATIENCE_S),
        ([], True, GiveUp.UNAVAILABLE, TAKEOVER_PATIENCE_S),
        ([HOLDER], False, GiveUp.UNAVAILABLE, TAKEOVER_PATIENCE_S),
    ],
)
def test_what_surveys_lead_to(paths, findings, is_partial, decision, after_s):
    step, now = survey_until_decided(paths, findings, is_partial)
    assert step == decision
    assert after_s <= now <= after_s + 0.5


def test_a_path_is_remembered_until_it_fails_and_the_bag_for_longer(paths):
    survey_until_decided(paths, [KEEPER])
    lookup = Lookup(paths, "bag", may_repeat=True)
    assert lookup.begin() == AskKeeper([2, 3])
    assert isinstance(lookup.unavailable(0.0), SurveyMesh)
    assert survey_until_decided(paths, [])[0] is GiveUp.UNAVAILABLE


def test_a_request_that_may_have_taken_effect_is_not_repeated(paths):
    assert Lookup(paths, "bag", may_repeat=False).unavailable(0.0) is GiveUp.UNAVAILABLE
