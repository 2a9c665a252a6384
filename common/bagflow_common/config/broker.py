"""What `--mqtt URL` says. No message here quotes the URL, since it may hold a password."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from bagflow_common.errors import BadInput
from bagflow_common.units import format_address, parse_address

MAX_CHARACTERS = 4096
_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
# The last @ ends the password, which may therefore hold @, / and # as they are.
_URL = re.compile(r"(mqtts?)://(?:([^:]*)(?::(.*))?@)?([^/@]+)(/[^@]*)?", re.IGNORECASE)
_FORM = "write it like mqtt://HOST or mqtts://USER@HOST:PORT/PREFIX"


@dataclass(frozen=True, slots=True)
class Broker:
    """Where to publish, and as whom."""

    host: str
    port: int
    has_tls: bool
    prefix: str
    username: str | None
    password: str | None = field(repr=False)

    @property
    def address(self) -> str:
        return format_address(self.host, self.port)


def parse_broker(url: str) -> Broker:
    if len(url) > MAX_CHARACTERS:
        raise BadInput(f"the limit is {MAX_CHARACTERS:,} characters")
    if not url.isprintable() or not (match := _URL.fullmatch(url)):
        raise BadInput(f"it is not the URL of a broker; {_FORM}")
    scheme, username, password, place, path = match.groups("")
    scheme = scheme.lower()
    try:
        has_port = ":" in place.rpartition("]")[2]
        host, port = parse_address(place if has_port else f"{place}:{_DEFAULT_PORTS[scheme]}")
        host.encode("idna")  # as dialling will
    except (BadInput, UnicodeError):
        raise BadInput(f"its host or port is not valid; {_FORM}") from None
    prefix = unquote(path).strip("/") or "bagflow"
    if not prefix.isprintable() or prefix.startswith("$") or any(mark in prefix for mark in "+#?"):
        raise BadInput("its path is the prefix of the topics, and can neither hold +, # or ? nor start with $")
    if password and not username:
        raise BadInput(f"it has a password but no user; {_FORM}")
    return Broker(host, port, scheme == "mqtts", prefix, unquote(username) or None, unquote(password) or None)
