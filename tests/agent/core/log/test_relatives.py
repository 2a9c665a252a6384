"""What a log says of parents and children is the same for any order of its entries."""

import itertools

from pyroaring import BitMap

from bagflow_agent.core.log.news import is_blocked, needs_keeper
from bagflow_agent.core.log.state import BagState
from bagflow_common.tasksets import pack
from bagflow_proto.v1.bag_pb2 import BagSpec, Head, Retry, Seal, Stamp
from bagflow_proto.v1.steps_pb2 import Child, Parent, ParentNews


def tasks(*numbers):
    return pack(BitMap(numbers))


def head(term, number, **fields):
    return Head(stamp=Stamp(term=term, keeper=term, number=number), **fields)


def news(verdict, **fields):
    return [ParentNews(parent="parent", edition=1, verdict=verdict, total=3, **fields)]


def state_of(heads):
    state = BagState()
    for each in (CREATION, *heads):
        state.apply(each)
    return state


CREATION = head(1, 1, spec=BagSpec(id="bag", after=[Parent(bag="parent", each=True)]), total=3, seal=Seal())


def test_successes_add_up_and_otherwise_the_latest_entry_prevails():
    heads = [
        head(1, 2, parent_news=news(ParentNews.VERDICT_FAILED, succeeded=tasks(1), unsuccessful=tasks(2, 3))),
        head(2, 1, parent_news=news(ParentNews.VERDICT_FAILED, succeeded=tasks(2), unsuccessful=tasks(3))),
        head(1, 3, children=[Child(bag="gone"), Child(bag="child", edition=1)]),
        head(1, 4, children=[Child(bag="gone", is_forgotten=True)]),
        head(2, 2, children=[Child(bag="gone"), Child(bag="child", edition=2)]),
    ]
    for order in itertools.permutations(heads):
        state = state_of(order)
        assert (list(state.conditions.ready()), list(state.conditions.doomed())) == ([1, 2], [3])
        assert {bag: child.edition for bag, child in state.relatives.children.items()} == {"child": 2}


def test_a_missing_parent_keeps_its_news_until_later_news_comes():
    heads = [
        head(1, 2, parent_news=news(ParentNews.VERDICT_FAILED, succeeded=tasks(1), unsuccessful=tasks(2))),
        head(2, 1, parent_news=[ParentNews(parent="parent", verdict=ParentNews.VERDICT_MISSING)]),
        head(2, 2, parent_news=news(ParentNews.VERDICT_FAILED, unsuccessful=tasks(2))),
    ]
    for count, missing in ((2, {"parent": "parent"}), (3, {})):
        for order in itertools.permutations(heads[:count]):
            state = state_of(order)
            assert (list(state.conditions.ready()), list(state.conditions.doomed())) == ([1], [2])
            assert state.relatives.missing == missing


def test_a_revival_undoes_no_permit_and_no_failure_of_another_keeper():
    heads = [
        head(1, 2, permitted=tasks(1), failed=tasks(2)),
        head(2, 1, skipped=tasks(1, 2, 3)),
        head(2, 2, round=1, retry=Retry(round=1, tasks=tasks(1, 2, 3), is_revival=True)),
    ]
    for order in itertools.permutations(heads):
        state = state_of(order)
        assert (list(state.unfinished), list(state.marks["permitted"])) == ([1, 3], [1])


def test_a_bag_may_rest_only_once_it_is_registered_and_has_acted_on_its_news():
    waiting = head(1, 2, parent_news=news(ParentNews.VERDICT_OPEN))
    failed = head(1, 3, parent_news=news(ParentNews.VERDICT_FAILED, unsuccessful=tasks(1)))
    skipped, child = head(1, 4, skipped=tasks(1)), head(1, 5, children=[Child(bag="child")])
    heads = [waiting, failed, skipped, child]
    states = [state_of(heads[:count]) for count in range(5)]
    assert [needs_keeper(state) for state in states] == [True, False, True, False, True]
    assert [is_blocked(state) for state in states] == [True, True, False, True, True]
