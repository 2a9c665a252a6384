"""How much of a task's traffic leaves a site that has a block of consecutive ranks."""

import math
from functools import lru_cache

from bagflow_agent.core.gangs.placement.terms import Pattern, Request


def share_leaving(request: Request, first: int, count: int) -> float:
    """In units of one rank's traffic. Traffic without a pattern is taken to be all-to-all."""
    ranks = request.ranks
    if count == ranks:
        return 0.0
    if request.pattern is Pattern.MASTER_WORKER:
        return count if first else ranks - count  # rank 0 answers each worker in kind
    if request.pattern is Pattern.MESH2D:
        return _edges_cut(ranks, first, first + count) / 4
    return count * (ranks - count) / (ranks - 1)


def bytes_leaving(request: Request, first: int, count: int) -> float:
    return request.traffic_bytes_per_s * share_leaving(request, first, count)


@lru_cache(maxsize=256)
def mesh_columns(ranks: int) -> int:
    """The squarest grid, with no more columns than rows. Ranks fill it row by row."""
    return next(columns for columns in range(math.isqrt(ranks), 0, -1) if ranks % columns == 0)


def _edges_cut(ranks: int, first: int, end: int) -> int:
    columns = mesh_columns(ranks)
    upwards = max(0, min(end, first + columns) - max(first, columns))
    downwards = max(0, min(end, ranks - columns) - max(first, end - columns))
    return upwards + downwards + bool(first % columns) + bool(end % columns)
