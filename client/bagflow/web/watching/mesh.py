"""The agents, links and bags of the mesh."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from cachetools import LRUCache

from bagflow.api.overview import Overview
from bagflow.errors import Error
from bagflow.inspecting.report.geography import sites_of
from bagflow.transport.remote import is_running, list_bags, list_peers
from bagflow.transport.session import Session
from bagflow.web.watching.bag import BagWatch
from bagflow.web.watching.reading import Reading
from bagflow_common.background import Background
from bagflow_common.rates import TotalRates
from bagflow_common.text import counted, duration, listing
from bagflow_proto.v1.client_pb2 import BagStatus, Peer

_WATCHED_BAGS = 16
_OUT_OF_DATE_S = 4.0
_RECONNECT_EVERY_S = 5.0
_EARLY_S = 0.5  # so that a reading is due when the page next asks


class Flow(NamedTuple):
    """What one agent has lately sent to another."""

    tasks_per_s: float
    results_per_s: float


class Note(NamedTuple):
    """Why an agent does not work as usual."""

    label: str
    text: str
    is_trouble: bool
    bag: BagStatus | None = None


class Snapshot:
    """The mesh at one moment. `earlier` is the snapshot before it."""

    def __init__(self, peers: Sequence[Peer], bags: Sequence[BagStatus], earlier: "Snapshot | None") -> None:
        self.overview = overview = Overview(peers, bags)
        self.bags = {bag.bag: bag for bag in bags}
        self.statuses = {bag.bag: bag for bag in overview.bags}
        self.peers = {peer.name: peer for peer in overview.peers}
        names = {peer.agent.id: peer.agent.name for peer in peers}
        self.flows = {
            (peer.agent.name, names[link.peer]): Flow(link.tasks_per_s, link.results_per_s)
            for peer in peers
            for link in peer.links
            if link.peer in names
        }
        # Round trips waver on a busy machine, and the picture should stand still while the mesh does.
        labels = {name: peer.labels.get("site") for name, peer in self.peers.items()}
        self._shape = labels, set(self.flows)
        is_alike = earlier is not None and earlier._shape == self._shape
        self.site_of: Mapping[str, str] = earlier.site_of if earlier and is_alike else sites_of(labels, overview.links)
        self.sites: dict[str, list[str]] = defaultdict(list)
        for name, site in self.site_of.items():
            self.sites[site].append(name)
        self.notes: dict[str, list[Note]] = defaultdict(list)
        for name, note in sorted(_notes(peers, bags), key=lambda pair: not pair[1].is_trouble):
            self.notes[name].append(note)

    def trouble_of(self, agent: str) -> Note | None:
        return next((note for note in self.notes.get(agent, ()) if note.is_trouble), None)


def _notes(peers: Sequence[Peer], bags: Sequence[BagStatus]) -> Iterator[tuple[str, Note]]:
    for peer in peers:
        if peer.storage_trouble:
            yield peer.agent.name, Note("cannot store", peer.storage_trouble, True)
        if peer.is_leaving:
            yield peer.agent.name, Note("leaving", "it takes no more tasks, and hands over its work", False)
    for bag in filter(is_running, bags):
        for name, why in bag.paused_agents.items():
            yield name, Note("paused", why, True, bag)
        for name, count in bag.health.withheld.items():
            why = f"{counted(count, 'task')} failed there, and other agents' results must show whose fault that is"
            yield name, Note("on hold", why, True, bag)
        for share in bag.shares:
            if share.unfit and share.agent not in bag.paused_agents:
                yield share.agent, Note("paused" if share.paused else "unfit", share.unfit, share.paused, bag)
            if share.preparing:
                yield share.agent, Note("preparing", listing(sorted(share.preparing)), False, bag)
            if share.awaited_paths:
                yield share.agent, Note("waiting", "it needs files that only the submitter's machine has", False, bag)
        for overdue in bag.health.overdue:
            yield overdue.agent, Note("overdue", f"a task has run for {duration(overdue.oldest_s)}", False, bag)


class MeshWatch:
    """Holds the readings that all open pages share. Entering it takes the first snapshot."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.rates = TotalRates()  # of finished tasks, by bag
        self._background = Background()
        self.snapshot = Reading(self._background, self._fetch)
        self._bags = LRUCache[str, BagWatch](_WATCHED_BAGS)

    async def __aenter__(self) -> Self:
        await self.snapshot.read_first()
        self._background.start(self._stay_connected())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._background.cancel()

    @property
    def latest(self) -> Snapshot:
        assert self.snapshot.value is not None
        return self.snapshot.value

    @property
    def trouble(self) -> str:
        """Why the latest snapshot is out of date, if it is."""
        if self.snapshot.error:
            return str(self.snapshot.error)
        waited_s = self.snapshot.waited_s
        return f"no answer for {duration(round(waited_s))}" if waited_s > _OUT_OF_DATE_S else ""

    def bag(self, bag_id: str) -> BagWatch:
        if bag_id not in self._bags:
            self._bags[bag_id] = BagWatch(self.session, self._background, self.latest.bags[bag_id])
        watch = self._bags[bag_id]
        watch.pause_s = self.latest.overview.refresh_s - _EARLY_S
        return watch

    def expire(self) -> None:
        """Acting on one bag may change the steps after it too."""
        self.snapshot.expire()
        for watch in self._bags.values():
            watch.expire()

    async def _fetch(self) -> tuple[Snapshot, float]:
        peers, bags = await asyncio.gather(list_peers(self.session), list_bags(self.session))
        snapshot = Snapshot(peers, bags, self.snapshot.value)
        self.rates.add({bag.bag: bag.total - bag.pending for bag in snapshot.overview.bags}, time.monotonic())
        return snapshot, snapshot.overview.refresh_s - _EARLY_S

    async def _stay_connected(self) -> None:
        """With no page open, the session must still move on while it knows of agents that are alive."""
        while True:
            await asyncio.sleep(_RECONNECT_EVERY_S)
            with contextlib.suppress(Error):
                await self.session.connect()
