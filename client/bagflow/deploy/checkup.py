"""`doctor`: what is wrong with this machine or a mesh, and what to do about it."""

import importlib.metadata
import resource
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bagflow.deploy.launches import state_root
from bagflow.deploy.meshes import session_with, troubles
from bagflow.errors import UnreachableError
from bagflow.remote import list_bags, list_peers
from bagflow_agent.daemon.keys import read_key
from bagflow_agent.errors import BadInput
from bagflow_agent.execution.allowance import detect_allowance, usable_slots
from bagflow_proto.limits import MIB
from bagflow_proto.v1.client_pb2 import Peer

_FULL_BYTES = 16 * MIB
_LOW_BYTES = 1024 * MIB
_PROCESSES_PER_SLOT = 4
_OTHER_PROCESSES = 128  # threads count too; a guess
_MAX_DIALLED = 32


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    state: str  # ok, warning or problem
    detail: str
    advice: str | None = None


async def examine(address: str | None, key_file: Path) -> list[Finding]:
    findings = [*_disks(), *_limits()]
    try:
        key = read_key(key_file)
    except BadInput as error:
        if not address and not key_file.exists():
            return [Finding("key", "ok", f"none at {key_file}; a mesh's first agent makes it"), *findings]
        advice = "copy the key file from a machine of the mesh, or name it with --key-file"
        return [Finding("key", "problem", str(error).partition(". Copy")[0], advice), *findings]
    if key_file.stat().st_mode & 0o077:
        mine = Finding("key", "warning", "other users can read it, and so run commands as you", f"chmod 600 {key_file}")
    else:
        mine = Finding("key", "ok", str(key_file))
    return [mine, *findings, *(await _mesh(address, key) if address else ())]


def _disks() -> Iterator[Finding]:
    for path, variable in ((state_root(), "XDG_STATE_HOME"), (Path(tempfile.gettempdir()), "TMPDIR")):
        free = shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free
        state = "problem" if free < _FULL_BYTES else "warning" if free < _LOW_BYTES else "ok"
        advice = f"free some space, drop old bags with `bagflow forget`, or set {variable} to a larger disk"
        yield Finding("disk", state, f"{free // MIB:,} MiB free for {path}", None if state == "ok" else advice)


def _limits() -> Iterator[Finding]:
    cores = detect_allowance().cores
    processes = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if (slots := usable_slots(cores)) < cores:
        detail = f"the limit on open files allows {slots} of {cores} slots"
        yield Finding("limits", "warning", detail, "raise the hard limit (ulimit -Hn, or LimitNOFILE under systemd)")
    elif 0 <= processes < cores * _PROCESSES_PER_SLOT + _OTHER_PROCESSES:
        detail = f"{processes} processes and threads are few for {cores} slots"
        yield Finding("limits", "warning", detail, "raise `ulimit -u`, or give the agent fewer --slots")
    else:
        yield Finding("limits", "ok", f"open files and processes suffice for {cores} slots")


async def _mesh(address: str, key: bytes) -> list[Finding]:
    try:
        async with session_with([address], key) as session:
            peers, bags = await list_peers(session), await list_bags(session)
    except UnreachableError as error:
        advice = "check the address, that the agent runs, that both have one key, and that no firewall is between"
        return [Finding("mesh", "problem", str(error), advice)]
    slots = sum(peer.agent.slots for peer in peers)
    size = f"{len(peers)} agents with {slots} slots, through {address}"
    findings = [
        Finding("mesh", "ok", size) if slots else Finding("mesh", "warning", size, "add some with `bagflow up`")
    ]
    for peer in [peer for peer in peers if peer.agent.addresses][:_MAX_DIALLED]:
        if all(found := await troubles(peer.agent.addresses, key)):
            advice = "it works through its own links; to let others dial it, open its port or set --advertise"
            findings.append(Finding("reach", "warning", f"{peer.agent.name}: {found[0]}", advice))
    for peer in peers:
        if peer.storage_trouble:
            detail = f"{peer.agent.name}: {peer.storage_trouble}"
            findings.append(Finding("disk", "problem", detail, "free space there, or `bagflow forget` old bags"))
    if alone := sum(not bag.copies for bag in bags):
        findings.append(Finding("copies", "warning", f"only one agent holds {alone} of the bags", "add another agent"))
    return [*findings, *_versions(peers)]


def _versions(peers: Sequence[Peer]) -> Iterator[Finding]:
    version = importlib.metadata.version("bagflow")
    python = f"{sys.implementation.name}-{sys.version_info.major}.{sys.version_info.minor}"
    if odd := [f"{peer.agent.name} has {peer.agent.version}" for peer in peers if peer.agent.version != version]:
        yield Finding("versions", "warning", f"this is {version}, but {', '.join(odd[:5])}", "install one release")
    else:
        yield Finding("versions", "ok", f"every agent has bagflow {version}")
    if odd := [peer.agent.name for peer in peers if peer.agent.slots and peer.agent.python != python]:
        detail = f"{', '.join(odd[:5])} can run commands, but no functions from {python}"
        yield Finding("versions", "warning", detail, f"start those agents with {python}")
