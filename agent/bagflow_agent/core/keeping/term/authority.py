"""Whether a keeper can be sure that no other keeper has taken its place."""

from bagflow_agent.core.keeping.term.copies import Copies
from bagflow_agent.core.keeping.term.marker import Marker
from bagflow_agent.core.log.issues import needs_leases
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import LEASE_S, NEVER
from bagflow_agent.core.versions import Version, covers
from bagflow_proto.v1.bag_pb2 import BagSpec

# A keeper gives no leases once a copy has been silent this long. The copy takes over after five seconds
# of silence and then waits, so the last lease ends before the new keeper lets a task start elsewhere.
COPY_SILENCE_S = 3.0
# A keeper that is cut off leaves the marker to the rest of the mesh for this long. Both copies take over sooner.
YIELD_S = 4.0


class Authority:
    """Decides whether the keeper may give leases and permits, release tasks, and contend for the marker."""

    def __init__(
        self, context: Context, copies: Copies, marker: Marker, spec: BagSpec, silent_since: float, rival: int
    ) -> None:
        self.needs_leases = needs_leases(spec)
        self.is_suspended = False  # as of the last step, it was cut off, or barred by the marker
        self._context = context
        self._copies = copies
        self._marker = marker
        # Under --at-most-once there is no marker, since the grantor keeps a second keeper from starting anything.
        self._has_marker = self.needs_leases and not spec.at_most_once
        self._yield_s = NEVER if spec.at_most_once else YIELD_S
        self._inherited_leases_end_at = silent_since + LEASE_S
        self._unmerged_rival = rival
        self._probe: Version = {}
        self._confirmed_at = context.now
        self._unsure_until = -NEVER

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
    def may_give_leases(self) -> bool:
        return self._marker.allows_leases and self._may_contend

    @property
    def may_permit_reissued(self) -> bool:
        """A task changes hands only once the leases that the last keeper gave have ended."""
        return self.may_give_leases and not self.is_suspended and self._inherited_leases_end_at <= self._context.now

    @property
    def may_release(self) -> bool:
        is_unsure = self.needs_leases and (self.is_cut_off or self.may_be_replaced or self._unmerged_rival)
        return not is_unsure and self._marker.allows_leases

    def doubt(self, probe: Version) -> None:
        """This agent was frozen or cut off. Only a copy that still follows it will store `probe`, a new entry."""
        self._probe, self._unsure_until = probe, self._context.now + LEASE_S

    def review_suspension(self) -> bool:
        """Returns whether a suspension has just ended."""
        was_suspended = self.is_suspended
        self.is_suspended = self.needs_leases and (self.is_cut_off or self._marker.is_barred)
        return was_suspended and not self.is_suspended

    def review_rival(self, known: Version) -> None:
        """Only its log tells which tasks an outbid keeper has released. That is awaited until its leases have ended."""
        if self._unmerged_rival:
            partner = self._copies.partners.get(self._unmerged_rival)
            is_merged = partner and partner.exchange.theirs and covers(known, partner.exchange.theirs)
            if is_merged or self._inherited_leases_end_at <= self._context.now:
                self._unmerged_rival = 0

    def contest_marker(self) -> None:
        if self._has_marker:
            self._marker.contest()

    def step_marker(self, is_under_way: bool) -> None:
        if self._copies.take_loss():
            self.contest_marker()
        if not is_under_way:
            self._marker.step_idle()
        elif self._can_run_tasks and (self._marker.is_owned or self._may_contend):
            self._marker.step(self._may_have_missed_all)

    @property
    def _can_run_tasks(self) -> bool:
        """A lone agent without slots must leave the marker to the other side, which would otherwise wait for ever."""
        return bool(self._context.me.slots or self._context.overlay.neighbours)

    @property
    def _may_have_missed_all(self) -> bool:
        """Whether this agent was frozen or cut off, and no copy has followed it since."""
        slept_at = self._context.reach.slept_at
        return bool(self._probe) or (self._confirmed_at < slept_at and self._context.now < slept_at + 3 * LEASE_S)

    @property
    def _may_contend(self) -> bool:
        """A keeper that would give no leases anyway must leave the marker to a keeper that would."""
        neighbours, now = self._context.overlay.neighbours, self._context.now
        links = [neighbours[peer] for peer in self._copies.chosen() if peer in neighbours]
        hears_copies = all(now < link.heard_at + COPY_SILENCE_S + link.rtt_s for link in links)
        return hears_copies and not self.may_be_replaced and not self.is_cut_off
