"""When a neighbour's picture of this agent is wrong enough for a report."""

from bagflow_agent.core.balancing.contact import Contact
from bagflow_agent.core.balancing.estimates import Estimates
from bagflow_agent.core.balancing.measurements import Offer


def offer(held, blocked_s):
    return Offer((), 1, held, 1.0, 0.0, blocked_s, 0.0, 0.0, 0.0)


def test_running_dry_is_news_only_if_the_neighbour_cannot_work_it_out():
    contact = Contact(1, Estimates(0.001, 1.0))
    contact.introduce(offer(0, 0.0), rtt_s=0.04, ask_for_s=0.0, now=0.0)
    assert contact.misjudges(offer(6, 0.0), offer(0, 0.0), now=1.0)
    contact.report([offer(6, 0.0)], None, now=0.0)
    assert not contact.misjudges(offer(6, 0.0), offer(0, 0.0), now=1.0)
    assert contact.misjudges(offer(6, 0.001), offer(0, 0.0), now=1.0)
