"""Whether a keeper can be sure that no other has taken its place, and so may give leases and permits."""

from bagflow_agent.core.context import Context
from bagflow_agent.core.keeping.copies import Copies
from bagflow_agent.core.leases.marker import Marker
from bagflow_agent.core.log.versions import Version, covers
from bagflow_agent.core.timing import LEASE_S, NEVER

# A copy takes over after five seconds of silence, and then waits. Leases given up to this point end before that.
COPY_SILENCE_S = 3.0
# A keeper that is cut off leaves the marker to the rest of the mesh for this long. Both copies take over sooner.
YIELD_S = 4.0


class Authority:
    def __init__(self, context: Context, copies: Copies, marker: Marker, is_at_most_once: bool) -> None:
        self._yield_s = NEVER if is_at_most_once else YIELD_S  # such a bag has no marker
        self._marker = marker
        self._confirmed_at = context.now
        self._context = context
        self._copies = copies
        self._probe: Version = {}
        self._unsure_until = -NEVER

    def doubt(self, probe: Version) -> None:
        """This agent was frozen or cut off. Only a copy that still follows it will store `probe`, a new entry."""
        self._probe, self._unsure_until = probe, self._context.now + LEASE_S

    @property
    def may_be_replaced(self) -> bool:
        partners = self._copies.partners.values()
        if self._probe and any(covers(partner.exchange.theirs, self._probe) for partner in partners):
            self._probe, self._unsure_until, self._confirmed_at = {}, -NEVER, self._context.now
        return self._context.now < self._unsure_until

    @property
    def is_cut_off(self) -> bool:
        reach = self._context.reach
        is_yielding = self._context.now - reach.cut_off_at < self._yield_s
        return reach.is_cut_off(self._context.overlay.neighbours) and is_yielding

    @property
    def may_have_missed_all(self) -> bool:
        """Whether it was frozen, and no copy has followed it since."""
        slept_at = self._context.reach.slept_at
        return bool(self._probe) or (self._confirmed_at < slept_at and self._context.now < slept_at + 3 * LEASE_S)

    @property
    def is_sure(self) -> bool:
        return self._marker.allows_leases and self.may_contend

    @property
    def may_contend(self) -> bool:
        """A keeper that would give no leases anyway must leave the marker to one that would."""
        neighbours, now = self._context.overlay.neighbours, self._context.now
        links = [neighbours[peer] for peer in self._copies.chosen() if peer in neighbours]
        hears_copies = all(now < link.heard_at + COPY_SILENCE_S + link.rtt_s for link in links)
        return hears_copies and not self.may_be_replaced and not self.is_cut_off
