"""HOST:PORT as users type it, and the addresses at which others may find this machine."""

import ipaddress
import re
import socket

from bagflow_agent.daemon.settings import DEFAULT_PORT
from bagflow_agent.errors import BadInput

MAX_ADDRESSES = 8
WILDCARDS = ("0.0.0.0", "[::]")

_ADDRESS = re.compile(r"(?P<host>\[[0-9a-fA-F:.]+(%[\w.-]+)?\]|[\w.-]{0,253})(:(?P<port>\d{1,5}))?", re.ASCII)


def split_address(text: str, default_port: int = DEFAULT_PORT) -> tuple[str, int]:
    """The host, which keeps its brackets and may be empty, and the port."""
    match = _ADDRESS.fullmatch(text.strip())
    if not match or not match[0] or int(match["port"] or 0) > 65535 or match["host"].isdigit():
        raise BadInput(f"{text!r} is not an address: write HOST:PORT, such as lab1:7420 or [2001:db8::1]:7420")
    return match["host"], int(match["port"] or default_port)


def parse_address(text: str) -> str:
    """An address to connect to, as HOST:PORT."""
    host, port = split_address(text)
    if port == 0:
        raise BadInput(f"cannot connect to {text}: use the port that the agent printed after 'listening on'")
    return f"{host or 'localhost'}:{port}"


def interface_hosts() -> list[str]:
    """This machine's addresses, IPv4 first. Loopback is offered only if there is nothing else."""
    import psutil

    is_up = {name: status.isup for name, status in psutil.net_if_stats().items()}
    found = [
        ipaddress.ip_address(address.address)
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        # An alias such as eth0:1 has the status of its interface.
        if is_up.get(name.partition(":")[0]) and address.family in (socket.AF_INET, socket.AF_INET6)
    ]
    # An IPv6 link-local address means nothing without the name of the dialler's interface.
    usable = [ip for ip in found if not ip.is_loopback and not (ip.version == 6 and ip.is_link_local)]
    usable.sort(key=lambda ip: (ip.is_link_local, ip.version))
    hosts = dict.fromkeys(f"[{ip}]" if ip.version == 6 else str(ip) for ip in usable)
    return list(hosts)[:MAX_ADDRESSES] or ["127.0.0.1"]
