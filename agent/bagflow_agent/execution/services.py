"""What all of an agent's runs share, of commands and of calls."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bagflow_agent.execution.allowance import Allowance
from bagflow_agent.execution.blame import BlameFilter
from bagflow_agent.execution.footprints.tracers import Tracers
from bagflow_agent.execution.launcher import Launcher
from bagflow_agent.execution.leases.table import RunLeases
from bagflow_agent.execution.mirror.home import Homes
from bagflow_agent.execution.mirror.mirrors import Mirrors
from bagflow_agent.execution.software.bags import SoftwareOfBags
from bagflow_agent.execution.workspace import NO_ROOM
from bagflow_agent.storage.blobs import BlobStore
from bagflow_proto.v1.bag_pb2 import Blob

FetchBlobs = Callable[[str, Sequence[Blob]], Awaitable[None]]

# Blobs are out of reach while a keeper is replaced, which takes up to 15 s. A fetch itself waits out a partition.
FETCH_PAUSES_S = (1.0, 2.0, 4.0, 8.0, 15.0)


@dataclass(frozen=True, slots=True)
class Services:
    """The parts of the runner that each run is handed."""

    agent_name: str
    agent_id: int
    work_dir: Path
    blobs: BlobStore
    allowance: Allowance
    fetch: FetchBlobs
    launcher: Launcher
    blame: BlameFilter
    leases: RunLeases
    homes: Homes
    tracers: Tracers
    mirrors: Mirrors
    software: SoftwareOfBags


async def fetch_patiently(fetch: FetchBlobs, bag: str, blobs: Sequence[Blob]) -> None:
    """Retries for half a minute, and then raises the last OSError or LookupError. A full disk is not retried."""
    for pause_s in FETCH_PAUSES_S:
        try:
            return await fetch(bag, blobs)
        except (OSError, LookupError) as error:
            if getattr(error, "errno", None) in NO_ROOM:
                raise
        await asyncio.sleep(pause_s)
    return await fetch(bag, blobs)
