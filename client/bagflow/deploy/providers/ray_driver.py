"""A Ray driver that serves `RayProvider`.

It has a process to itself because Ray takes over signals and output, connects to one cluster at a time, and ends
its process when it loses that cluster. Run as __main__, the actor's class travels to nodes that lack bagflow.
"""

import logging
import os
import subprocess
import sys
import threading
import time
import types
from typing import Any

import ray

from bagflow.deploy.providers.machine import last_line, serve

_NAMESPACE = "bagflow"
_ANSWER_S = 5.0
_GLANCE_S = 0.1
_REACH_PATIENCE_S = 10.0
_LINGER_S = 20.0  # after a failure, so that its cause can be asked for
_unanswered: dict[str, Any] = {}  # by launch, a call for which its actor has kept us waiting


class AgentActor:
    """Reserves an agent's cores for as long as the agent lives, and no longer."""

    def __init__(self, source: str, bundle: dict[str, Any], agent: dict[str, Any], join: list[str]) -> None:
        self._machine: Any = types.ModuleType("machine")
        exec(source, vars(self._machine))
        self._failure = ""
        self._starting = threading.Lock()
        self._is_leaving = False
        self._terminator: subprocess.Popen[bytes] | None = None
        # Ray sizes this to the whole actor, but the agent sizes it to each task.
        os.environ.pop("OMP_NUM_THREADS", None)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, ray.get_gpu_ids()))
        if "HIP_VISIBLE_DEVICES" in os.environ:  # which Ray may leave as it is for an actor without GPUs
            os.environ["HIP_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]
        threading.Thread(target=self._hold, args=[bundle, agent, join], daemon=True).start()

    def failure(self) -> str:
        return self._failure

    def leave(self) -> None:
        self._is_leaving = True
        if self._terminator and self._terminator.stdin:
            self._terminator.stdin.close()
        elif not self._failure and self._starting.acquire(blocking=False):
            os._exit(0)

    def _hold(self, bundle: dict[str, Any], agent: dict[str, Any], join: list[str]) -> None:
        machine = self._machine
        try:
            python = machine.find_installed(bundle["digest"]) or machine.install(**bundle)
            # From here on `leave` may not just exit, which would leave an agent that nothing can stop.
            self._starting.acquire()
            pid = machine.start_agent(python=python, **agent)["pid"]
            # Its input ends with this actor, however that goes, and the agent then leaves the cores too.
            self._terminator = subprocess.Popen(
                ["sh", "-c", 'read _; kill "$0"', str(pid)], stdin=subprocess.PIPE, start_new_session=True
            )
            if self._is_leaving:
                self.leave()
            # Asked while the agent already works. One that reaches nobody would hold the cores to no end.
            if reaches_mesh := machine.reachable(python, agent["key"], join, _REACH_PATIENCE_S):
                machine.outlast(agent["launch"])
            self._terminator.kill()
            machine.stop(agent["launch"], _REACH_PATIENCE_S)
            if not reaches_mesh:
                raise ConnectionError(f"its node cannot reach the mesh at {', '.join(join)}")
        except Exception as error:
            self._failure = str(error) or type(error).__name__
            time.sleep(_LINGER_S)
        os._exit(0)


def nodes() -> list[dict[str, Any]]:
    cluster: Any = ray  # only some of its releases annotate this
    return [
        {
            "id": node["NodeID"],
            "host": node["NodeManagerAddress"],
            "cores": int(node["Resources"].get("CPU", 0)),
            "gpus": int(node["Resources"].get("GPU", 0)),
        }
        for node in cluster.nodes()
        if node["Alive"]
    ]


def start(node: str | None, resources: dict[str, Any], agent: dict[str, Any], **others: object) -> None:
    """Without a node it goes wherever there is room, and the autoscaler makes room if it can."""
    if node:
        resources["scheduling_strategy"] = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, False)
    actor = ray.remote(AgentActor).options(name=agent["launch"], lifetime="detached", **resources)
    actor.remote(agent=agent, **others)


def state(launch: str) -> str:
    failure = _ask(launch, "failure")
    return "waiting" if failure is None else "running" if failure == "" else "gone"


def ask_to_leave(launch: str) -> bool:
    """False if it has no place yet."""
    return _ask(launch, "leave") is not None


def kill(launch: str) -> str:
    failure = _ask(launch, "failure")
    if actor := _find(launch):
        ray.kill(actor)
    _unanswered.pop(launch, None)
    return failure or ""


def _find(launch: str) -> Any:
    try:
        return ray.get_actor(launch)
    except ValueError:
        return None


def _ask(launch: str, method: str) -> str | None:
    """None if the actor has no place yet."""
    if not (actor := _find(launch)):
        return "its actor has ended"
    # Calls take turns, so waiting again for each such actor would hold up a whole pool.
    if launch in _unanswered and not ray.wait([_unanswered[launch]], timeout=_GLANCE_S)[0]:
        return None
    _unanswered.pop(launch, None)
    call = getattr(actor, method).remote()
    try:
        return str(ray.get(call, timeout=_ANSWER_S))
    except ray.exceptions.GetTimeoutError:
        _unanswered[launch] = call
        return None
    except ray.exceptions.RayError as error:
        return last_line(str(error))


def _explain(error: Exception) -> str:
    cause = " ".join(str(error).split())
    if "mismatch" not in cause.lower():
        return cause
    image = f"rayproject/ray:{ray.__version__}-py{sys.version_info.major}{sys.version_info.minor}"
    return (
        f"{cause.rstrip('.')}. The cluster needs this machine's Ray and Python, and Ray's default image has a Python "
        f"older than the 3.11 that bagflow needs; take the image {image}"
    )


if __name__ == "__main__":
    # An image's Python seldom has this one's patch release, and the actor's code loads on any.
    os.environ.setdefault("RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL", "minor")
    try:
        ray.init(sys.argv[1], namespace=_NAMESPACE, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        sys.exit(f"\n\ncannot connect to Ray at {sys.argv[1]}: {_explain(error)}")
    serve({each.__name__: each for each in (nodes, start, state, ask_to_leave, kill)}, (Exception,))
