"""Which agents to tell a neighbour about."""

from bagflow_overlay.links import Neighbour
from bagflow_overlay.local import LocalState
from bagflow_overlay.view import KnownAgent, guess_s

_NEAR_TIPS = 5
_NEAR_POOL = 12
_RANDOM_INTRODUCTIONS = 3
_MAX_TOLD = 256
# These chances apply to each heartbeat, so an agent with eight neighbours hears a few of each kind every second.
_TIP_CHANCE = 0.4
_SHUFFLE_CHANCE = 0.4


def for_heartbeat(local: LocalState, link: Neighbour) -> list[KnownAgent]:
    if not link.told:
        return introductions(local, link) + tips(local, link)
    if link.seeks and local.rng.random() < _TIP_CHANCE:
        return tips(local, link)
    return local.view.sample(1) if local.rng.random() < _SHUFFLE_CHANCE else []


def introductions(local: LocalState, link: Neighbour) -> list[KnownAgent]:
    """Enough agents for a new or refused neighbour to find other links."""
    members = [other.peer for other in _members(local)]
    return _news(link, local.rng.sample(members, min(len(members), 2)) + local.view.sample(_RANDOM_INTRODUCTIONS))


def tips(local: LocalState, link: Neighbour) -> list[KnownAgent]:
    """The agents that seem nearest to the neighbour, unless it has been told of them."""
    if not local.view.favours_near:
        return _news(link, local.view.sample(_NEAR_TIPS))
    there, link_s, measured = link.peer.position, link.rtt.floor_s, local.view.measured

    peers = local.view.peers | {other.id: other.peer for other in _members(local)}
    guesses = [
        # Two sides of a triangle bound the third.
        (guess_s(there.gap_s(peer.position) if link.greeted else 0.0, abs(rtt_s - link_s), rtt_s + link_s), id_)
        for id_, peer in peers.items()
        if (rtt_s := measured(peer))
    ]
    nearest = [peers[id_] for _, id_ in sorted(guesses)[:_NEAR_POOL]]
    return _news(link, [peer for peer in nearest if peer.id not in link.told][:_NEAR_TIPS])


def _members(local: LocalState) -> list[Neighbour]:
    return [link for link in local.links.open.values() if link.greeted and link.peer.addresses]


def _news(link: Neighbour, peers: list[KnownAgent]) -> list[KnownAgent]:
    if len(link.told) > _MAX_TOLD:
        link.told.clear()
    news = {peer.id: peer for peer in peers if peer.id != link.id and peer.id not in link.told}
    link.told.update(news)
    return list(news.values())
