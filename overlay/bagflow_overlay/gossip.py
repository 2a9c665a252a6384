"""Which agents to tell a neighbour about."""

from bagflow_overlay.links import Neighbour
from bagflow_overlay.local import Local
from bagflow_overlay.view import Peer

_NEAR_TIPS = 5
_RANDOM_INTRODUCTIONS = 5
_MAX_TOLD = 256
# Tips take a sort of the view. A new neighbour is probably still searching; an old one gets them now and then.
_YOUNG_S = 5.0
_TIP_CHANCE = 0.15


def for_heartbeat(local: Local, link: Neighbour, now: float) -> list[Peer]:
    if not link.told:
        return introductions(local, link) + (tips(local, link) if link.greeted else [])
    if now - link.staged_at < _YOUNG_S or local.rng.random() < _TIP_CHANCE:
        return tips(local, link) + local.view.sample(1)
    return local.view.sample(1)


def introductions(local: Local, link: Neighbour) -> list[Peer]:
    """For a new or refused link: enough agents to go on with."""
    members = [other.peer for other in local.links.open.values() if other.greeted and other.peer.addresses]
    return _news(link, local.rng.sample(members, min(len(members), 2)) + local.view.sample(_RANDOM_INTRODUCTIONS))


def tips(local: Local, link: Neighbour) -> list[Peer]:
    """The agents that seem nearest to the neighbour, unless it has been told of them."""
    there, link_s, measured_s = link.peer.position, link.rtt.floor_s, local.view.measured_s

    def distance_s(peer: Peer) -> float:
        estimate_s = there.rtt_s(peer.position)
        if rtt_s := measured_s.get(peer.id):  # two sides of a triangle bound the third
            return min(max(estimate_s, abs(rtt_s - link_s)), rtt_s + link_s)
        return estimate_s

    return _news(link, sorted(local.view.peers.values(), key=distance_s)[: _NEAR_TIPS + 1])


def _news(link: Neighbour, peers: list[Peer]) -> list[Peer]:
    if len(link.told) > _MAX_TOLD:
        link.told.clear()
    news = {peer.id: peer for peer in peers if peer.id != link.id and peer.id not in link.told}
    link.told.update(news)
    return list(news.values())
