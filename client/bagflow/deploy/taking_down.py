"""`down`: stops what `up` started, in an order that leaves every bag with a holder."""

import asyncio
import contextlib
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from bagflow.deploy.bringing_up import clear, start_first_agent
from bagflow.deploy.launches import Launch
from bagflow.deploy.meshes import entrances, key_at, session_with
from bagflow.deploy.provider import Order, ProviderError, Providers, State
from bagflow.errors import Error, UnreachableError
from bagflow.remote import is_running, list_bags, list_peers
from bagflow.session import Session
from bagflow_agent.daemon.state import Memory
from bagflow_proto.v1.client_pb2 import BagStatus

_COPY_PATIENCE_S = 120.0
_POLL_S = 0.25


def safe_to_stop(launches: Sequence[Launch], bags: Sequence[BagStatus]) -> list[Launch]:
    """As many as can go together while each bag keeps a holder. Keepers are the last to be chosen."""
    holders = [{name for name in (bag.keeper, *bag.copies) if name} for bag in bags]
    if not all(holders):
        return []  # between keepers, nobody knows who has it
    chosen = []
    for launch in sorted(launches, key=lambda launch: any(launch.named(bag.keeper) for bag in bags)):
        if all(left := [{name for name in names if not launch.named(name)} for names in holders]):
            chosen.append(launch)
            holders = left
    return chosen


async def belongs_to(launches: Sequence[Launch], address: str) -> bool:
    """Whether these launches, all of one mesh, are of the mesh at that address."""
    if any(address in launch.addresses for launch in launches):
        return True
    with contextlib.suppress(UnreachableError):
        async with session_with([address], key_at(Path(launches[0].key_file))) as session:
            return any(launch.named(peer.agent.name) for peer in await list_peers(session) for launch in launches)
    return False


class Takedown:
    """Of the launches of one mesh. What cannot be stopped stays in `left`, and on record."""

    def __init__(self, providers: Providers, launches: Sequence[Launch], tell: Callable[[str], None]) -> None:
        self.left = list(launches)
        self._providers = providers
        self._tell = tell
        self._failed: list[Launch] = []

    async def carefully(self) -> None:
        # The first agent goes last, so a session with it lasts.
        self.left.sort(key=lambda launch: not launch.ledger)
        addresses = list(dict.fromkeys(address for launch in self.left for address in launch.addresses))
        key_file = Path(self.left[0].key_file)
        try:
            async with session_with(addresses, key := key_at(key_file)) as session:
                await self._drain(session, addresses, key_file, key)
        except UnreachableError as error:
            await self._stop([launch for launch in self.left if await self._holds_nothing(launch)])
            if self._untried():
                self._tell(f"cannot check that every bag would keep a copy: {error}")

    async def by_force(self) -> None:
        """Agents still hand over what they can. A launch that cannot be stopped is forgotten."""
        await self._stop([launch for launch in self.left if not launch.ledger])
        await self._stop(self._untried())
        for launch in self.left:
            launch.erase()
            self._tell(f"{launch}: forgotten; if its agent still runs, its name ends in {launch.id}")
        self.left = []

    async def _drain(self, session: Session, addresses: list[str], key_file: Path, key: bytes) -> None:
        agents = [peer.agent for peer in await list_peers(session)]
        present = [launch for launch in self.left if any(launch.named(agent.name) for agent in agents)]
        # One that is cut off from the mesh may hold the only copy of a bag that nobody here has heard of.
        absent = [launch for launch in self.left if launch not in present]
        harmless = await asyncio.gather(*map(self._holds_nothing, absent))
        await self._stop([launch for launch, is_harmless in zip(absent, harmless, strict=True) if is_harmless])
        for launch in self._untried():
            if launch not in present:
                self._tell(f"{launch}: it is not in the mesh, so its bags cannot be checked")
        others = [agent for agent in agents if not any(launch.named(agent.name) for launch in present)]
        goes_on = any(not agent.short_lived for agent in others)
        heir = next((launch for launch in present if launch.ledger), None)
        if present and not heir and not goes_on and await list_bags(session):
            order = Order(key, await entrances(session), slots=0, listen="127.0.0.1:0")
            heir = await start_first_agent(self._providers, key_file, order, present[0].mesh)
            self.left.append(heir)
            addresses.insert(0, heir.addresses[0])
        if not await self._in_waves(session, [launch for launch in present if launch is not heir]) or not heir:
            return
        if goes_on:
            if await self._in_waves(session, [heir]):
                shutil.rmtree(heir.ledger, ignore_errors=True)  # or a later mesh would run its bags again
            return
        if any(launch in self._failed for launch in present):
            return
        bags = await list_bags(session)
        await self._stop([heir])
        if heir not in self.left:
            Memory(is_solitary=not others).save(Path(heir.ledger))
            if bags:
                self._tell(f"{_counted(bags)} kept in {heir.ledger}, where the next `bagflow up` finds them")

    async def _in_waves(self, session: Session, going: list[Launch]) -> bool:
        """Whether all have stopped. Between waves, keepers make new copies for those that went."""
        deadline = time.monotonic() + _COPY_PATIENCE_S
        while waiting := [launch for launch in self._untried() if launch in going]:
            bags = await list_bags(session)
            if wave := safe_to_stop(waiting, await self._as_confirmed(session, bags)):
                await self._stop(wave)
                deadline = time.monotonic() + _COPY_PATIENCE_S
            elif time.monotonic() > deadline:
                stuck = [bag.spec.name or bag.bag for bag in bags if not safe_to_stop(waiting[:1], [bag])]
                self._tell(f"{waiting[0]} has the last copy of {', '.join(stuck[:5])}, and no other agent took one")
                return False
            await asyncio.sleep(_POLL_S * (not wave))
        return not any(launch in self.left for launch in going)

    async def _as_confirmed(self, session: Session, bags: Sequence[BagStatus]) -> Sequence[BagStatus]:
        """A keeper may still list a copy that has just left."""
        alive = {peer.agent.name for peer in await list_peers(session)}
        return [
            BagStatus(keeper=bag.keeper * (bag.keeper in alive), copies=sorted(alive.intersection(bag.copies)))
            for bag in bags
        ]

    async def _holds_nothing(self, launch: Launch) -> bool:
        try:
            return await asyncio.to_thread(self._providers[launch.provider].state, launch) is not State.RUNNING
        except ProviderError as error:
            self._fail(launch, error)
            return False

    async def _stop(self, launches: Sequence[Launch]) -> None:
        async def stop(launch: Launch) -> None:
            try:
                await clear(self._providers, launch)
                self.left.remove(launch)
            except ProviderError as error:
                self._fail(launch, error)

        await asyncio.gather(*map(stop, launches))

    def _fail(self, launch: Launch, error: Error) -> None:
        self._failed.append(launch)
        self._tell(f"{launch}: {error}")

    def _untried(self) -> list[Launch]:
        return [launch for launch in self.left if launch not in self._failed]


def _counted(bags: Sequence[BagStatus]) -> str:
    unfinished = sum(map(is_running, bags))
    return f"the mesh's bags ({len(bags)}{f', {unfinished} unfinished' * bool(unfinished)}) are"
