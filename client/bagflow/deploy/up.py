"""`up`: starts agents, records them, and sees them join."""

import asyncio
import contextlib
import dataclasses
import hashlib
import itertools
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bagflow.deploy.launches import LaunchRecord, new_launch_id, read_launches, state_root
from bagflow.deploy.meshes import join_addresses, key_at, session_with
from bagflow.deploy.providers import machine
from bagflow.deploy.providers.base import AgentSpec, LaunchState, NotStarted, ProviderError, without_loopback
from bagflow.deploy.providers.registry import Providers
from bagflow.errors import UnreachableError
from bagflow.transport.remote import list_peers
from bagflow.transport.session import Session
from bagflow_common.background import SingleFlight
from bagflow_common.security.keys import configured_key_path, write_new_key
from bagflow_common.units import format_address, parse_address

_JOIN_PATIENCE_S = 300.0  # a Ray node may have to install bagflow first
_ROOM_PATIENCE_S = 30.0
_ASK_PROVIDER_EVERY_S = 5.0
_POLL_S = 0.25


@dataclass(frozen=True, slots=True)
class LaunchRequest:
    """One launch that the user asked for."""

    title: str  # for messages
    provider: str
    agent: AgentSpec
    place: str = ""
    python: str = ""


@dataclass(frozen=True, slots=True)
class UpSummary:
    """The address to connect to, and how many launches failed."""

    address: str  # empty if nothing was started
    failures: int


async def start(providers: Providers, launch: LaunchRecord, spec: AgentSpec) -> str:
    """Returns the provider's note. After a ProviderError the record stays only if something may still run."""
    if launch.provider in ("slurm", "ray"):
        spec = dataclasses.replace(spec, join=without_loopback(spec.join) or spec.join)
    launch.save()
    try:
        note = await asyncio.to_thread(providers[launch.provider].start, launch, spec)
    except NotStarted:
        launch.erase()
        raise
    except ProviderError:
        with contextlib.suppress(ProviderError):
            await clear(providers, launch)
        raise
    launch.save()
    return note


async def clear(providers: Providers, launch: LaunchRecord) -> str:
    """Stop a launch and erase its record. Returns the last line that its agents logged."""
    words = await asyncio.to_thread(providers[launch.provider].stop, launch)
    launch.erase()
    return words


async def start_first_agent(
    providers: Providers, key_file: Path, spec: AgentSpec, mesh: str = "", share: str = ""
) -> LaunchRecord:
    """An agent on this machine, whose ledger outlasts it. The first free ledger for its key is taken up again."""
    stem = f"{socket.gethostname()}.{hashlib.sha256(b'ledger' + spec.key).hexdigest()[:8]}"
    in_use = {launch.ledger for launch in read_launches(lambda _: None) if not machine.has_ended(launch.id)}
    ledgers = (str(state_root() / "kept" / f"{stem}.{number}") for number in itertools.count(1))
    ledger, launch_id = next(each for each in ledgers if each not in in_use), new_launch_id()
    earlier = [launch for launch in read_launches(lambda _: None) if launch.ledger == ledger]
    for ended in earlier:
        await clear(providers, ended)
    # A ledger remembers the other agents, so the new agent rejoins the mesh of the last one that used it.
    mesh = mesh or (earlier[-1].mesh if earlier else launch_id)
    launch = LaunchRecord("local", share, mesh, str(key_file), ledger=ledger, id=launch_id)
    await start(providers, launch, dataclasses.replace(spec, idle_exit_s=None))
    return launch


