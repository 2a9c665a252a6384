"""How much of each of a bag's logs a ledger holds."""

from typing import NamedTuple, TypeAlias

from bagflow_proto.v1 import bag_pb2


class Keepership(NamedTuple):
    """One agent's term as a bag's keeper, which also names the log that it writes. The greater of two prevails."""

    term: int
    keeper: int


Version: TypeAlias = dict[Keepership, int]


def keepership_of(stamp: bag_pb2.Stamp) -> Keepership:
    return Keepership(stamp.term, stamp.keeper)


def decode_version(message: bag_pb2.Version) -> Version:
    return {keepership_of(stamp): stamp.number for stamp in message.stamps}


def encode_version(version: Version) -> bag_pb2.Version:
    return bag_pb2.Version(
        stamps=[bag_pb2.Stamp(term=log.term, keeper=log.keeper, number=number) for log, number in version.items()]
    )


def covers(version: Version, other: Version) -> bool:
    return all(version.get(log, 0) >= number for log, number in other.items())
