"""SSH destinations, as users type and list them."""

import re
from collections.abc import Iterable
from pathlib import Path

from bagflow.errors import InputError, as_input_error
from bagflow_common.config.files import read_text
from bagflow_common.units import shorten

MAX_HOSTS = 4096
_HOST = r"(?:\w[\w.@+-]*@)?(?:\w[\w.+-]*|\[[0-9A-Fa-f:.]+\])"
_DESTINATION = re.compile(rf"{_HOST}|ssh://{_HOST}(:\d+)?|(?:\w[\w.-]*@)?[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*")
_WITH_PORT = re.compile(rf"{_HOST}:\d+")
_BRACKETED = re.compile(r"(?:ssh://)?(?P<user>[^\[]*)\[(?P<address>.+)\](?::(?P<port>\d+))?")


def destination(text: str) -> str:
    """What to give `ssh`. Refuses text that ssh or a ProxyCommand's shell could take for more than a name."""
    if _WITH_PORT.fullmatch(text):
        return f"ssh://{text}"
    if not _DESTINATION.fullmatch(text):
        raise InputError(f"{shorten(text)} is not an SSH host; write it like lab1, me@lab1 or me@lab1:2222")
    return text


def ssh_arguments(place: str) -> list[str]:
    """The end of a command line, up to the remote command. OpenSSH 9.2 takes no IPv6 address in brackets."""
    if not (match := _BRACKETED.fullmatch(place)):
        return ["--", place]
    return [*(["-p", match["port"]] if match["port"] else []), "--", match["user"] + match["address"]]


def destinations(texts: Iterable[str]) -> list[str]:
    """Without repeats, since a host gets one agent."""
    hosts = list(dict.fromkeys(map(destination, texts)))
    if len(hosts) > MAX_HOSTS:
        raise InputError(f"that is {len(hosts):,} hosts, and the limit is {MAX_HOSTS:,}")
    return hosts


def read_hosts(path: Path) -> list[str]:
    """A host on each line. `#` starts a comment."""
    with as_input_error():
        lines = read_text(path).splitlines()
    hosts = []
    for number, line in enumerate(lines, 1):
        if entry := line.partition("#")[0].strip():
            try:
                hosts.append(destination(entry))
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}, one on each line, and # before a comment") from None
    if not hosts:
        raise InputError(f"{path} lists no host")
    return hosts
