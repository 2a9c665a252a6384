"""`doctor`: what is wrong with this machine or a mesh, and what to do about it."""

import asyncio
import importlib.metadata
import os
import resource
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bagflow.deploy.launches import LaunchRecord, read_launches, state_root
from bagflow.deploy.meshes import session_with, troubles
from bagflow.deploy.providers.base import LaunchState, ProviderError
from bagflow.deploy.providers.registry import Providers
from bagflow.errors import UnreachableError
from bagflow.transport.remote import list_bags, list_peers
from bagflow_agent.execution.allowance import detect_allowance, usable_slots
from bagflow_common.errors import BadInput
from bagflow_common.security.keys import configured_key_path, read_key
from bagflow_common.security.tls import Trouble
from bagflow_proto.limits import MIB
from bagflow_proto.v1.client_pb2 import Peer

_FULL_BYTES = 16 * MIB
_LOW_BYTES = 1024 * MIB
_PROCESSES_PER_SLOT = 4
_OTHER_PROCESSES = 128  # threads count too; a guess
_MAX_DIALLED = 32
_COPY_THE_KEY = "copy the key file from a machine of the mesh, or name it with --key-file"
_ADVICE = {
    Trouble.WRONG_KEY: _COPY_THE_KEY,
    Trouble.CLOSED: "start an agent there, or correct the port; after `bagflow down`, unset BAGFLOW_CONNECT",
    Trouble.NOT_BAGFLOW: "use the port in the agent's `listening on` line",
    Trouble.UNKNOWN_HOST: "correct the name, or use the machine's IP address",
}


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """The outcome of one check, and what to do about it. It is one row of `doctor --json`."""

    check: str
    state: str  # ok, warning or problem
    detail: str
    advice: str | None = None


async def examine(providers: Providers, address: str | None, key_file: Path) -> list[Diagnosis]:
    diagnoses = [*_disks(), *_limits()]
    try:
        key = read_key(key_file)
    except BadInput as error:
        if not address and key_file == configured_key_path() and not key_file.exists():
            return [Diagnosis("key", "ok", f"none at {key_file}; a mesh's first agent makes it"), *diagnoses]
        return [Diagnosis("key", "problem", str(error).partition(". Copy")[0], _COPY_THE_KEY), *diagnoses]
    if key_file.stat().st_mode & 0o077:
        mine = Diagnosis(
            "key", "warning", "other users can read it, and so run commands as you", f"chmod 600 {key_file}"
        )
    else:
        mine = Diagnosis("key", "ok", str(key_file))
    return [mine, *diagnoses, *(await _mesh(providers, address, key) if address else ())]


def _disks() -> Iterator[Diagnosis]:
    for path, variable in ((state_root(), "XDG_STATE_HOME"), (Path(tempfile.gettempdir()), "TMPDIR")):
        nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            yield Diagnosis("disk", "problem", f"cannot write in {nearest}", f"set {variable} to a directory of yours")
            continue
        free = shutil.disk_usage(nearest).free
        state = "problem" if free < _FULL_BYTES else "warning" if free < _LOW_BYTES else "ok"
        advice = f"free some space, drop old bags with `bagflow forget`, or set {variable} to a larger disk"
        yield Diagnosis("disk", state, f"{free // MIB:,} MiB free for {path}", None if state == "ok" else advice)


def _limits() -> Iterator[Diagnosis]:
    cores = detect_allowance().cores
    processes = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if (slots := usable_slots(cores)) < cores:
        detail = f"the limit on open files allows {slots} of {cores} slots"
        yield Diagnosis("limits", "warning", detail, "raise the hard limit (ulimit -Hn, or LimitNOFILE under systemd)")
    elif 0 <= processes < cores * _PROCESSES_PER_SLOT + _OTHER_PROCESSES:
        detail = f"{processes} processes and threads are few for {cores} slots"
        yield Diagnosis("limits", "warning", detail, "raise `ulimit -u`, or give the agent fewer --slots")
    else:
        yield Diagnosis("limits", "ok", f"open files and processes suffice for {cores} slots")


