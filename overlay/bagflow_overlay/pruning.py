"""Dropping spare links without splitting the mesh.

An end that wants rid of a link puts it on trial: it ignores the pulses that come over it. Once a newer
pulse has come another way, it tells the peer, which does the same and then says goodbye. A link that
the mesh cannot do without fails its trial, and stays.
"""

from collections.abc import Container

from bagflow_overlay.links import CALM_HEARTBEAT_S, USUAL_DEGREE, Neighbour
from bagflow_overlay.local import Local
from bagflow_proto.v1.overlay_pb2 import OverlayMessage

# Well short of the root's timeout, since a trial of a bridge keeps pulses from all that is behind it.
_TRIAL_S = 3 * CALM_HEARTBEAT_S
_MAX_RETRIAL_S = 120.0


def prune(local: Local, wanted: Container[int], pinned: Container[int], now: float) -> list[Neighbour]:
    """Move every trial on. Returns the links whose peers should hear of a change at once."""
    links = list(local.links.open.values())
    before = [(link.wanted, link.may_drop) for link in links]
    for link in links:
        link.wanted = link.id in wanted or link.id in pinned
    evicted = _evictions(links, pinned, local.view.favours_near, now)

    for link in links:
        unused = not (link.wanted or link.wanted_there)
        if link.id in pinned or not (unused or link.may_drop_there or link.id in evicted):
            link.on_trial_until = min(link.on_trial_until, now)
        elif now >= link.next_trial_at:
            link.trials += 1
            link.on_trial_until = now + _TRIAL_S
            link.next_trial_at = link.on_trial_until + min(_TRIAL_S * link.trials**2, _MAX_RETRIAL_S)
        spare = link.id != local.pulse.parent and link.root == local.pulse.root and link.id not in pinned
        link.may_drop = spare and now < link.on_trial_until
        if spare and link.may_drop_there:
            if link.wanted:
                local.view.avoid(link.id, now)  # it is crowded
            local.links.say_goodbye(link, OverlayMessage(), now)
    return [link for link, told in zip(links, before, strict=True) if (link.wanted, link.may_drop) != told]


def _evictions(links: list[Neighbour], pinned: Container[int], favours_near: bool, now: float) -> set[int]:
    """The links that a crowded agent gives up although one end has a use for them."""
    excess = len(links) - USUAL_DEGREE
    if excess <= 0:
        return set()
    candidates = [
        link
        for link in links
        if link.id not in pinned and link.greeted and not link.on_trial_until <= now < link.next_trial_at
    ]
    candidates.sort(
        key=lambda link: (
            link.on_trial_until <= now,
            link.wanted,
            link.is_lifeline,
            link.wanted_there,
            -link.rtt.floor_s if favours_near else 0.0,
        )
    )
    return {link.id for link in candidates[:excess] if not link.wanted}
