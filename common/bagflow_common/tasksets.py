"""Sets of task numbers, as they travel and as they are stored."""

from pyroaring import BitMap


def pack(tasks: BitMap) -> bytes:
    if not tasks:
        return b""
    tasks.run_optimize()
    return tasks.serialize()


def unpack(packed: bytes) -> BitMap:
    """Raises ValueError if the bytes are no set."""
    return BitMap.deserialize(packed) if packed else BitMap()


def span(first: int, last: int) -> BitMap:
    return BitMap(range(first, last + 1))
