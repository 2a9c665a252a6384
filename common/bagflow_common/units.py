"""Option values as people type them. Each parser raises BadInput; the caller adds the option's name."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal

from bagflow_common.errors import BadInput
from bagflow_proto.v1.bag_pb2 import Flow, Policy

_NUMBER = r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_DURATION_PART = re.compile(rf"{_NUMBER} *([a-z]+) *")
_SIZE = re.compile(rf"{_NUMBER} *(?:([kmgtp])(?:i?b|i)?|b)?")
_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+(?:%[\w.-]+)?)\]|([\w.-]+)):([0-9]{1,5})")
_UNIT_S = {
    **dict.fromkeys(("ms", "msec"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
_MAX_DURATION_S = 10 * 365 * 86400  # Longer is a typing error, and overflows some timers.
_MAX_SIZE_BYTES = 2**63 - 1
_MAX_CHARACTERS = 100
_PHASES = ("flood", "steady", "endgame")
_WEIGHTS = ("queue", "speed", "load", "latency")


def shorten(text: str | bytes) -> str:
    """A user's text, quoted and cut to fit a message."""
    head = text[:60]
    shown = head.decode(errors="replace") if isinstance(head, bytes) else head
    return repr(shown + "..." if len(text) > len(head) else shown)


def parse_duration(text: str) -> float:
    """Seconds from `90`, `1.5m` or `1h30m`."""
    cleaned = text.strip().lower()
    if re.fullmatch(_NUMBER, cleaned):
        cleaned += "s"
    parts = _DURATION_PART.findall(cleaned[:_MAX_CHARACTERS])
    if not parts or _DURATION_PART.sub("", cleaned) or any(unit not in _UNIT_S for _, unit in parts):
        raise BadInput(f"{shorten(text)} is not a duration; write it like 90s, 5m, 1h30m or 2d")
    seconds = sum(float(number) * _UNIT_S[unit] for number, unit in parts)
    if seconds > _MAX_DURATION_S or len(cleaned) > _MAX_CHARACTERS:
        raise BadInput(f"{shorten(text)} is too long a duration; the limit is ten years")
    return seconds


def parse_size(text: str) -> int:
    """Bytes from `4096`, `512M` or `1.5GiB`. Every unit is binary."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise BadInput(f"{shorten(text)} is not a size; write it like 512M or 4G")
    power = "kmgtp".index(match[2]) + 1 if match[2] else 0
    if len(match[1]) > _MAX_CHARACTERS or (size := math.ceil(Decimal(match[1]) * 1024**power)) > _MAX_SIZE_BYTES:
        raise BadInput(f"{shorten(text)} is too large a size")
    return int(size)


def parse_pair(text: str) -> tuple[str, str]:
    """Key and value from `K=V`. The value may be empty or hold more `=`."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise BadInput(f"{shorten(text)} is not of the form KEY=VALUE")
    return key.strip(), value


def parse_address(text: str, *, listening: bool = False) -> tuple[str, int]:
    """Host and port from `lab1:7420` or `[::1]:7420`. Only a listener may ask for port 0."""
    match = _ADDRESS.fullmatch(text.strip())
    if not match:
        raise BadInput(f"{shorten(text)} is not of the form HOST:PORT, such as lab1:7420 or [::1]:7420")
    port, lowest = int(match[3]), 0 if listening else 1
    if not lowest <= port <= 65535:
        raise BadInput(f"the port in {shorten(text)} must be from {lowest} to 65535")
    return match[1] or match[2], port


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_policy(kind: str | None, flows: Sequence[str] = ()) -> Policy:
    """The policy that `--policy` and every `--flow` describe. A phase's own weights win, in any order."""
    kind = (kind or "adaptive").strip().lower()
    if kind not in ("adaptive", "vector"):
        raise BadInput(f"{shorten(kind)} is not a policy; choose adaptive or vector")
    if kind == "adaptive":
        if flows:
            raise BadInput("--flow sets the weights of the vector policy; add --policy vector")
        return Policy(kind=Policy.KIND_ADAPTIVE)
    given: dict[str, Flow] = {}
    for flow in flows:
        phase, _, weights = flow.lower().rpartition(":")
        phase = phase.strip()
        if phase and phase not in _PHASES:
            raise BadInput(f"--flow: {shorten(phase)} is not a phase; the phases are {', '.join(_PHASES)}")
        if phase in given:
            raise BadInput(f"--flow is given twice for {phase or 'all phases'}; join the weights with commas")
        given[phase] = _parse_weights(weights)
    flood, steady, endgame = (given.get(phase, given.get("")) for phase in _PHASES)
    return Policy(kind=Policy.KIND_VECTOR, flood=flood, steady=steady, endgame=endgame)


def _parse_weights(text: str) -> Flow:
    weights: dict[str, float] = {}
    for item in text.strip().removesuffix(",").split(","):
        name, _, number = (part.strip() for part in item.partition("="))
        if name not in _WEIGHTS:
            raise BadInput(
                f"--flow: {shorten(name)} is not a weight; write them like queue=-0.7,speed=0.3,load=-0.1,latency=-0.3"
            )
        if name in weights:
            raise BadInput(f"--flow: {name} is given twice")
        try:
            weights[name] = float(number)
        except ValueError:
            weights[name] = math.nan
        if not math.isfinite(weights[name]):
            raise BadInput(f"--flow: {name} needs a number, not {shorten(number)}")
    return Flow(**weights)
