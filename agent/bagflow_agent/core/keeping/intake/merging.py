"""Takes another keeper's entries into a bag that is kept here."""

from collections.abc import Sequence
from dataclasses import dataclass

from bagflow_agent.core.keeping.beacons import Beacons
from bagflow_agent.core.keeping.intake.recorder import Recorder
from bagflow_agent.core.keeping.tasks.gate import Gate
from bagflow_agent.core.keeping.tasks.window import Window
from bagflow_agent.core.keeping.term.authority import Authority
from bagflow_agent.core.keeping.term.marker import Marker
from bagflow_agent.core.log.journal import Journal
from bagflow_agent.core.log.state import BagState
from bagflow_agent.core.shared.context import Context
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.bag_pb2 import Entry, Head


@dataclass(slots=True)
class Merger:
    """Chooses the entries that may be merged now, and brings the keeper's parts up to date with them."""

    _context: Context
    _state: BagState
    _journal: Journal
    _window: Window
    _authority: Authority
    _marker: Marker
    _gate: Gate | None
    _recorder: Recorder
    _beacons: Beacons

    def mergeable(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        """Leaves out another ledger's entries with a success of a task that is running again.

        Merging that success would stop the second run, and leave its files half written.
        """
        now, state, claims, mergeable = self._context.now, self._state, self._window.claims, []
        if not entries or not self._authority.needs_leases or self._marker.is_barred:
            return entries
        running = claims.fresh(now) & state.unfinished
        if not self._marker.era:
            running &= state.issues.tasks
        for entry in entries:
            succeeded = unpack(entry.head.succeeded)
            claims.note_successes(succeeded, now)
            if not succeeded.intersect(running):
                mergeable.append(entry)
        return mergeable

    def merged(self, heads: Sequence[Head]) -> None:
        """Entries of an earlier keeper have arrived. Other agents may still hold the tasks that they add or reopen."""
        self._journal.await_safety(heads)
        self._marker.note_merge()
        if self._gate is not None:
            self._gate.block_new()
        added = self._window.follow_log(self._window.beyond_horizon())
        if self._authority.needs_leases or self._gate is not None:
            added |= self._window.inherit_upto(max(head.horizon for head in heads))
        # Only newly unfinished tasks get a lease, or a trickle of entries would put off every reissue.
        if any(head.round for head in heads):
            self._window.restart_leases()
        else:
            self._window.claims.postpone(added, self._context.now)
        self._recorder.merged(heads)
        self._beacons.hurry()
