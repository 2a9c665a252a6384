"""The pools of `bagflow burst`, from a TOML file."""

import dataclasses
import math
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bagflow.deploy.providers.base import AgentSpec
from bagflow.deploy.providers.hosts import MAX_HOSTS, destinations
from bagflow.errors import InputError, as_input_error
from bagflow_common.config.agent import parse_count, parse_labels
from bagflow_common.config.files import Parsers, parse_table, read_toml
from bagflow_common.config.resources import parse_resources
from bagflow_common.errors import BadInput
from bagflow_common.labels import check_labels
from bagflow_common.units import parse_duration, parse_size, shorten

MAX_POOLS = 100
# Guesses. Slurm's is for a queue with room, and Ray's for a node that has to boot.
_START_UP_S = {"local": 2.0, "ssh": 10.0, "slurm": 15.0, "ray": 60.0}
_ONLY_FOR = {"hosts": "ssh", "python": "ssh", "sbatch": "slurm", "address": "ray"}


@dataclass(frozen=True, slots=True)
class Pool:
    """One [[pool]] of the file: where agents come from, what they are like, and what they cost."""

    name: str
    provider: str
    limit: int  # agents, counting those that wait
    price: float  # of one agent for an hour
    start_up_s: float
    idle_s: float
    agent: AgentSpec
    places: list[str]
    python: str = ""


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise BadInput(f"it takes text in quotes, neither empty nor with invisible characters: {shorten(str(value))}")
    return value.strip()


def _count(value: object) -> int:
    return parse_count(value, MAX_HOSTS)


def _price(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise BadInput(f"it takes a number such as 0.35, without quotes or a currency, not {shorten(str(value))}")
    return value


def _labels(value: object) -> dict[str, str]:
    check_labels(labels := parse_labels(value))
    return labels


def _words(value: object) -> list[str]:
    return [_text(each) for each in value] if isinstance(value, list) else shlex.split(_text(value))


_PARSERS: Parsers = {
    "name": _text,
    "provider": lambda value: _text(value).lower(),
    "limit": _count,
    "price": _price,
    "slots": _count,
    "gpus": _count,
    "memory": lambda value: parse_size(str(value)),
    "label": _labels,
    "resource": parse_resources,
    "start-up": lambda value: parse_duration(str(value)),
    "idle-exit": lambda value: parse_duration(str(value)),
    "hosts": lambda value: destinations(_words(value)),
    "python": _text,
    "sbatch": _words,
    "address": _text,
}


def read_pools(path: Path) -> list[Pool]:
    """In order of preference. Raises InputError."""
    with as_input_error():
        document = read_toml(path, 'provider = "slurm"')
    tables: Any = next(iter(document.values()), [])
    if [name.lower() for name in document] != ["pool"] or not _are_tables(tables):
        raise InputError(f"{path}: start each pool with the line [[pool]], and put nothing but comments before that")
    if len(tables) > MAX_POOLS:
        raise InputError(f"{path} has {len(tables):,} pools, and the limit is {MAX_POOLS}")
    pools: dict[str, Pool] = {}
    for number, table in enumerate(tables, 1):
        with as_input_error(f"{path}, pool {number}: "):
            if (pool := _pool(parse_table(table, _PARSERS))).name in pools:
                raise BadInput(f"an earlier pool is called {shorten(pool.name)} too; give each its own name")
        pools[pool.name] = pool
    return list(pools.values())


def _are_tables(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)


def _pool(fields: dict[str, Any]) -> Pool:
    if (provider := fields.get("provider")) not in _START_UP_S:
        given = f"{shorten(provider)} is no provider" if provider else "it needs a provider"
        raise BadInput(f"{given}; choose one of {', '.join(_START_UP_S)}")
    for name in fields:
        if provider != _ONLY_FOR.get(name, provider):
            raise BadInput(f"{name} is only for {_ONLY_FOR[name]} pools")
    if "limit" not in fields:
        raise BadInput("it needs a limit, the most agents that it may have")
    if provider == "ssh" and not fields.get("hosts"):
        raise BadInput('it needs hosts, such as hosts = ["lab1", "lab2"]')
    if several := [word for word in fields.get("sbatch", ()) if re.match(r"-[Na]|--(nodes|array)\b", word)]:
        raise BadInput(f"sbatch: leave out {several[0]}; each job has one node, and limit says how many jobs")
    for name in ("slots", "idle-exit"):
        if fields.get(name) == 0:
            raise BadInput(f"{name} must be more than 0")
    idle_s = fields.get("idle-exit", 60.0)
    spec = AgentSpec(
        # A host or a job says how many cores there are, while the others have to be told.
        slots=fields.get("slots", None if provider in ("ssh", "slurm") else 1),
        gpus=fields.get("gpus", 0),
        memory_bytes=fields.get("memory", 0),
        labels=fields.get("label", {}),
        resources=fields.get("resource", {}),
        idle_exit_s=idle_s - min(5.0, idle_s / 4),  # leaving takes a moment too
        sbatch_options=[*fields.get("sbatch", ()), "--nodes=1"],
    )
    places = fields.get("hosts") or [fields.get("address", "auto") if provider == "ray" else ""]
    if provider == "local":
        places = [f"{number}/{fields['limit']}" for number in range(1, fields["limit"] + 1)]
    start_up_s = fields.get("start-up", _START_UP_S[provider])
    name, price = fields.get("name", provider), fields.get("price", 0.0)
    pool = Pool(name, provider, fields["limit"], price, start_up_s, idle_s, spec, places, fields.get("python", ""))
    return dataclasses.replace(pool, limit=min(pool.limit, len(places))) if provider == "ssh" else pool
