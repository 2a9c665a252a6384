"""`burst`: watches a mesh's backlog, and starts agents from pools. They leave by themselves when idle."""

import asyncio
import contextlib
import dataclasses
import fcntl
import hashlib
import math
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bagflow.deploy.burst.growth import BagBacklog, Supply, next_to_grow
from bagflow.deploy.burst.pools import Pool
from bagflow.deploy.launches import LaunchRecord, launches_root, read_launches
from bagflow.deploy.meshes import join_addresses, key_at
from bagflow.deploy.providers.base import LaunchState, ProviderError
from bagflow.deploy.providers.registry import Providers
from bagflow.deploy.up import clear, start
from bagflow.errors import InputError, UnreachableError
from bagflow.transport.remote import finished_count, is_running, list_bags, list_peers
from bagflow.transport.session import Session
from bagflow_common.background import Background
from bagflow_common.files.host_mark import holder_elsewhere, marking
from bagflow_common.needs import tasks_at_once, why_unfit
from bagflow_proto.v1.client_pb2 import BagStatus, Peer

_LOOK_EVERY_S = 1.0
_ASK_PROVIDER_EVERY_S = (3.0, 60.0)  # rarer as the wait grows, since Slurm's controller is shared
_BACK_OFF_S = (5.0, 600.0)
_PACE_LOOKS = 120


@dataclass(slots=True)
class _Tracked:
    """A launch, and what has been seen of its agent."""

    launch: LaunchRecord
    is_inherited: bool = False  # from an earlier run, so its past is unknown
    has_joined: bool = False
    has_worked: bool = False
    is_present: bool = False
    is_busy: bool = False  # a call to its provider is under way
    ask_at: float = 0.0
    on_trial: set[str] = field(default_factory=set)  # bags that it found on joining, and has not run yet

    @property
    def age_s(self) -> float:
        return time.time() - self.launch.started_unix_s


@dataclass(slots=True)
class _LivePool(Supply):
    """A pool's launches, from which it counts its supply, and how long it rests after failures."""

    tracked: list[_Tracked] = field(default_factory=list)
    _failures: int = 0
    _rests_until: float = 0.0
    _turns: int = 0

    def take_stock(self, bags: Sequence[BagStatus], peers: Sequence[Peer], tell: Callable[[str], None]) -> None:
        self.barred &= {bag.bag for bag in bags}
        for tracked in self.tracked:
            peer = next((peer for peer in peers if tracked.launch.named(peer.agent.name)), None)
            tracked.is_present = peer is not None
            if peer is None:
                continue
            if not tracked.has_joined:
                tell(f"{self.pool.name}: {peer.agent.name} has joined")
                tracked.on_trial = set() if tracked.is_inherited else {bag.bag for bag in bags}
            tracked.has_joined, tracked.ask_at, self.sample = True, 0.0, peer.agent
            if peer.running and not tracked.has_worked:
                tracked.has_worked, self._failures = True, 0
            self.learn_from(peer.agent.name, tracked.on_trial, bags)
        coming = [tracked for tracked in self.tracked if not tracked.has_joined]
        self.launched, self.coming = len(self.tracked), len(coming)
        self.late = sum(tracked.age_s > self.pool.start_up_s for tracked in coming)
        self.is_resting = time.monotonic() < self._rests_until

    def add_launch(self, key_file: Path, join: list[str]) -> _Tracked:
        pool, taken = self.pool, {tracked.launch.place for tracked in self.tracked}
        # Places take turns, so that one broken host does not stand in the way of the others.
        places = [place for place in pool.places if place not in taken] or pool.places
        place, self._turns = places[self._turns % len(places)], self._turns + 1
        launch = LaunchRecord(pool.provider, place, join[0], str(key_file), join, pool.name, python=pool.python)
        self.tracked.append(_Tracked(launch, ask_at=time.monotonic() + _ASK_PROVIDER_EVERY_S[0]))
        self.launched, self.coming = self.launched + 1, self.coming + 1
        return self.tracked[-1]

    def back_off(self, cause: str) -> str:
        """Returns the message for the user."""
        if self._rests_until <= time.monotonic():  # agents that fail together count once
            self._failures += 1
        rest_s = min(_BACK_OFF_S[0] * 2 ** min(self._failures - 1, 20), _BACK_OFF_S[1])
        self._rests_until, self.is_resting = time.monotonic() + rest_s, True
        return f"{self.pool.name}: {cause}; trying again in {rest_s:.0f} s"


