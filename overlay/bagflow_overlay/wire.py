"""Checks on what a neighbour sends. Each raises ValueError."""

import math

from bagflow_overlay.view import KnownAgent
from bagflow_overlay.vivaldi import position_from_wire
from bagflow_proto.v1.overlay_pb2 import Contact, Heartbeat

MAX_CONTACTS = 64
MAX_ADDRESSES = 64
_MAX_ADDRESS_CHARS = 300  # a DNS name and a port
MAX_LISTED = 1024


def check_spans(*spans_s: float) -> None:
    for span_s in spans_s:
        if not 0 <= span_s < math.inf:
            raise ValueError(f"{span_s} is not a length of time")


def check_heartbeat(beat: Heartbeat) -> None:
    check_spans(abs(beat.sent_s), abs(beat.echo_s), beat.held_s, beat.pulse.age_s)
    if not beat.pulse.root or len(beat.linked_sites) > MAX_LISTED:
        raise ValueError("a heartbeat names no root, or too many sites")


def check_addresses(addresses: list[str]) -> list[str]:
    if len(addresses) > MAX_ADDRESSES or max(map(len, addresses), default=0) > _MAX_ADDRESS_CHARS:
        raise ValueError("an agent's addresses are too many or too long")
    return addresses


def peer_from_wire(contact: Contact, now: float) -> KnownAgent:
    check_spans(contact.rtt_s, contact.age_s)
    if not contact.id:
        raise ValueError("a contact has no id")
    addresses = check_addresses(contact.addresses[:])
    position = position_from_wire(contact.position)
    return KnownAgent(contact.id, addresses, position, contact.site or contact.id, now - contact.age_s, contact.full)
