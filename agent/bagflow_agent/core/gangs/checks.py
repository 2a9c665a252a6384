"""Refuses malformed messages about ranks. Each function raises ValueError, naming the fault."""

import math

from bagflow_common.errors import require
from bagflow_common.needs import RANK_PATTERNS, RANKS_FEATURE
from bagflow_proto.limits import MAX_RANKS
from bagflow_proto.v1.bag_pb2 import BagSpec
from bagflow_proto.v1.gang_pb2 import Call, Charge, Order, Parley

# Clocks and serials must be able to go on growing.
MAX_CLOCK = 2**62
MAX_SERIAL = 2**31


def check_ranks(spec: BagSpec) -> None:
    ranks = spec.ranks
    require(0 < ranks.count <= MAX_RANKS, f"a task has from 1 to {MAX_RANKS:,} ranks")
    require(ranks.pattern in RANK_PATTERNS, "the pattern of the ranks is unknown")
    require(0 <= ranks.link_threshold <= 1 and 0 <= ranks.split_threshold <= 1, "a threshold is not a fraction")
    require(not spec.HasField("calls"), "only commands can have ranks")
    require(RANKS_FEATURE in spec.features, "a bag with ranks does not list that feature")


def check_call(call: Call, peer: int) -> None:
    require(call.path[:1] == [peer] and len(set(call.path)) == len(call.path), "a call's path is not from its sender")
    require(call.clock < MAX_CLOCK and _are_amounts(call.away_s), "a call's numbers are out of range")


def check_parley(parley: Parley, writer: int, reader: int) -> None:
    vacancy = parley.vacancy
    amounts = vacancy.free_in_s, vacancy.away_s, vacancy.uplink_bytes_per_s, parley.standing.ready_in_s
    require(parley.clock < MAX_CLOCK and _are_amounts(*amounts), "a number about ranks is out of range")
    require(vacancy.room <= vacancy.capacity <= MAX_RANKS**2, "a vacancy's room is out of range")
    if parley.HasField("order"):
        _check_order(parley.order)
    elif parley.HasField("charge"):
        _check_charge(parley.charge, writer, reader)


def _check_order(order: Order) -> None:
    amounts = order.start_in_s, order.run_s, order.uplink_bytes_per_s
    require(order.serial < MAX_SERIAL and _are_amounts(*amounts), "an order's numbers are out of range")
    count = len(order.launch.hosts) if order.HasField("launch") else MAX_RANKS
    ranks = set(order.ranks)
    require(0 < len(ranks) == len(order.ranks) and max(ranks) < count, "an order's ranks are out of range")


def _check_charge(charge: Charge, writer: int, reader: int) -> None:
    for member in charge.members:
        _check_order(member.order)
        require(member.path[:1] == [writer] and member.order.gang == charge.gang, "a member is of another gang")
        require(0 not in member.order.ranks or member.path[-1] == reader, "a charge is not for rank 0")
    ranks = sorted(rank for member in charge.members for rank in member.order.ranks)
    agents = {member.path[-1] for member in charge.members}
    is_whole = ranks == list(range(len(ranks))) and 0 < len(agents) == len(charge.members)
    require(is_whole, "a gang's members do not have each rank once")


def _are_amounts(*numbers: float) -> bool:
    return all(0 <= number < math.inf for number in numbers)
