"""Infers from the way that links end whether a neighbour has died, or this agent is cut off."""

from collections.abc import Collection

from bagflow_agent.core.shared.timing import FROZEN_S, LEASE_S, NEVER

# An agent that has this many neighbours again is not cut off, however many it has lost.
MOST_NEIGHBOURS_NEEDED = 2
# Within this time after a freeze, an agent has read everything that arrived meanwhile.
CATCHING_UP_S = 2.0


class Reach:
    """The neighbours that this agent has lost lately, and how."""

    def __init__(self) -> None:
        self.stalled_at = -NEVER
        self.slept_at = -NEVER  # when it last woke from a stall longer than a lease
        self._closed_at: dict[int, float] = {}
        self._heard_gone_at: dict[int, float] = {}
        self._silent_at: dict[int, float] = {}
        self._linked_at: dict[int, float] = {}  # of the latest links
        self._neighbours_needed = 0
        self.cut_off_at = -NEVER

    def stalled(self, for_s: float, now: float) -> None:
        if for_s > FROZEN_S:
            self.stalled_at = now
        if for_s > LEASE_S:
            self.slept_at = now

    def closed(self, now: float) -> list[int]:
        """The neighbours whose connections were closed lately without a goodbye, as by a process's death."""
        self._closed_at = {peer: at for peer, at in self._closed_at.items() if now < at + LEASE_S}
        return list(self._closed_at)

    def hear_of(self, gone: Collection[int], now: float) -> None:
        """Other agents have seen these agents' connections closed."""
        self._heard_gone_at = {agent: at for agent, at in self._heard_gone_at.items() if now < at + LEASE_S}
        self._heard_gone_at.update(dict.fromkeys(gone, now))

    def seems_dead(self, agent: int, now: float) -> bool:
        return now < max(self._closed_at.get(agent, -NEVER), self._heard_gone_at.get(agent, -NEVER)) + 2 * LEASE_S

    def linked(self, peer: int, now: float) -> None:
        self._closed_at.pop(peer, None)
        self._silent_at.pop(peer, None)
        self._linked_at = {other: at for other, at in self._linked_at.items() if now < at + LEASE_S} | {peer: now}

    def lost(self, peer: int, is_silent: bool, neighbours: Collection[int], now: float) -> None:
        # A link that closes just after this agent's own stall was dropped for its silence, so the peer lives.
        if not is_silent and now > self.stalled_at + CATCHING_UP_S:
            self.closed(now)
            self._closed_at[peer] = now
            return
        self._silent_at = {other: at for other, at in self._silent_at.items() if now < at + LEASE_S} | {peer: now}
        # Those lost before this peer came did not fall silent with it. They may even be its earlier lives.
        together = sum(at >= self._linked_at.get(peer, -NEVER) for at in self._silent_at.values())
        if together > 1:
            self.cut_off_at = now
            half = (together + len(neighbours) + 1) // 2
            self._neighbours_needed = max(self._neighbours_needed, min(half, MOST_NEIGHBOURS_NEEDED))

    @property
    def last_silence_at(self) -> float:
        """When the last neighbour was lost that has stayed silent since. It may be working on beyond a partition."""
        return max(self._silent_at.values(), default=-NEVER)

    def is_cut_off(self, neighbours: Collection[int]) -> bool:
        """Whether most neighbours fell silent together. They are then likely to be working on without this agent."""
        if len(neighbours) >= self._neighbours_needed:
            self._neighbours_needed = 0
        return self._neighbours_needed > 0

    def accept_losses(self) -> None:
        self._neighbours_needed = 0
        self._silent_at.clear()
