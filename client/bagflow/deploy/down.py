"""`down`: stops what `up` started, in an order that leaves every bag on some agent."""

import asyncio
import contextlib
import shlex
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from bagflow.deploy.launches import LaunchRecord
from bagflow.deploy.meshes import join_addresses, key_at, session_with
from bagflow.deploy.providers import machine
from bagflow.deploy.providers.base import AgentSpec, LaunchState, ProviderError
from bagflow.deploy.providers.registry import Providers
from bagflow.deploy.up import clear, start_first_agent
from bagflow.deploy.waves import safe_to_stop
from bagflow.errors import Error, UnreachableError
from bagflow.transport.remote import is_running, list_bags, list_peers
from bagflow.transport.session import Session
from bagflow_common.known_mesh import KnownMesh
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.client_pb2 import BagStatus

_COPY_PATIENCE_S = 120.0
_JOIN_PATIENCE_S = 20.0
_ASK_PROVIDER_EVERY_S = 1.0
_POLL_S = 0.25


async def belongs_to(launches: Sequence[LaunchRecord], address: str) -> bool:
    """Whether these launches, all of one mesh, are of the mesh at that address."""
    if any(address in launch.addresses for launch in launches):
        return True
    with contextlib.suppress(UnreachableError):
        async with session_with([address], key_at(Path(launches[0].key_file))) as session:
            return any(launch.named(peer.agent.name) for peer in await list_peers(session) for launch in launches)
    return False