async def _mesh(providers: Providers, address: str, key: bytes) -> list[Diagnosis]:
    try:
        async with session_with([address], key) as session:
            peers, bags = await list_peers(session), await list_bags(session)
    except UnreachableError as error:
        trouble = next((each for each in Trouble if each.value in str(error)), Trouble.SILENT)
        advice = _ADVICE.get(trouble, "check that the machine is up, and that no firewall blocks the port")
        return [Diagnosis("key" if trouble is Trouble.WRONG_KEY else "mesh", "problem", str(error), advice)]
    slots = sum(peer.agent.slots for peer in peers)
    size = f"{len(peers)} agents with {slots} slots, through {address}"
    diagnoses = [
        Diagnosis("mesh", "ok", size) if slots else Diagnosis("mesh", "warning", size, "add some with `bagflow up`")
    ]
    dialled = [peer for peer in peers if peer.agent.addresses][:_MAX_DIALLED]
    answers = await asyncio.gather(*(troubles(peer.agent.addresses, key) for peer in dialled))
    for peer, found in zip(dialled, answers, strict=True):
        if all(found):
            advice = "it works through its own links; to let others dial it, open its port or set --advertise"
            diagnoses.append(Diagnosis("reach", "warning", f"{peer.agent.name}: {found[0]}", advice))
    for peer in peers:
        if peer.storage_trouble:
            detail = f"{peer.agent.name}: {peer.storage_trouble}"
            diagnoses.append(Diagnosis("disk", "problem", detail, "free space there, or `bagflow forget` old bags"))
    if alone := sum(not bag.copies for bag in bags):
        diagnoses.append(
            Diagnosis("copies", "warning", f"only one agent holds {alone} of the bags", "add another agent")
        )
    return [*diagnoses, *_versions(peers), *await _missing(providers, peers)]


async def _missing(providers: Providers, peers: Sequence[Peer]) -> list[Diagnosis]:
    """Diagnoses the launches that `up` started for this mesh, and that are not in it."""
    launches = [launch for launch in read_launches(lambda _: None) if not launch.pool]
    present = [launch for launch in launches if any(launch.named(peer.agent.name) for peer in peers)]
    meshes = {launch.mesh for launch in present}
    addresses = {address for peer in peers for address in peer.agent.addresses}

    async def inquire(launch: LaunchRecord) -> Diagnosis:
        try:
            state = await asyncio.to_thread(providers[launch.provider].state, launch)
        except ProviderError as error:
            return Diagnosis("launch", "warning", f"{launch}: {error}", "if it is gone for good: bagflow down --force")
        if state is LaunchState.WAITING:
            return Diagnosis("launch", "ok", f"{launch} waits for a machine")
        if state is LaunchState.GONE:
            advice = f"start it again with `bagflow up`; any log is in {launch.directory}, or the like on its host"
            return Diagnosis("launch", "warning", f"{launch} has ended", advice)
        advice = f"unless it has only just started, let its machine reach one of {', '.join(launch.addresses[:4])}"
        return Diagnosis("launch", "warning", f"{launch} runs, but is not in the mesh", advice)

    ours = [launch for launch in launches if launch.mesh in meshes or addresses.intersection(launch.addresses)]
    return await asyncio.gather(*(inquire(launch) for launch in ours if launch not in present))


def _versions(peers: Sequence[Peer]) -> Iterator[Diagnosis]:
    version = importlib.metadata.version("bagflow")
    python = f"{sys.implementation.name}-{sys.version_info.major}.{sys.version_info.minor}"
    if odd := [f"{peer.agent.name} has {peer.agent.version}" for peer in peers if peer.agent.version != version]:
        yield Diagnosis("versions", "warning", f"this is {version}, but {', '.join(odd[:5])}", "install one release")
    else:
        yield Diagnosis("versions", "ok", f"every agent has bagflow {version}")
    if odd := [peer.agent.name for peer in peers if peer.agent.slots and peer.agent.python != python]:
        detail = f"{', '.join(odd[:5])} can run commands, but no functions from {python}"
        yield Diagnosis("versions", "warning", detail, f"start those agents with {python}")
