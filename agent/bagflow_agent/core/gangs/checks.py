"""Refuses malformed messages about ranks. Each function raises ValueError, naming the fault."""

import math

from bagflow_common.errors import require
from bagflow_common.needs import RANK_PATTERNS, RANKS_FEATURE
from bagflow_proto.limits import MAX_RANKS
from bagflow_proto.v1.bag_pb2 import BagSpec
from bagflow_proto.v1.gang_pb2 import Delegation, GangMessage, Order, RoomQuery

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


def check_query(query: RoomQuery, peer: int) -> None:
    require(
        query.path[:1] == [peer] and len(set(query.path)) == len(query.path), "a query's path is not from its sender"
    )
    require(query.clock < MAX_CLOCK and _are_amounts(query.away_s), "a query's numbers are out of range")


def check_gang_message(message: GangMessage, writer: int, reader: int) -> None:
    vacancy = message.vacancy
    amounts = vacancy.free_in_s, vacancy.away_s, vacancy.uplink_bytes_per_s, message.status.ready_in_s
    require(message.clock < MAX_CLOCK and _are_amounts(*amounts), "a number about ranks is out of range")
    require(all(math.isfinite(it.seconds) for it in message.status.results), "a rank's run time is not finite")
    require(vacancy.room <= vacancy.capacity <= MAX_RANKS**2, "a vacancy's room is out of range")
    if message.HasField("order"):
        _check_order(message.order)
    elif message.HasField("delegation"):
        _check_delegation(message.delegation, writer, reader)


def _check_order(order: Order) -> None:
    amounts = order.start_in_s, order.run_s, order.uplink_bytes_per_s
    require(order.serial < MAX_SERIAL and _are_amounts(*amounts), "an order's numbers are out of range")
    count = len(order.launch.hosts) if order.HasField("launch") else MAX_RANKS
    ranks = set(order.ranks)
    require(0 < len(ranks) == len(order.ranks) and max(ranks) < count, "an order's ranks are out of range")


def _check_delegation(delegation: Delegation, writer: int, reader: int) -> None:
    for member in delegation.members:
        _check_order(member.order)
        require(member.path[:1] == [writer] and member.order.gang == delegation.gang, "a member is of another gang")
        require(0 not in member.order.ranks or member.path[-1] == reader, "a delegation is not for rank 0")
    ranks = sorted(rank for member in delegation.members for rank in member.order.ranks)
    agents = {member.path[-1] for member in delegation.members}
    is_whole = ranks == list(range(len(ranks))) and 0 < len(agents) == len(delegation.members)
    require(is_whole, "a gang's members do not have each rank once")


def _are_amounts(*numbers: float) -> bool:
    return all(0 <= number < math.inf for number in numbers)
