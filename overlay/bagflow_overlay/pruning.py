"""Dropping spare links without splitting the mesh.

An end that does not need a link puts it on trial: it ignores the pulses that come over it. Once a newer
pulse has come another way, it tells the peer, which does the same and then says goodbye. A link that
the mesh cannot do without fails its trial, and stays.
"""

from collections.abc import Container

from bagflow_overlay.links import USUAL_DEGREE, Neighbour
from bagflow_overlay.local import LocalState
from bagflow_proto.v1.overlay_pb2 import OverlayMessage


def prune(local: LocalState, wanted: Container[int], pinned: Container[int], now: float) -> list[Neighbour]:
    """Move every trial on. Returns the links whose peers should hear of a change at once."""
    links = list(local.links.open.values())
    before = [(link.wanted, link.may_drop) for link in links]
    for link in links:
        link.want(link.id in wanted or link.id in pinned)
    evicted = _evictions(links, pinned, local.view.favours_near, now)

    for link in links:
        unused = not (link.wanted or link.wanted_there)
        spare = link.id != local.pulse.parent and link.root == local.pulse.root and link.id not in pinned
        link.step_trial(link.id not in pinned and (unused or link.may_drop_there or link.id in evicted), spare, now)
        if spare and link.may_drop_there:
            if link.wanted:
                local.view.avoid(link.id, now)  # the peer has too many links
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
