"""One agent's decisions: events and time in, effects out. The daemon and the simulator both drive it.

Events are cheap and send nothing. A driver calls `step` after each batch of them, and at `wake_at`.
"""

import random
from collections.abc import Iterable, Mapping, Sequence

from bagflow_agent.core.checks import check_spec
from bagflow_agent.core.effects import Effect, MarkerNews, Ran, Send, SwapMarker
from bagflow_agent.core.inbox import Inbox
from bagflow_agent.core.keeping.keeper import Keeper
from bagflow_agent.core.keeping.stored.stored_bags import StoredBags
from bagflow_agent.core.keeping.term.marker import reply_as_proxy
from bagflow_agent.core.lifecycle.invariants import InvariantError
from bagflow_agent.core.lifecycle.stories import Stories
from bagflow_agent.core.locality.adverts import Adverts
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.pipelines.pipelines import Pipelines
from bagflow_agent.core.routing.routes import Routes
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.entries import blobs_of
from bagflow_agent.core.shared.outbox import Outbox
from bagflow_agent.core.shared.timing import FROZEN_S, NEVER, STALL_S
from bagflow_agent.core.shared.tuning import DEFAULT_TUNING, Tuning
from bagflow_agent.core.versions import Version
from bagflow_agent.core.workload.departure import Departure
from bagflow_agent.core.workload.workload import TaskPosition, Workload
from bagflow_common.errors import Refused
from bagflow_common.needs import RANKS_FEATURE
from bagflow_overlay.actions import Close, Dial, RttProbe, Say
from bagflow_overlay.overlay import Overlay
from bagflow_proto.v1.agent_pb2 import AgentInfo, OverlayKind
from bagflow_proto.v1.bag_pb2 import BagSpec, Entry, Head, Result, Task
from bagflow_proto.v1.client_pb2 import BagStatus, Share
from bagflow_proto.v1.peer_pb2 import Beacon, Frame


