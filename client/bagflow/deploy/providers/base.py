"""What `up`, `down` and `burst` need of a system that has machines."""

import contextlib
import enum
import ipaddress
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from bagflow.deploy.launches import LaunchRecord
from bagflow.errors import Error
from bagflow_common.settings import DEFAULT_GRACE_S
from bagflow_common.units import parse_address

# An agent's grace, the 20 s that it may take to hand over, and some slack.
STOP_PATIENCE_S = DEFAULT_GRACE_S + 30


class ProviderError(Error):
    """A provider refused, or could not be asked."""


class NotStarted(ProviderError):
    """A start failed so early that there is certainly nothing to stop."""


@contextlib.contextmanager
def reraising(caught: type[Exception], raised: type[ProviderError] = ProviderError) -> Iterator[None]:
    try:
        yield
    except caught as error:
        raise raised(str(error)) from None


class LaunchState(enum.Enum):
    """What a provider knows of a launch."""

    WAITING = "waiting"  # for a machine
    RUNNING = "running"
    GONE = "gone"


@dataclass(frozen=True, slots=True)
class AgentSpec:
    """What agents to start. A provider ignores the fields that are meant for other providers."""

    key: bytes = field(default=b"", repr=False)
    join: Sequence[str] = ()
    slots: int | None = None
    gpus: int = 0
    memory_bytes: int = 0
    labels: dict[str, str] = field(default_factory=dict)
    resources: dict[str, int] = field(default_factory=dict)
    idle_exit_s: float | None = None
    listen: str | None = None
    ray_node: str | None = None
    sbatch_options: Sequence[str] = ()

    def agent_options(self) -> list[str]:
        options = [f"--join={address}" for address in self.join]
        options += [f"--label={key}={value}" for key, value in self.labels.items()]
        options += [f"--resource={name}={amount}" for name, amount in self.resources.items()]
        options += [] if self.slots is None else [f"--slots={self.slots}"]
        options += [] if self.idle_exit_s is None else [f"--idle-exit={self.idle_exit_s:.3f}"]
        return options + ([f"--listen={self.listen}"] if self.listen else [])


class Provider(Protocol):
    """A system that has machines. Its methods block, may run in several threads at once, and raise ProviderError.

    A launch is found again by its id alone, so one that was recorded but never started is simply gone.
    """

    def start(self, launch: LaunchRecord, spec: AgentSpec) -> str:
        """Ask for the agents, whose names end in the launch's id. Returns what the user should know, if anything."""

    def state(self, launch: LaunchRecord) -> LaunchState: ...

    def stop(self, launch: LaunchRecord) -> str:
        """Let its agents leave, wait for that, and clear up. Returns the last line that they logged."""

    def salvage(self, launch: LaunchRecord, held: Sequence[str]) -> str:
        """If an ended agent left a ledger with a bag that is not `held`, set it aside and say where."""
        return ""


def without_loopback(addresses: Iterable[str]) -> list[str]:
    """The addresses that mean the same on another machine."""
    return [address for address in addresses if not _is_loopback(parse_address(address)[0])]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