class Takedown:
    """Stops the launches of one mesh. A launch that cannot be stopped stays in `left`, and on record."""

    def __init__(self, providers: Providers, launches: Sequence[LaunchRecord], tell: Callable[[str], None]) -> None:
        self.left = list(launches)
        self._providers = providers
        self._tell = tell
        self._failed: list[LaunchRecord] = []

    async def carefully(self) -> None:
        # The first agent goes last, so a session with it lasts.
        self.left.sort(key=lambda launch: not launch.ledger)
        addresses = list(dict.fromkeys(address for launch in self.left for address in launch.addresses))
        key_file = Path(self.left[0].key_file)
        try:
            async with session_with(addresses, key := key_at(key_file)) as session:
                await self._drain(session, addresses, key_file, key)
        except UnreachableError as error:
            await self._clear_ended(self._untried(), held=[])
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
        agents = await self._settle_absent(session)
        present = [launch for launch in self.left if any(launch.named(agent.name) for agent in agents)]
        others = [agent for agent in agents if not any(launch.named(agent.name) for launch in present)]
        staying = {agent.name for agent in others if not agent.short_lived}
        last = next((launch for launch in present if launch.ledger), None)
        if present and not last and not staying and await list_bags(session):
            spec = AgentSpec(key, await join_addresses(session), slots=0, listen="127.0.0.1:0")
            last = await start_first_agent(self._providers, key_file, spec, present[0].mesh)
            self.left.append(last)
            addresses.insert(0, last.addresses[0])

        def stays(name: str) -> bool:
            return name in staying or bool(last and last.named(name))

        if not await self._in_waves(session, [launch for launch in present if launch is not last], stays) or not last:
            return
        if staying:
            if await self._in_waves(session, [last], staying.__contains__):
                shutil.rmtree(last.ledger, ignore_errors=True)  # or a later mesh would run its bags again
        elif not self._failed:  # otherwise the next try needs the mesh, to check the launches that failed
            await self._stop_last(session, last, is_solitary=not others)

    async def _settle_absent(self, session: Session) -> list[AgentInfo]:
        """Deal with the launches that have no agent in the mesh. Returns the mesh's agents."""
        deadline = time.monotonic() + _JOIN_PATIENCE_S
        while True:
            agents = [peer.agent for peer in await list_peers(session)]
            absent = [launch for launch in self._untried() if not any(launch.named(agent.name) for agent in agents)]
            if not absent:
                return agents
            if time.monotonic() > deadline:
                # Such an agent may hold the only copy of a bag that the mesh has not heard of.
                for launch in absent:
                    self._fail(launch, Error("it runs but is not in the mesh, so its bags cannot be checked"))
                return agents
            await self._clear_ended(absent, [bag.bag for bag in await list_bags(session)])
            if any(launch in self._untried() for launch in absent):
                await asyncio.sleep(_ASK_PROVIDER_EVERY_S)  # a job that has just begun will join in a moment

    async def _clear_ended(self, launches: Sequence[LaunchRecord], held: Sequence[str]) -> None:
        """Clear the launches that wait or have ended. A ledger with a bag that is not among the `held` is spared."""
        # Reading a ledger replays its journal, which would damage one that is in use on another host.
        ledgers = [launch.ledger for launch in launches if launch.ledger and machine.has_ended(launch.id)]
        held = [*held, *(bag for ledger in ledgers for bag in machine.bags_in(ledger))]

        async def clear_if_ended(launch: LaunchRecord) -> None:
            provider = self._providers[launch.provider]
            try:
                if await asyncio.to_thread(provider.state, launch) is LaunchState.RUNNING:
                    return
                if path := await asyncio.to_thread(provider.salvage, launch, held):
                    self._tell(
                        f"{launch}: its agent had ended with bags that no other has; "
                        f"`bagflow agent --state-dir {shlex.quote(path)}` on its machine brings them back"
                    )
            except ProviderError as error:
                self._fail(launch, error)
            else:
                await self._stop([launch])

        await asyncio.gather(*map(clear_if_ended, launches))

    async def _in_waves(self, session: Session, going: list[LaunchRecord], stays: Callable[[str], bool]) -> bool:
        """Returns whether all have stopped. Between waves, keepers replace the copies that were lost."""
        deadline = time.monotonic() + _COPY_PATIENCE_S
        while waiting := [launch for launch in self._untried() if launch in going]:
            bags, peers = await list_bags(session), await list_peers(session)
            if wave := safe_to_stop(waiting, bags, peers, stays):
                await self._stop(wave)
                deadline = time.monotonic() + _COPY_PATIENCE_S
            elif time.monotonic() > deadline:
                stuck = [bag for bag in bags if not safe_to_stop(waiting[:1], [bag], peers, stays)]
                self._tell(f"{waiting[0]} guards the last copy of {_titles(stuck)}, and no other agent took one")
                return False
            await asyncio.sleep(_POLL_S * (not wave))
        return not any(launch in self.left for launch in going)

    async def _stop_last(self, session: Session, last: LaunchRecord, is_solitary: bool) -> None:
        """Stop the last long-lived agent once it has every bag, since short-lived agents would take theirs along."""
        deadline = time.monotonic() + _COPY_PATIENCE_S
        while True:
            bags = await list_bags(session)
            if not (lacking := [bag for bag in bags if not any(map(last.named, (bag.keeper, *bag.copies)))]):
                break
            if time.monotonic() > deadline:
                self._tell(f"only short-lived agents hold {_titles(lacking)}, so the agent on this machine stays")
                return
            await asyncio.sleep(_POLL_S)
        await self._stop([last])
        if last not in self.left:
            KnownMesh(is_solitary=is_solitary).save(Path(last.ledger))
            if bags:
                self._tell(f"{_counted(bags)} kept in {last.ledger}, where the next `bagflow up` finds them")

    async def _stop(self, launches: Sequence[LaunchRecord]) -> None:
        async def stop(launch: LaunchRecord) -> None:
            try:
                await clear(self._providers, launch)
                self.left.remove(launch)
            except ProviderError as error:
                self._fail(launch, error)

        await asyncio.gather(*map(stop, launches))

    def _fail(self, launch: LaunchRecord, error: Error) -> None:
        self._failed.append(launch)
        self._tell(f"{launch}: {error}")

    def _untried(self) -> list[LaunchRecord]:
        return [launch for launch in self.left if launch not in self._failed]


def _counted(bags: Sequence[BagStatus]) -> str:
    unfinished = sum(map(is_running, bags))
    return f"the mesh's bags ({len(bags)}{f', {unfinished} unfinished' * bool(unfinished)}) are"


def _titles(bags: Sequence[BagStatus]) -> str:
    return ", ".join(bag.spec.name or bag.bag for bag in bags[:5]) + " and more" * (len(bags) > 5)