async def bring_up(
    providers: Providers,
    requests: Sequence[LaunchRequest],
    connect: str | None,
    key_file: Path,
    listen: str | None,
    tell: Callable[[str], None],
) -> UpSummary:
    """Without `connect` it starts a mesh, whose first agent is on this machine."""
    if not connect and key_file == configured_key_path() and not key_file.exists():
        write_new_key(key_file)
        tell(f"made the key of a new mesh, {key_file}")
    key, first, has_worker = key_at(key_file), None, False
    if not connect:
        has_worker = requests[0].provider == "local"
        spec = dataclasses.replace(requests[0].agent if has_worker else AgentSpec(slots=0), key=key, listen=listen)
        first = await start_first_agent(providers, key_file, spec, share=requests[0].place if has_worker else "")
        requests, connect = requests[has_worker:], first.addresses[0]
        listen = listen and format_address(parse_address(listen, listening=True)[0], 0)
    async with session_with([connect], key) as session:
        try:
            join = await join_addresses(session)
        except UnreachableError as error:
            advice = "To start a new mesh instead, leave out --connect and unset BAGFLOW_CONNECT"
            raise UnreachableError(str(error) if first else f"{error}\n{advice}") from None
        members = [] if first else await _members(session)
        mesh = first.mesh if first else next((launch.mesh for launch in members), connect)
        if first:  # `down` must know this mesh by the printed address, even when nothing answers there
            first.addresses = join
            first.save()
        if not without_loopback(join) and any(request.provider in ("slurm", "ray") for request in requests):
            tell(f"warning: the mesh listens only on {connect}, so agents on other machines cannot join it")
        joining = _JoinWatch(providers, session)

        async def launch_one(request: LaunchRequest) -> bool:
            # A list is run again after some of its hosts failed, and a second agent would take the same cores.
            if request.provider == "ssh" and any(
                (each.provider, each.place) == ("ssh", request.place) for each in members
            ):
                tell(f"{request.title}: it already has an agent in this mesh")
                return True
            launch = LaunchRecord(request.provider, request.place, mesh, str(key_file), join, python=request.python)
            own_listen = listen if request.provider == "local" else None
            try:
                note = await start(
                    providers, launch, dataclasses.replace(request.agent, key=key, join=join, listen=own_listen)
                )
                # A job may be queued for hours.
                if request.provider != "slurm" and not await joining.wait_for(launch):
                    note = "its agent waits for the cores to become free"
            except ProviderError as error:
                advice = "; its agent may still start, and `bagflow down` would stop it" * launch.is_recorded
                tell(f"{request.title}: {error}{advice}")
                return False
            if note:
                tell(f"{request.title}: {note}")
            return True

        started = await asyncio.gather(*map(launch_one, requests))
    if not (has_worker or any(started)):
        if first:
            await clear(providers, first)
        return UpSummary("", len(started))
    return UpSummary((without_loopback(join) or join)[0] if first else connect, started.count(False))


async def _members(session: Session) -> list[LaunchRecord]:
    """The earlier launches of `up` that are in the mesh."""
    names = [peer.agent.name for peer in await list_peers(session)]
    return [launch for launch in read_launches(lambda _: None) if not launch.pool and any(map(launch.named, names))]


class _JoinWatch:
    """Waits for launches to join. However many wait, they share each survey of the mesh."""

    def __init__(self, providers: Providers, session: Session) -> None:
        self._providers, self._session = providers, session
        self._survey = SingleFlight()

    async def wait_for(self, launch: LaunchRecord) -> bool:
        """False if the launch still has no machine after a while. Raises ProviderError if it will not join."""
        began_at = asked_at = had_room_at = time.monotonic()
        while not any(map(launch.named, await self._survey.join("names", self._names))):
            if (now := time.monotonic()) - asked_at < _ASK_PROVIDER_EVERY_S:
                continue
            state, asked_at = await asyncio.to_thread(self._providers[launch.provider].state, launch), now
            if state is LaunchState.WAITING and now - had_room_at > _ROOM_PATIENCE_S:
                return False
            had_room_at = had_room_at if state is LaunchState.WAITING else now
            if state is LaunchState.GONE or now - began_at > _JOIN_PATIENCE_S:
                words = await clear(self._providers, launch)
                tried = ", ".join(launch.addresses)
                raise ProviderError(
                    f"its agent ended: {words}" if state is LaunchState.GONE else f"it cannot reach {tried}"
                )
        return True

    async def _names(self) -> list[str]:
        await asyncio.sleep(_POLL_S)
        return [peer.agent.name for peer in await list_peers(self._session)]