class Node:
    """The core's only entrance. A driver tells it of events, steps it, and reads from it, but assigns nothing."""

    def __init__(
        self,
        me: AgentInfo,
        *,
        seeds: Sequence[str],
        overlay: OverlayKind,
        rng: random.Random,
        now: float,
        stored: Mapping[str, Iterable[Head]] | None = None,
        forgotten: Iterable[str] = (),
        alone: bool = False,
        crashed: bool = False,
        ends_at: float | None = None,
        unix_offset_s: float = 0.0,
        tuning: Tuning = DEFAULT_TUNING,
        stories: Stories | None = None,
    ) -> None:
        """`alone` says that no other agent can hold the stored bags, so they need no waiting for.

        `crashed` says that the last agent on this ledger did not stop cleanly, so one of its tasks may have killed it.
        """
        self.me = me
        me.features.append(RANKS_FEATURE)
        self.overlay = Overlay(me, seeds, overlay, rng, now)
        self.wake_at = now
        self.changed_bags: list[str] = []  # no other bag's keeper has had news in the last step
        self._outbox = Outbox(me.id, tuning)
        ends_at = NEVER if ends_at is None else ends_at
        self._context = Context(me, self.overlay, self._outbox, rng, now, ends_at, tuning, stories, unix_offset_s)
        self._adverts = Adverts(self.overlay, self._outbox)
        self._routes = Routes(self._context, forgotten)
        self._stored_bags = StoredBags(self._context, self._routes, stored or {}, alone, crashed)
        self._workload = Workload(self._context, self._routes, self._stored_bags.keepers, self._adverts)
        self._pipelines = Pipelines(self._context, self._routes, self._stored_bags)
        self._inbox = Inbox(
            self._context, self._routes, self._adverts, self._stored_bags, self._workload, self._pipelines
        )
        self._departure: Departure | None = None
        self._revision = self.overlay.revision

    def step(self, now: float) -> list[Effect]:
        context, stored_bags, workload = self._context, self._stored_bags, self._workload
        if context.illegal_transitions:
            # A driver may outlive an event that raised. The node could then claim a lost task for ever.
            raise context.illegal_transitions[0]
        self._advance(now)
        closes = self._step_overlay(now)
        if self._revision != self.overlay.revision:
            self._revision = self.overlay.revision
            stored_bags.quiet.links_changed()
            self._adverts.links_changed()
            self._pipelines.links_changed()
        if self._adverts.wake_at <= now:
            self._adverts.step(now)
        if workload.holdings:
            workload.report()
        if context.awake or stored_bags.wake_at <= now:
            for beacon in stored_bags.step():
                self._announce(beacon)
        self.changed_bags = stored_bags.roles.take_changed()
        if context.related or self._pipelines.wake_at <= now:
            self._pipelines.step()
        self._routes.flood()
        for letter in self._outbox.take_own_letters():
            self._inbox.read(letter)
        workload.step()
        if workload.holdings:
            workload.announce_starts()
        workload.handovers.acknowledge()
        self.wake_at = min(self.overlay.wake_at, stored_bags.wake_at, self._adverts.wake_at, workload.wake_at)
        if self._departure is not None:
            self._departure.step()
            self.wake_at = min(self.wake_at, self._departure.wake_at)
        self.wake_at = max(min(self.wake_at, self._pipelines.wake_at), now)
        return [*closes, *self._outbox.drain()] if closes else self._outbox.drain()

    def link_up(self, peer: AgentInfo, dial: Dial | None, rtt_s: float, now: float) -> None:
        self._advance(now)
        if peer.id in self._outbox.links:
            self._unlink(peer.id)
        self._outbox.links[peer.id] = peer
        self._context.reach.linked(peer.id, now)
        self.overlay.link_up(peer, dial, rtt_s, now)
        self._routes.link_up(peer.id)
        self._workload.handovers.link_up(peer.id)

    def link_down(self, peer: int, now: float) -> None:
        self._advance(now)
        was_open = peer in self.overlay.neighbours
        self.overlay.link_down(peer, now)
        if was_open:
            self._context.reach.lost(peer, False, self.overlay.neighbours, now)
        self._unlink(peer)

    def dial_failed(self, dial: Dial, reached: int, now: float) -> None:
        self.overlay.dial_failed(dial, reached, now)

    def probed(self, probe: RttProbe, rtt_s: float | None, now: float) -> None:
        self.overlay.probed(probe, rtt_s, now)

    def receive(self, peer: int, frame: Frame, now: float) -> None:
        """Raises BadMessage if the frame is malformed. The frame now belongs to the node."""
        self._advance(now)
        if peer not in self._outbox.links:
            return
        self.overlay.heard(peer, now)
        self._inbox.receive(peer, frame)

    def set_storage_trouble(self, trouble: str) -> None:
        """Why the ledger cannot be written; empty once it can."""
        if trouble != self._context.storage_trouble:
            self._context.storage_trouble = trouble
            self._stored_bags.quiet.fitness_changed()

    def set_unix_offset(self, offset_s: float) -> None:
        """How far Unix time is ahead of `now`."""
        self._context.unix_offset_s = offset_s

    def sensed(self, load: float) -> None:
        """`load` is the share of this agent's cores that other programs use."""
        self._context.load = load

    def stocked(self, changes: Iterable[tuple[bytes, int | None]]) -> None:
        """Blobs that the store has gained, with their sizes, or lost, with None."""
        self._adverts.stocked(changes)

    def transferred(self, peer: int, size_bytes: int, seconds: float) -> None:
        """Part of a blob came from this neighbour, or from BEYOND, and kept the link busy for this long."""
        self._adverts.transferred(peer, size_bytes, seconds)

    def is_forgotten(self, bag: str) -> bool:
        return self._routes.is_forgotten(bag)

    def ran(self, news: Ran, now: float) -> None:
        self._advance(now)
        self._workload.ran(news)

    def stored(self, bag: str, version: Version) -> None:
        self._stored_bags.stored(bag, version)

    def tasks_read(self, bag: str, tasks: Sequence[Task]) -> None:
        if (keeper := self.keeper(bag)) is not None:
            keeper.tasks_read(tasks)

    def values_read(self, bag: str, results: Sequence[Result]) -> None:
        if (keeper := self.keeper(bag)) is not None:
            keeper.values_read(results)

    def entries_read(self, bag: str, peer: int, entries: Sequence[Entry]) -> None:
        self._stored_bags.entries_read(bag, peer, entries)

    def fetched(self, bag: str, ticket: int, ok: bool) -> None:
        gangs = self._workload.gangs
        if gangs is None or not gangs.fetched(ticket, ok):
            self._stored_bags.fetched(bag, ticket, ok)

    def outputs_gone(self, digests: set[bytes]) -> None:
        self._workload.outputs_gone(digests)

    def directory_checked(self, bag: str, is_shared: bool) -> None:
        if (holding := self._workload.holdings.get(bag)) is not None:
            holding.directory_checked(is_shared)

    def marker_swapped(self, swap: SwapMarker, news: MarkerNews, now: float) -> None:
        self._advance(now)
        if not swap.path_back:
            self._stored_bags.marker_swapped(swap.bag, news)
            return
        if (holding := self._workload.holdings.get(swap.bag)) is not None:
            holding.directory.marker_swapped(news)
        reply_as_proxy(self._context, swap, news)

    def awaits_home(self, bag: str, is_waiting: bool) -> None:
        """While the bag's tasks wait for their submitter's files, other bags may use their cores."""
        if (holding := self._workload.holdings.get(bag)) is not None:
            holding.usage.set_awaits_home(is_waiting)
            self._workload.reconsider()

    def port_found(self, gang: int, port: int) -> None:
        self._workload.wake_gangs().port_found(gang, port)

    def create(self, spec: BagSpec, now: float) -> Keeper:
        self._advance(now)
        try:
            check_spec(spec)
        except ValueError as error:
            raise Refused(str(error)) from None
        keeper = self._stored_bags.create(spec)
        self._routes.withhold(spec.id)
        self._workload.local_bags.created(spec.id)
        return keeper

    def awaited(self, bag: str) -> bool:
        """A client waits for the bag's results. Returns whether that calls for a step."""
        return self._workload.local_bags.awaited(bag)

    def forget(self, bag: str, now: float) -> None:
        self._advance(now)
        self._announce(self._stored_bags.forget(bag))

    def leave(self, grace_s: float, now: float) -> None:
        self._advance(now)
        if self._departure is None:
            self._context.leaving = True
            self._departure = Departure(self._context, self._stored_bags, self._workload, grace_s)
            self._stored_bags.quiet.fitness_changed()
            self._workload.reconsider()
        else:
            self._departure.hurry(grace_s)

    @property
    def leaving(self) -> bool:
        return self._context.leaving

    @property
    def storage_trouble(self) -> str:
        return self._context.storage_trouble

    @property
    def load(self) -> float:
        return self._context.load

    @property
    def has_left(self) -> bool:
        return self._departure is not None and self._departure.is_done

    @property
    def busy(self) -> bool:
        """Whether it runs tasks, queues some that it can run, or has results to deliver."""
        return self._workload.is_busy

    def reserved_by(self) -> list[int]:
        """The coordinator of each task whose ranks hold or await slots here."""
        gangs = self._workload.gangs
        return [] if gangs is None else [booking.coordinator for booking in gangs.member.bookings.all.values()]

    @property
    def replicas(self) -> Mapping[str, Replica]:
        return self._stored_bags.replicas

    def keeper(self, bag: str) -> Keeper | None:
        return self._stored_bags.keepers.get(bag)

    def rouse(self, bag: str) -> None:
        """Somebody looks for the bag's keeper. If the bag rests here, it gets one in the next steps."""
        self._stored_bags.rouse(bag)

    def is_resting(self, bag: str) -> bool:
        return bag in self._stored_bags.roles.resting.bags

    def answers_for(self, bag: str) -> bool:
        """Whether this agent keeps the bag, or would as soon as it is needed."""
        return self._stored_bags.roles.answers_for(bag)

    def status(self, bag: str) -> BagStatus:
        """Of a stored bag, as far as this agent knows."""
        return self._stored_bags.roles.status(bag)

    def bags_called(self, id_or_name: str) -> list[str]:
        """Of the stored bags."""
        named = [bag for bag in self._stored_bags.roles.names.get(id_or_name, ()) if bag != id_or_name]
        return [id_or_name, *named] if id_or_name in self.replicas else named

    def path_to_keeper(self, bag: str) -> list[int] | None:
        """Next hop first; empty if the bag is kept here; None if no way is known to be fresh."""
        return [] if bag in self._stored_bags.keepers else self._routes.path(bag)

    def spec_of(self, bag: str) -> BagSpec | None:
        """None unless the bag is running, as far as this agent has heard."""
        holding = self._workload.holdings.get(bag)
        return None if holding is None else holding.spec

    def find_task(self, bag: str, number: int) -> TaskPosition | None:
        return self._workload.find_task(bag, number)

    def overdue_outputs(self) -> set[bytes]:
        """The digests in results that their keepers have long failed to take."""
        return self._workload.overdue_outputs()

    def check_invariants(self) -> None:
        """Raises InvariantError, with the task's story if stories are recorded. Call it after a step."""
        try:
            self._routes.check_invariants()
            self._stored_bags.check_invariants()
            self._workload.check_invariants()
            self._pipelines.check_invariants()
        except InvariantError as error:
            stories = self._context.stories
            error.locate(self.me.name, stories.tell(error.bag, error.task) if stories else [])
            raise

    def shares(self) -> dict[str, Share]:
        return self._workload.shares()

    def needed_blobs(self) -> set[bytes]:
        """The digests that tasks and results here name, apart from those in the ledger."""
        blobs = self._workload.blobs()
        for keeper in self._stored_bags.keepers.values():
            if results := keeper.unwritten_results():
                blobs += blobs_of(results=results)
        for replica in self.replicas.values():
            blobs += replica.awaited_blobs()
        return {blob.digest for blob in blobs}

    def _advance(self, now: float) -> None:
        self._context.now, late_s = now, now - self.wake_at
        if late_s > STALL_S:
            self.wake_at = now
            self._context.reach.stalled(late_s, now)
            self._stored_bags.stalled(may_be_replaced=late_s > FROZEN_S)
            self._workload.stalled()
            self._pipelines.stalled()

    def _step_overlay(self, now: float) -> list[Effect]:
        """Returns the last words and the closing of links that end now."""
        closes: list[Effect] = []
        for action in self.overlay.step(now):
            if isinstance(action, Say):
                self._outbox.control(action.peer).overlay.append(action.message)
            elif isinstance(action, Close):
                self._workload.handovers.acknowledge()
                if self._outbox.has_control(action.peer):
                    closes.append(Send(action.peer, self._outbox.control(action.peer)))
                closes.append(action)
                if action.is_silent:
                    self._context.reach.lost(action.peer, True, self.overlay.neighbours, now)
                self._unlink(action.peer)
            else:
                self._outbox.ask(action)
        return closes

    def _unlink(self, peer: int) -> None:
        if self._outbox.unlink(peer):
            self._adverts.link_down(peer)
            self._routes.link_down(peer)
            self._stored_bags.quiet.link_down(peer)
            self._workload.link_down(peer)

    def _announce(self, beacon: Beacon) -> None:
        self._routes.announce(beacon)
        self._workload.heard(self._routes.catalogue[beacon.bag])
        self._pipelines.heard(self._routes.catalogue[beacon.bag])