@contextlib.contextmanager
def sole_use_of(pools: Sequence[Pool]) -> Iterator[None]:
    """Two commands that drew on one pool could pass its limit together."""
    launches_root().mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        for pool in pools:
            path = launches_root() / f"pool-{hashlib.sha256(pool.name.encode()).hexdigest()[:16]}.lock"
            try:
                fcntl.flock(stack.enter_context(path.open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another `bagflow burst` is using the pool {pool.name!r}") from None
            if host := holder_elsewhere(mark := path.with_suffix(".holder")):
                raise InputError(f"another `bagflow burst`, on {host}, is using the pool {pool.name!r}")
            stack.enter_context(marking(mark, lambda _: os.kill(os.getpid(), signal.SIGTERM)))
        yield


class Burst:
    """Looks at the mesh every second, starts the agents that `growth` calls for, and clears those that ended."""

    def __init__(
        self, pools: Sequence[Pool], providers: Providers, session: Session, key_file: Path, tell: Callable[[str], None]
    ) -> None:
        self._providers, self._session, self._key_file, self._tell = providers, session, key_file, tell
        self._key = key_at(key_file)
        self._calls = Background()
        # For each bag, at its last looks: the time, the tasks finished, and the time that tasks had run.
        self._pace: dict[str, deque[tuple[float, int, float]]] = {}
        earlier = read_launches()
        self._pools = [
            _LivePool(pool, tracked=[_Tracked(each, is_inherited=True) for each in earlier if each.pool == pool.name])
            for pool in pools
        ]

    async def run(self) -> None:
        """Runs until it is cancelled, and then withdraws the launches that still wait for a machine."""
        self._tell(f"watching the mesh at {(await self._session.connect()).address}")
        is_lost = False
        try:
            while True:
                try:
                    await self._look()
                    if is_lost:
                        self._tell("the mesh answers again")
                    is_lost = False
                except UnreachableError as error:
                    if not is_lost:
                        self._tell(f"{error}; trying until it answers")
                    is_lost = True
                await asyncio.sleep(_LOOK_EVERY_S)
        finally:
            await self._calls.join()
            absent = [(live, each) for live in self._pools for each in live.tracked if not each.is_present]
            await asyncio.gather(*(self._check(live, each, is_wanted=False) for live, each in absent))

    async def _look(self) -> None:
        bags = [bag for bag in await list_bags(self._session) if is_running(bag)]
        peers = await list_peers(self._session)
        self._pace = {bag.bag: self._pace.get(bag.bag, deque(maxlen=_PACE_LOOKS)) for bag in bags}
        backlogs = [backlog for bag in bags if (backlog := self._backlog(bag, peers)).waiting > 0]
        for live in self._pools:
            live.take_stock(bags, peers, self._tell)
            is_wanted = any(live.seats(backlog.spec) for backlog in backlogs)
            for tracked in live.tracked:
                if not (tracked.is_present or tracked.is_busy) and tracked.ask_at <= time.monotonic():
                    self._in_background(tracked, self._check(live, tracked, is_wanted))
        join: list[str] = []
        while growing := next_to_grow(self._pools, backlogs):
            join = join or await join_addresses(self._session)
            self._grow(growing, join)

    def _backlog(self, bag: BagStatus, peers: Sequence[Peer]) -> BagBacklog:
        unfit = {share.agent for share in bag.shares if share.unfit}
        able = [peer for peer in peers if peer.agent.name not in unfit and not why_unfit(bag.spec, peer.agent)]
        seats = [tasks_at_once(bag.spec.needs, peer.agent) for peer in able]
        free = sum(max(0, each - peer.running) for each, peer in zip(seats, able, strict=True))
        running, finished = sum(share.running for share in bag.shares), finished_count(bag)
        waiting = 0 if bag.awaited_grantor else bag.total - finished - running - free
        pace, now = self._pace[bag.bag], time.monotonic()
        # A bag that waits behind others is charged that time, so that it too comes to call for agents.
        charged = running or min(1, sum(seats))
        pace.append((now, finished, pace[-1][2] + (now - pace[-1][0]) * charged if pace else 0.0))
        done, busy_s = finished - pace[0][1], pace[-1][2] - pace[0][2]
        if done:
            task_s = busy_s / done
        else:  # tasks take at least as long as none has finished
            task_s = max(bag.spec.estimate_s, busy_s / max(1, charged)) or (0.0 if able else math.inf)
        return BagBacklog(bag.spec, waiting, sum(seats), task_s)

    def _grow(self, live: _LivePool, join: list[str]) -> None:
        pool, tracked = live.pool, live.add_launch(self._key_file, join)
        self._tell(f"{pool.name}: starting agent {len(live.tracked)} of at most {pool.limit}")
        # A local agent needs no more reach than the mesh has.
        listen = "127.0.0.1:0" if pool.provider == "local" else None
        spec = dataclasses.replace(pool.agent, key=self._key, join=join, listen=listen)

        async def begin() -> None:
            try:
                await start(self._providers, tracked.launch, spec)
            except ProviderError as error:
                if not tracked.launch.is_recorded:  # otherwise it may yet run, and counts until it is known to be gone
                    live.tracked.remove(tracked)
                self._tell(live.back_off(str(error)))

        self._in_background(tracked, begin())

    async def _check(self, live: _LivePool, tracked: _Tracked, is_wanted: bool) -> None:
        """Ask the provider about a launch that is not in the mesh. It counts against the limit until it is gone."""
        pool, launch, (soonest_s, latest_s) = live.pool, tracked.launch, _ASK_PROVIDER_EVERY_S
        tracked.ask_at = time.monotonic() + min(latest_s, max(soonest_s, tracked.age_s / 10))
        try:
            state = await asyncio.to_thread(self._providers[launch.provider].state, launch)
            if state is LaunchState.RUNNING or (state is LaunchState.WAITING and is_wanted):
                return
            words = await clear(self._providers, launch)
        except ProviderError as error:
            self._tell(f"{pool.name}: {error}")
            return
        live.tracked.remove(tracked)
        if state is LaunchState.WAITING:
            self._tell(f"{pool.name}: withdrew a request that is no longer needed")
        elif tracked.is_inherited and not tracked.has_joined:
            return
        elif tracked.has_joined:
            cost = f", and cost about {pool.price * tracked.age_s / 3600:.2f}" * bool(pool.price)
            self._tell(f"{pool.name}: an agent has left after {tracked.age_s:.0f} s{cost}")
            if is_wanted and not tracked.has_worked and not tracked.is_inherited:
                self._tell(live.back_off(f"it ran none of the waiting tasks: {words}"))
        else:
            self._tell(live.back_off(f"an agent ended without being seen in the mesh: {words}"))

    def _in_background(self, tracked: _Tracked, call: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            tracked.is_busy = False
            if not task.cancelled() and (error := task.exception()):
                self._tell(f"{tracked.launch}: {error}")

        tracked.is_busy = True
        self._calls.start(call).add_done_callback(ended)
