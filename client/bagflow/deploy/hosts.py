"""SSH destinations, as users type and list them."""

import re
from collections.abc import Iterable
from pathlib import Path

from bagflow.errors import InputError
from bagflow_common.units import shorten
from bagflow_proto.limits import MIB

MAX_HOSTS = 4096
_MAX_FILE_BYTES = 1 * MIB
_HOST = r"(?:\w[\w.@+-]*@)?(?:\w[\w.+-]*|\[[0-9A-Fa-f:.]+\])"
_DESTINATION = re.compile(rf"{_HOST}|ssh://{_HOST}(:\d+)?|(?:\w[\w.-]*@)?[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*")
_WITH_PORT = re.compile(rf"{_HOST}:\d+")
_BRACKETED = re.compile(r"(?:ssh://)?(?P<user>[^\[]*)\[(?P<address>.+)\](?::(?P<port>\d+))?")


def read_text(path: Path) -> str:
    """A small file that a user wrote."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of {_MAX_FILE_BYTES:,} bytes")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def destination(text: str) -> str:
    """What to give `ssh`. Nothing passes that it, or a ProxyCommand's shell, could take for more than a name."""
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
    """Each once, since a host gets one agent."""
    hosts = list(dict.fromkeys(map(destination, texts)))
    if len(hosts) > MAX_HOSTS:
        raise InputError(f"that is {len(hosts):,} hosts, and the limit is {MAX_HOSTS:,}")
    return hosts


def read_hosts(path: Path) -> list[str]:
    """One on each line. `#` starts a comment."""
    hosts = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if entry := line.partition("#")[0].strip():
            try:
                hosts.append(destination(entry))
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}, one on each line, and # before a comment") from None
    if not hosts:
        raise InputError(f"{path} lists no host")
    return hosts
