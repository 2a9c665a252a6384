"""The options of `bagflow agent`, from the command line and from a TOML file with the same names."""

import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bagflow_common.config.broker import parse_broker
from bagflow_common.config.files import Parsers, option_name, parse_table, read_toml
from bagflow_common.config.resources import parse_resources
from bagflow_common.errors import BadInput
from bagflow_common.labels import check_labels
from bagflow_common.settings import MAX_ADDRESSES, OVERLAYS, WILDCARDS, AgentSettings
from bagflow_common.units import format_address, parse_address, parse_duration, parse_pair, shorten
from bagflow_proto.limits import KIB

MAX_SLOTS = 100_000
MAX_NAME_CHARACTERS = 200
MAX_LABEL_BYTES = 8 * KIB  # labels travel with every mention of the agent


def _text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadInput(f"it takes one value in quotes, not {shorten(str(value))}")
    text = str(value).strip()
    if not text:
        raise BadInput("it is empty")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise BadInput(f"{shorten(text)} has a control character, or bytes that are not UTF-8")
    return text


def _many(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise BadInput(f"it takes true or false, without quotes, not {shorten(str(value))}")
    return value


def _listen(value: object) -> str:
    return format_address(*parse_address(_text(value), listening=True))


def _advertise(value: object) -> list[str]:
    addresses = [_listen(each) for each in _many(value)]
    if len(addresses) > MAX_ADDRESSES:
        raise BadInput(f"the limit is {MAX_ADDRESSES} addresses")
    if any(parse_address(address, listening=True)[0] in WILDCARDS for address in addresses):
        raise BadInput("it takes an address that other machines can dial, not one that means every interface")
    return addresses


def _join(value: object) -> list[str]:
    return list(dict.fromkeys(format_address(*parse_address(_text(each))) for each in _many(value)))


def _overlay(value: object) -> str:
    if (kind := _text(value).lower()) not in OVERLAYS:
        raise BadInput(f"{shorten(kind)} is not an overlay; choose one of {', '.join(OVERLAYS)}")
    return kind


def _name(value: object) -> str:
    if len(name := _text(value)) > MAX_NAME_CHARACTERS:
        raise BadInput(f"the limit is {MAX_NAME_CHARACTERS} characters")
    return name


def parse_count(value: object, limit: int) -> int:
    text = _text(value)
    if not (text.isdecimal() and len(text) < 10 and int(text) <= limit):
        raise BadInput(f"it takes a whole number from 0 to {limit:,}, not {shorten(text)}")
    return int(text)


def _share(value: object) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text := _text(value))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise BadInput(f"write it like 2/4, for the second of four agents on this machine, not {shorten(text)}")
    return int(match[1]), int(match[2])


def _label(key: str, value: object) -> str:
    try:
        return f"{key}={str(value).lower() if isinstance(value, bool) else _text(value)}"
    except BadInput as error:
        raise BadInput(f"{shorten(key)}: {error}") from None


def parse_labels(value: object) -> dict[str, str]:
    if isinstance(value, dict):
        value = [_label(key, each) for key, each in value.items()]
    pairs = [_text(each) for each in _many(value)]
    if len("".join(pairs).encode()) > MAX_LABEL_BYTES:
        raise BadInput(f"the limit for all labels together is {MAX_LABEL_BYTES:,} bytes")
    return dict(map(parse_pair, pairs))


def _duration(value: object) -> float:
    return parse_duration(_text(value))


def _positive_duration(value: object) -> float:
    if not (seconds := _duration(value)):
        raise BadInput("it must be longer than 0; leave it out for no limit")
    return seconds


def _path(value: object) -> Path:
    if not isinstance(value, str) or not value or "\0" in value:
        raise BadInput(f"it takes a path in quotes, not {shorten(str(value))}")
    try:
        return Path(value).expanduser()
    except RuntimeError:
        raise BadInput(f"the home directory in {shorten(value)} is unknown") from None


def _mqtt(value: object) -> str:
    if not isinstance(value, str):
        raise BadInput("it takes one URL in quotes")
    parse_broker(url := value.strip())
    return url


_PARSERS: Parsers = {
    "listen": _listen,
    "advertise": _advertise,
    "no-listen": _flag,
    "join": _join,
    "overlay": _overlay,
    "emulate-rtt": _path,
    "name": _name,
    "slots": lambda value: parse_count(value, MAX_SLOTS),
    "share": _share,
    "state-dir": _path,
    "label": parse_labels,
    "resource": parse_resources,
    "lifetime": _positive_duration,
    "idle-exit": _positive_duration,
    "grace": _duration,
    "key-file": _path,
    "metrics": _listen,
    "mqtt": _mqtt,
    "mqtt-password-file": _path,
    "mqtt-ca-file": _path,
}
# The fields of AgentSettings that are not named as their options are.
_FIELDS = {
    "label": "labels",
    "resource": "resources",
    "lifetime": "lifetime_s",
    "idle-exit": "idle_exit_s",
    "grace": "grace_s",
}


def _parse(options: Mapping[str, object], prefix: str, base: Path) -> dict[str, Any]:
    return {
        _FIELDS.get(name, name.replace("-", "_")): str(base / value) if isinstance(value, Path) else value
        for name, value in parse_table(options, _PARSERS, prefix).items()
    }


def _read_config(path: Path) -> dict[str, Any]:
    """The fields of AgentSettings that the file sets. Its relative paths start at its own directory."""
    options = read_toml(path, 'join = "lab1:7420"')
    # TOML puts whatever follows [label] into it, so options below it would silently become labels.
    for kind in ("label", "resource"):
        table = options.get(kind)
        if isinstance(table, dict) and (strays := [key for key in table if option_name(key) in _PARSERS]):
            raise BadInput(
                f"{path}: {strays[0]} stands among the {kind}s; move it above [{kind}] or, "
                f'if it is meant as a {kind}, write {kind} = ["{strays[0]}=..."]'
            )
    return _parse(options, f"{path}: ", path.parent)


def resolve_settings(given: Mapping[str, object], config: Path | None = None) -> AgentSettings:
    """Options that were `given` on the command line override the file's; labels and resources do so one by one."""
    stored = _read_config(config) if config else {}
    typed = _parse(given, "--", Path())
    if "listen" in typed:
        stored.pop("no_listen", None)
    if typed.get("no_listen"):
        stored.pop("listen", None)
        stored.pop("advertise", None)
    merged = {name: stored.get(name, {}) | typed.get(name, {}) for name in ("labels", "resources")}
    settings = AgentSettings(**stored | typed | merged)
    check_labels(settings.labels)
    if settings.no_listen and (settings.listen or settings.advertise):
        raise BadInput("--no-listen contradicts --listen and --advertise")
    if settings.no_listen and not settings.join:
        raise BadInput("--no-listen needs --join, or nobody could ever reach this agent")
    if (settings.mqtt_password_file or settings.mqtt_ca_file) and not settings.mqtt:
        raise BadInput("--mqtt-password-file and --mqtt-ca-file need --mqtt")
    return settings
