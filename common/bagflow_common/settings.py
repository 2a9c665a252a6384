"""An agent's options. Cheap to import, since clients describe their temporary agents with it."""

import json
from dataclasses import asdict, dataclass, field

from bagflow_common.security.keys import Identity, identity_of

EXIT_BAD_INPUT = 2
EXIT_REFUSED = 3
DEFAULT_PORT = 7420
DEFAULT_GRACE_S = 30.0
MAX_LOCAL_AGENTS = 256  # at about 70 MB each, more would exhaust most machines
MAX_ADDRESSES = 8  # that one agent advertises
WILDCARDS = ("0.0.0.0", "::")
OVERLAYS = ("decentralized", "centralized", "random")


@dataclass(slots=True)
class AgentSettings:
    """The checked options of `bagflow agent`, and two more that only a client sets for its temporary agents."""

    listen: str | None = None  # None: every interface, on DEFAULT_PORT if that is free
    advertise: list[str] = field(default_factory=list)
    no_listen: bool = False
    join: list[str] = field(default_factory=list)
    overlay: str | None = None
    emulate_rtt: str | None = None
    name: str | None = None
    slots: int | None = None
    share: tuple[int, int] = (1, 1)  # (2, 4) is the second of four agents that divide the machine
    state_dir: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    resources: dict[str, int] = field(default_factory=dict)
    lifetime_s: float | None = None
    idle_exit_s: float | None = None
    grace_s: float = DEFAULT_GRACE_S
    key_file: str | None = None
    metrics: str | None = None
    mqtt: str | None = field(default=None, repr=False)  # it may hold a password
    mqtt_password_file: str | None = None
    mqtt_ca_file: str | None = None
    # No other agent can hold the bags in the state directory, so this agent becomes their keeper at once.
    alone: bool = False
    # The state directory is deleted when the client ends, so nothing there need outlast a power cut.
    disposable: bool = False


def launch_line(settings: AgentSettings, key: bytes) -> bytes:
    """What `python -m bagflow_agent.daemon` expects on its standard input."""
    identity = [pem.decode() for pem in identity_of(key)]
    return json.dumps({"identity": identity, **asdict(settings)}).encode() + b"\n"


def parse_launch_line(line: bytes) -> tuple[AgentSettings, Identity]:
    fields = json.loads(line)
    identity = Identity(*(pem.encode() for pem in fields.pop("identity")))
    return AgentSettings(**fields), identity
