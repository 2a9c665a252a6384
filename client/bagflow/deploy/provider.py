"""What `up`, `down` and `burst` need of a system that has machines."""

import contextlib
import enum
import ipaddress
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from bagflow.deploy.launches import Launch
from bagflow.errors import Error
from bagflow_common.settings import DEFAULT_GRACE_S
from bagflow_common.units import parse_address

# An agent's grace, the 20 s that it may take to hand over, and some slack.
STOP_PATIENCE_S = DEFAULT_GRACE_S + 30


class ProviderError(Error):
    """A provider refused, or could not be asked."""


class NotStarted(ProviderError):
    """A start failed so early that there is certainly nothing to stop."""


class State(enum.Enum):
    WAITING = "waiting"  # for a machine
    RUNNING = "running"
    GONE = "gone"


@dataclass(frozen=True, slots=True)
class Order:
    """What to start. A provider ignores the fields that are another's."""

    key: bytes = field(default=b"", repr=False)
    join: Sequence[str] = ()
    slots: int | None = None
    gpus: int = 0
    memory_bytes: int = 0
    labels: dict[str, str] = field(default_factory=dict)
    idle_exit_s: float | None = None
    listen: str | None = None
    ray_node: str | None = None
    sbatch_options: Sequence[str] = ()

    def agent_options(self) -> list[str]:
        options = [f"--join={address}" for address in self.join]
        options += [f"--label={key}={value}" for key, value in self.labels.items()]
        options += [] if self.slots is None else [f"--slots={self.slots}"]
        options += [] if self.idle_exit_s is None else [f"--idle-exit={self.idle_exit_s:.3f}"]
        return options + ([f"--listen={self.listen}"] if self.listen else [])


class Provider(Protocol):
    """Its methods block, may run in several threads at once, and raise ProviderError.

    A launch is found again by its id alone, so one that was recorded but never started is simply gone.
    """

    def start(self, launch: Launch, order: Order) -> str:
        """Ask for the agents, whose names end in the launch's id. Returns what the user should know, if anything."""

    def state(self, launch: Launch) -> State: ...

    def stop(self, launch: Launch) -> str:
        """Let its agents leave, wait for that, and clear up. Returns the last line that they logged."""

    def salvage(self, launch: Launch, held: Sequence[str]) -> str:
        """If an ended agent left a ledger with a bag that is not `held`, set it aside and say where."""
        return ""


class Providers(contextlib.ExitStack):
    """Each is loaded when it is first needed."""

    def __init__(self) -> None:
        super().__init__()
        self._loaded: dict[str, Provider] = {}
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> Provider:
        from bagflow.deploy import on_local, on_ray, on_slurm, on_ssh

        kinds: dict[str, Callable[[], Provider]] = {
            "local": on_local.Local,
            "ssh": lambda: self.enter_context(contextlib.closing(on_ssh.Ssh())),
            "slurm": on_slurm.Slurm,
            "ray": lambda: self.enter_context(contextlib.closing(on_ray.Ray())),
        }
        with self._lock:
            if name not in kinds:
                raise ProviderError(f"this release of bagflow has no provider {name!r}")
            if name not in self._loaded:
                self._loaded[name] = kinds[name]()
            return self._loaded[name]


def without_loopback(addresses: Iterable[str]) -> list[str]:
    """Those that mean the same on another machine."""
    return [address for address in addresses if not _is_loopback(parse_address(address)[0])]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
