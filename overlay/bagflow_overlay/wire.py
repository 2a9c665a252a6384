"""Checks on what a neighbour sends. Each raises ValueError."""

import math

from bagflow_overlay.builders.survey import Member
from bagflow_overlay.view import Peer
from bagflow_overlay.vivaldi import position_from_wire
from bagflow_proto.v1.overlay_pb2 import Contact, Heartbeat, OverlayPlan, Sighting

MAX_CONTACTS = 64
MAX_ADDRESSES = 64
_MAX_ADDRESS_CHARS = 300  # a DNS name and a port
_MAX_LISTED = 1024


def check_spans(*spans_s: float) -> None:
    for span_s in spans_s:
        if not 0 <= span_s < math.inf:
            raise ValueError(f"{span_s} is not a length of time")


def check_heartbeat(beat: Heartbeat) -> None:
    check_spans(abs(beat.sent_s), abs(beat.echo_s), beat.held_s, beat.pulse.age_s)
    if not beat.pulse.root or len(beat.linked_sites) > _MAX_LISTED:
        raise ValueError("a heartbeat names no root, or too many sites")


def check_addresses(addresses: list[str]) -> list[str]:
    if len(addresses) > MAX_ADDRESSES or max(map(len, addresses), default=0) > _MAX_ADDRESS_CHARS:
        raise ValueError("an agent's addresses are too many or too long")
    return addresses


def peer_from_wire(contact: Contact, now: float) -> Peer:
    check_spans(contact.rtt_s, contact.age_s)
    if not contact.id:
        raise ValueError("a contact has no id")
    addresses = check_addresses(contact.addresses[:])
    position = position_from_wire(contact.position)
    return Peer(contact.id, addresses, position, contact.site or contact.id, now - contact.age_s, contact.full)


def member_from_wire(sighting: Sighting, now: float) -> Member:
    peers, rtts_s = sighting.peers[:], sighting.rtts_s[:]
    if len(peers) != len(rtts_s) or max(len(peers), len(sighting.unreachable)) > _MAX_LISTED:
        raise ValueError("a sighting's lists are too long or do not match")
    check_spans(*rtts_s)
    return Member(
        peer_from_wire(sighting.agent, now),
        sighting.number,
        dict(zip(peers, rtts_s, strict=True)),
        peers[: sighting.links],
        sighting.unreachable[:],
    )


def assignment_from_wire(plan: OverlayPlan, agent: int, max_degree: int) -> dict[int, list[str]]:
    """The neighbours that a plan gives an agent, with their addresses."""
    ids = plan.ids[:]
    if len(ids) != len(plan.members):
        raise ValueError("a plan's ids and members do not match")
    places = plan.members[ids.index(agent)].neighbours[:] if agent in ids else []
    if len(places) > max_degree or any(place >= len(ids) or ids[place] in (0, agent) for place in places):
        raise ValueError("a plan gives an agent impossible neighbours")
    return {ids[place]: check_addresses(plan.members[place].addresses[:]) for place in places}
