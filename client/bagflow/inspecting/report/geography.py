"""Which site each agent is at, and where to draw it."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from bagflow.inspecting.records import Link
from bagflow.inspecting.report.history import BagHistory, Floats

GONE = "(agents that left)"
# Unlabelled agents this near to each other share a site.
SITE_RTT_MS = 3.0
_LAYOUT_ROUNDS = 60


def natural_order(name: str) -> list[tuple[str, int]]:
    """So that node2 comes before node10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]{0,18})", name)]


def find_sites(history: BagHistory) -> dict[str, str]:
    """Every agent's site, in the order in which charts list the agents."""
    sites = sites_of({name: member.site for name, member in history.agents.items()}, history.links)
    gone = {*history.spans, *(giver for giver, _ in history.moves)} - sites.keys()
    return sites | dict.fromkeys(sorted(gone, key=natural_order), GONE)


def sites_of(labels: Mapping[str, str | None], links: Sequence[Link]) -> dict[str, str]:
    """Each agent's label or else the name of the group near it, in the order of sites and then of agents."""
    near: dict[str, list[str]] = {name: [] for name in labels}
    for link in links:
        if link.rtt_ms < SITE_RTT_MS:
            near[link.a].append(link.b)
            near[link.b].append(link.a)
    sites = {name: site for name, site in labels.items() if site}
    for first in sorted(near.keys() - sites.keys(), key=natural_order):
        waiting = [first]
        while waiting:
            if (name := waiting.pop()) not in sites:
                sites[name] = f"near {first}"
                waiting += near[name]
    return dict(sorted(sites.items(), key=lambda pair: [*map(natural_order, pair[::-1])]))


def lay_out(names: Sequence[str], links: Sequence[Link]) -> Floats:
    """Points whose distances follow the round trips along the overlay: classical scaling, then stress majorization."""
    count, index = len(names), {name: position for position, name in enumerate(names)}
    if count < 2:
        return np.zeros((count, 2))
    rtts_ms = np.full((count, count), np.inf, dtype=np.float32)
    for link in links:
        rtts_ms[index[link.a], index[link.b]] = rtts_ms[index[link.b], index[link.a]] = max(link.rtt_ms, 0.01)
    np.fill_diagonal(rtts_ms, 0)
    for via in range(count):
        np.minimum(rtts_ms, rtts_ms[:, via, None] + rtts_ms[via], out=rtts_ms)
    rtts_ms[np.isinf(rtts_ms)] = 2 * rtts_ms[np.isfinite(rtts_ms)].max() or 1
    # To scale, a site would be one dot beside an ocean.
    wanted = np.cbrt(rtts_ms)
    squares = wanted**2 - (wanted**2).mean(axis=0)
    weights, axes = np.linalg.eigh((squares.mean(axis=1, keepdims=True) - squares) / 2)
    points = axes[:, :-3:-1] * np.sqrt(np.abs(weights[:-3:-1]))
    points += np.random.default_rng(0).normal(0, 0.02 * wanted.max(), points.shape)  # parts agents that coincide
    for _ in range(_LAYOUT_ROUNDS):
        x, y = points.T
        ratios = wanted / np.maximum(np.hypot(x[:, None] - x, y[:, None] - y), 1e-6)
        points = (ratios.sum(axis=1, keepdims=True) * points - ratios @ points) / count
    return np.asarray(points, dtype=np.float64)
