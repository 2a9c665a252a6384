"""An agent's links: which are alive, which may carry work, and how one ends."""

import enum
import math
from collections.abc import Sequence

from bagflow_overlay.actions import Action, Close, Say
from bagflow_overlay.latency import MAX_RTT_S, RttFilter
from bagflow_overlay.redial import Redial
from bagflow_overlay.view import KnownAgent
from bagflow_overlay.vivaldi import Position
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.overlay_pb2 import Goodbye, Heartbeat, OverlayMessage

MAX_DEGREE = 12
# Above this an agent sheds a link, so that it can always make a better one before it breaks another.
USUAL_DEGREE = MAX_DEGREE - 1
# The last places are kept for peers that are nearer than most of an agent's neighbours.
FAR_DEGREE = MAX_DEGREE - 2
# The limit for peers that have no other way in, such as workers behind a login node.
MAX_LINKS = 256
HEARTBEAT_S = 1.25
_SILENCE_S = 4 * HEARTBEAT_S
# Heartbeats are all that an idle agent does, so they slow down once its links have not changed for a while.
CALM_HEARTBEAT_S = _SILENCE_S / 2.5
CALM_AFTER_S = 15.0
_SILENCE_RTTS = 4
# A peer answers a goodbye after whatever it has queued. A link with no answer after this long is closed.
_MAX_DRAIN_S = 120.0
# A trial ends well before the root's timeout, since a trial of a bridge keeps pulses from all the agents behind it.
_TRIAL_S = 3 * CALM_HEARTBEAT_S
_MAX_RETRIAL_S = 120.0


class LinkStage(enum.Enum):
    """Only an open link carries new work."""

    WAITING = enum.auto()  # this agent is full, and the peer has yet to say whether it insists
    OPEN = enum.auto()
    DRAINING = enum.auto()  # this end has said goodbye


class Neighbour:
    """One link. Outside the overlay only `info`, `rtt` and `rtt_s` are of use."""

    def __init__(self, info: AgentInfo, rtt_s: float, now: float, *, dialled: bool = False) -> None:
        self.info = info
        self.id = info.id
        self.dialled = dialled
        self.rtt = RttFilter(rtt_s)
        self.rtt_s = self.rtt.median_s
        self.stage = LinkStage.WAITING
        self.staged_at = now
        self.heard_at = now
        self.redial: Redial | None = None  # what it was dialled for, until the peer has accepted it
        self.insisting = False
        # As of the peer's last heartbeat.
        self.peer = KnownAgent(info.id, list(info.addresses), Position(), info.id, now)
        self.greeted = False
        self.site_hops = 0
        self.seeks = False
        self.linked_sites: Sequence[int] = ()
        self.root = 0
        self.wanted_there = True
        self.may_drop_there = False
        self._echo_s = 0.0
        # What this end has told the peer.
        self.wanted = True
        self.may_drop = False
        self.told: set[int] = set()
        # While this end tries to do without the link, it takes no pulse from it.
        self.on_trial_until = -math.inf
        self.next_trial_at = -math.inf
        self._trials = 0

    def dialled_for(self, redial: Redial | None, insists: bool) -> None:
        self.redial, self.insisting = redial, insists

    def heard(self, at: float) -> None:
        self.heard_at = at

    def step_trial(self, is_unneeded: bool, is_spare: bool, now: float) -> None:
        """Try to do without an unneeded link, ever more rarely. It `is_spare` if the pulse comes another way."""
        if not is_unneeded:
            self.on_trial_until = min(self.on_trial_until, now)
        elif now >= self.next_trial_at:
            self._trials += 1
            self.on_trial_until = now + _TRIAL_S
            self.next_trial_at = self.on_trial_until + min(_TRIAL_S * self._trials**2, _MAX_RETRIAL_S)
        self.may_drop = is_spare and now < self.on_trial_until

    def want(self, is_wanted: bool) -> None:
        self.wanted = is_wanted

    def hear(self, beat: Heartbeat, position: Position, now: float) -> None:
        if beat.HasField("echo_s") and 0 <= (sample_s := now - beat.echo_s - beat.held_s) < MAX_RTT_S:
            self.rtt.add(sample_s)
            self.rtt_s = self.rtt.median_s
        self.greeted = True
        self._echo_s = beat.sent_s
        self.peer.position, self.peer.site, self.peer.seen_at = position, beat.site, now
        self.site_hops, self.linked_sites, self.root = beat.site_hops, beat.linked_sites[:], beat.pulse.root
        self.peer.full = len(self.linked_sites) >= FAR_DEGREE
        self.wanted_there, self.may_drop_there, self.seeks = beat.wanted, beat.may_drop, beat.seeks

    def address(self, beat: Heartbeat, now: float) -> None:
        """Add to a heartbeat what is particular to this link."""
        if self.greeted:
            beat.echo_s, beat.held_s = self._echo_s, now - self.peer.seen_at
        beat.wanted, beat.may_drop, beat.insists = self.wanted, self.may_drop, self.insisting

    @property
    def is_lifeline(self) -> bool:
        """Whether the peer, which nobody can dial, would otherwise be one failure from being cut off."""
        return not self.peer.addresses and len(self.linked_sites) <= 2

    @property
    def dead_at(self) -> float:
        silent_at = self.heard_at + _SILENCE_S + _SILENCE_RTTS * self.rtt_s
        return silent_at if self.stage is LinkStage.OPEN else min(silent_at, self.staged_at + _MAX_DRAIN_S)


class LinkTable:
    """All of an agent's links. `revision` counts the changes to the open ones."""

    def __init__(self, actions: list[Action]) -> None:
        self._actions = actions
        self.all: dict[int, Neighbour] = {}
        self.open: dict[int, Neighbour] = {}
        self.revision = 0

    def admit(self, link: Neighbour) -> None:
        link.stage = LinkStage.OPEN
        self.open[link.id] = link
        self.revision += 1

    def say_goodbye(self, link: Neighbour, message: OverlayMessage, now: float) -> None:
        """Take no new work over the link, but go on reading it."""
        self._retire(link)
        if link.stage is not LinkStage.DRAINING:
            link.stage, link.staged_at = LinkStage.DRAINING, now
            message.goodbye.SetInParent()
            self._actions.append(Say(link.id, message))

    def close(self, link: Neighbour, reason: Goodbye.Reason, now: float, *, is_silent: bool) -> None:
        self.say_goodbye(link, OverlayMessage(goodbye=Goodbye(reason=reason)), now)
        self._actions.append(Close(link.id, is_silent))
        del self.all[link.id]

    def forget(self, link: Neighbour) -> None:
        """The connection is gone. Messages for it must not go out on a later link to the same peer."""
        self._retire(link)
        del self.all[link.id]
        self._actions[:] = [act for act in self._actions if not (isinstance(act, Say) and act.peer == link.id)]

    def excuse(self, stalled_s: float, now: float) -> None:
        """Time in which this agent was stalled does not count as its neighbours' silence."""
        for link in self.all.values():
            link.heard(min(link.heard_at + stalled_s, now))

    def _retire(self, link: Neighbour) -> None:
        if self.open.pop(link.id, None):
            self.revision += 1
