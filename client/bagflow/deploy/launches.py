"""The record of what `up` and `burst` started: one JSON file for each launch, under the XDG state directory."""

import dataclasses
import json
import os
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import platformdirs

from bagflow.errors import StorageError

FORMAT_VERSION = 1


def state_root() -> Path:
    return platformdirs.user_state_path("bagflow")


def launches_root() -> Path:
    return state_root() / "launches"


def new_launch_id() -> str:
    return secrets.token_hex(4)


@dataclass(slots=True)
class LaunchRecord:
    """One agent, or one Slurm job of them.

    The record is saved before the start, so that a crash leaves nothing unrecorded. The provider then adds what only
    the start reveals, to `place` and `addresses`, and the record is saved again.
    """

    provider: str
    place: str  # the SSH host, Ray's address, Slurm's cluster or a local agent's --share; empty for the only one
    mesh: str  # the same for all launches of one mesh
    key_file: str
    addresses: list[str] = field(default_factory=list)  # where the mesh could be reached
    pool: str = ""  # set by `burst` alone
    ledger: str = ""  # of a mesh's first agent: a state directory that outlasts it
    python: str = ""  # on an SSH host, if the user named it
    id: str = field(default_factory=new_launch_id)
    started_unix_s: float = field(default_factory=time.time)

    def __str__(self) -> str:
        return self.place if self.provider == "ssh" else f"{self.provider} launch {self.id}"

    @property
    def directory(self) -> Path:
        """Holds its log and other files, if those are on this machine."""
        return launches_root() / self.id

    @property
    def is_recorded(self) -> bool:
        return self.directory.with_suffix(".json").exists()

    def named(self, agent_name: str) -> bool:
        """Whether this launch started that agent."""
        return agent_name.endswith(f"-{self.id}")

    def save(self) -> None:
        launches_root().mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self.directory.with_suffix(".new")
        with draft.open("w") as file:
            json.dump({"version": FORMAT_VERSION, **dataclasses.asdict(self)}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.directory.with_suffix(".json"))

    def erase(self) -> None:
        self.directory.with_suffix(".json").unlink(missing_ok=True)


def read_launches(complain: Callable[[str], None] | None = None) -> list[LaunchRecord]:
    """Oldest first. A record that cannot be read is passed to `complain`, or else raised as a StorageError."""
    launches = []
    for path in launches_root().glob("*.json"):
        try:
            launches.append(_read(path))
        except FileNotFoundError:
            continue  # another command has just erased it
        except StorageError as error:
            if complain is None:
                raise
            complain(str(error))
    return sorted(launches, key=lambda launch: launch.started_unix_s)


def _read(path: Path) -> LaunchRecord:
    try:
        stored = json.loads(path.read_bytes())  # msgspec's decoder would refuse a path that is not UTF-8
        if stored["version"] > FORMAT_VERSION:
            raise StorageError(f"{path} was written by a newer bagflow; use that release")
        # A field that a later release adds without raising the version is one that may be ignored.
        launch = msgspec.convert(stored, LaunchRecord)
        if launch.id != path.stem or not launch.id.isalnum():
            raise ValueError
    except (msgspec.DecodeError, ValueError, LookupError, TypeError):
        advice = f"stop the agents whose names end in {path.stem} yourself, and delete the file"
        raise StorageError(f"{path} is damaged; {advice}") from None
    return launch
