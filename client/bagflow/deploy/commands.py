"""What `up`, `down`, `burst` and `doctor` do. Each function blocks, and raises one of bagflow's errors."""

import asyncio
import contextlib
import dataclasses
import signal
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from bagflow.connecting.target import MeshTarget
from bagflow.deploy.burst.controller import Burst, sole_use_of
from bagflow.deploy.burst.pools import read_pools
from bagflow.deploy.doctor import Diagnosis, examine
from bagflow.deploy.down import Takedown, belongs_to
from bagflow.deploy.launches import LaunchRecord, read_launches
from bagflow.deploy.meshes import key_at, session_with
from bagflow.deploy.providers.base import AgentSpec
from bagflow.deploy.providers.hosts import destinations, read_hosts
from bagflow.deploy.providers.registry import Providers
from bagflow.deploy.up import LaunchRequest, UpSummary, bring_up
from bagflow.errors import Error, InputError, as_input_error
from bagflow_common.config.agent import resolve_settings
from bagflow_common.security.keys import default_key_path

__all__ = ["Diagnosis", "UpOptions", "UpSummary", "burst", "doctor", "down", "up_local", "up_ray", "up_slurm", "up_ssh"]

_Value = TypeVar("_Value")

_CALLS_AT_ONCE = 64  # to providers; each call may hold an ssh process


@dataclass(frozen=True, slots=True)
class UpOptions:
    """What every kind of `up` takes."""

    connect: str | None
    key_file: str | None
    agent_options: Mapping[str, object]  # as `bagflow agent` names them
    tell: Callable[[str], None]


def up_local(count: int, options: UpOptions) -> UpSummary:
    numbers = range(1, count + 1)
    return _up(options, lambda spec, _: [LaunchRequest(f"agent {n}", "local", spec, f"{n}/{count}") for n in numbers])


def up_ssh(hosts: Sequence[str], hosts_file: Path | None, python: str, options: UpOptions) -> UpSummary:
    places = destinations([*hosts, *(read_hosts(hosts_file) if hosts_file else ())])
    return _up(options, lambda spec, _: [LaunchRequest(place, "ssh", spec, place, python) for place in places])


def up_slurm(nodes: int, sbatch_options: Sequence[str], options: UpOptions) -> UpSummary:
    passed = [f"--nodes={nodes}", *sbatch_options]
    return _up(
        options, lambda spec, _: [LaunchRequest("Slurm", "slurm", dataclasses.replace(spec, sbatch_options=passed))]
    )


def up_ray(address: str, options: UpOptions) -> UpSummary:
    def one_for_each_node(spec: AgentSpec, providers: Providers) -> list[LaunchRequest]:
        if not (nodes := [node for node in providers.ray.nodes(address) if node["cores"]]):
            raise Error("no node of the Ray cluster has a CPU; `bagflow burst` can make its autoscaler add some")
        requests = []
        for node in nodes:
            slots = node["cores"] if spec.slots is None else min(spec.slots, node["cores"])
            pinned = dataclasses.replace(spec, slots=slots, gpus=node["gpus"], ray_node=node["id"])
            requests.append(LaunchRequest(f"Ray node {node['host']}", "ray", pinned, address))
        return requests

    return _up(options, one_for_each_node)


def down(connect: str | None, force: bool, tell: Callable[[str], None]) -> None:
    address = MeshTarget(connect).address
    unreadable: list[str] = []
    by_mesh: dict[str, list[LaunchRecord]] = {}
    for launch in read_launches(unreadable.append):
        if not launch.pool:
            by_mesh.setdefault(launch.mesh, []).append(launch)

    async def count_left(providers: Providers) -> int:
        chosen = [launches for launches in by_mesh.values() if not address or await belongs_to(launches, address)]
        if len(chosen) < len(by_mesh):
            tell(f"`up` also started agents that are not in the mesh at {address}, and those go on")
        elif not chosen:
            tell("nothing that `bagflow up` started is running")
        left = 0
        for launches in chosen:
            takedown = Takedown(providers, launches, tell)
            await (takedown.by_force() if force else takedown.carefully())
            left += len(takedown.left)
        return left

    if _run(count_left):
        raise Error("some agents were not stopped; try again, or use --force, which may lose their bags")
    if unreadable:
        raise InputError("\n".join(unreadable))


def burst(file: Path, connect: str | None, key_file: str | None, tell: Callable[[str], None]) -> None:
    """Runs until SIGINT or SIGTERM."""
    pools, path = read_pools(file), _key_path(key_file)
    if not (address := MeshTarget(connect).address):
        raise InputError(
            "there is no mesh to ask; give --connect HOST:PORT or set BAGFLOW_CONNECT. `bagflow up local` starts one"
        )

    async def work(providers: Providers) -> None:
        task = asyncio.current_task()
        assert task
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        async with session_with([address], key_at(path)) as session:
            await Burst(pools, providers, session, path, tell).run()

    with sole_use_of(pools), contextlib.suppress(asyncio.CancelledError):
        _run(work)


def doctor(connect: str | None, key_file: str | None) -> tuple[list[Diagnosis], bool]:
    """The diagnoses, and whether a mesh was named and cannot be used."""
    address = MeshTarget(connect).address
    found = _run(lambda providers: examine(providers, address, _key_path(key_file)))
    return found, bool(address) and any(each.state == "problem" and each.check in ("key", "mesh") for each in found)


def _up(options: UpOptions, requests: Callable[[AgentSpec, Providers], list[LaunchRequest]]) -> UpSummary:
    address, key_file = MeshTarget(options.connect).address, _key_path(options.key_file)
    with as_input_error():
        settings = resolve_settings(options.agent_options)
    spec = AgentSpec(
        slots=settings.slots, labels=settings.labels, resources=settings.resources, idle_exit_s=settings.idle_exit_s
    )
    return _run(lambda each: bring_up(each, requests(spec, each), address, key_file, settings.listen, options.tell))


def _run(work: Callable[[Providers], Coroutine[Any, Any, _Value]]) -> _Value:
    async def main() -> _Value:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_CALLS_AT_ONCE))
        with Providers() as providers:
            return await work(providers)

    return asyncio.run(main())


def _key_path(key_file: str | None) -> Path:
    return (Path(key_file).expanduser() if key_file else default_key_path()).absolute()
