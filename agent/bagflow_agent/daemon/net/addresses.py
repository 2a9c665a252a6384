"""Where an agent listens, and the addresses at which others may find it."""

import contextlib
import ipaddress
import socket

from bagflow_common.errors import BadInput
from bagflow_common.security import tls
from bagflow_common.security.keys import Secret
from bagflow_common.settings import DEFAULT_PORT, MAX_ADDRESSES, WILDCARDS, AgentSettings
from bagflow_common.units import format_address, parse_address

# Further agents on a host take the next ports, which a firewall can allow and a restart finds again.
_DEFAULT_PORTS = 32


def listen(server: "tls.Server", wanted: str | None, key: Secret) -> str:
    """Bind the server, and return HOST:PORT with the real port."""
    if wanted is None:
        for port in range(DEFAULT_PORT, DEFAULT_PORT + _DEFAULT_PORTS):
            with contextlib.suppress(BadInput):
                return listen(server, f"0.0.0.0:{port}", key)
    host, port = parse_address(wanted or "0.0.0.0:0", listening=True)
    return format_address(host, tls.bind(server, format_address(host, port), key))


def advertised(settings: AgentSettings, listening: str | None) -> list[str]:
    if listening is None:
        return []
    host, port = parse_address(listening)
    if settings.advertise:
        given = (parse_address(address, listening=True) for address in settings.advertise)
        return [format_address(given_host, given_port or port) for given_host, given_port in given]
    return [format_address(each, port) for each in (interface_hosts() if host in WILDCARDS else [host])]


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
    hosts = dict.fromkeys(str(ip) for ip in usable)
    return list(hosts)[:MAX_ADDRESSES] or ["127.0.0.1"]
