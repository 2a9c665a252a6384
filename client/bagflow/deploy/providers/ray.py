"""Agents under actors of an existing Ray cluster. Ray itself runs in a child process, `ray_driver`."""

import importlib.util
import socket
import sys
import threading
import time
import urllib.parse
from typing import Any

from bagflow.deploy.launches import LaunchRecord
from bagflow.deploy.providers import bundle
from bagflow.deploy.providers.base import STOP_PATIENCE_S, AgentSpec, LaunchState, NotStarted, Provider, ProviderError
from bagflow.deploy.providers.helper_process import HelperProcess

_POLL_S = 0.5
_DIAL_PATIENCE_S = 10.0


class RayProvider(Provider):
    """Keeps one driver process for each cluster, and passes each call to it."""

    def __init__(self) -> None:
        self._drivers: dict[str, HelperProcess] = {}
        self._lock = threading.Lock()

    def nodes(self, address: str) -> list[dict[str, Any]]:
        """The `id`, `host`, `cores` and `gpus` of each live node."""
        return list(self._call(address, "nodes"))

    def start(self, launch: LaunchRecord, spec: AgentSpec) -> str:
        try:
            self.nodes(launch.place)
        except ProviderError as error:
            raise NotStarted(str(error)) from None
        self._call(
            launch.place,
            "start",
            join=spec.join,
            node=spec.ray_node,
            resources={"num_cpus": spec.slots, "num_gpus": spec.gpus, "memory": spec.memory_bytes or None},
            source=bundle.machine_source(),
            bundle=bundle.install_arguments(),
            agent={"launch": launch.id, "key": spec.key.hex(), "options": spec.agent_options()},
        )
        return ""

    def state(self, launch: LaunchRecord) -> LaunchState:
        return LaunchState(self._call(launch.place, "state", launch=launch.id))

    def stop(self, launch: LaunchRecord) -> str:
        deadline = time.monotonic() + STOP_PATIENCE_S
        has_place = self._call(launch.place, "ask_to_leave", launch=launch.id)
        # An actor that is slow to answer looks like one that waits, and killing it would cut the hand-over short.
        while has_place and self.state(launch) is not LaunchState.GONE and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return str(self._call(launch.place, "kill", launch=launch.id))

    def close(self) -> None:
        for driver in self._drivers.values():
            driver.close()

    def _call(self, address: str, operation: str, **arguments: Any) -> Any:
        if not importlib.util.find_spec("ray"):
            raise ProviderError("Ray is not installed here; install the release that the cluster runs: pip install ray")
        with self._lock:
            if address not in self._drivers or not self._drivers[address].is_open:
                if broken := self._drivers.pop(address, None):
                    broken.close()
                _check_address(address)
                self._drivers[address] = HelperProcess(
                    [sys.executable, "-P", "-m", "bagflow.deploy.providers.ray_driver", address]
                )
            driver = self._drivers[address]
        return driver.call(operation, **arguments)


def _check_address(address: str) -> None:
    """Ray itself tries a wrong address for minutes, and given `local` it would start a cluster."""
    if address == "auto":
        return
    try:
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        if not parts.port:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _DIAL_PATIENCE_S).close()
    except ValueError:
        raise ProviderError(f"{address!r} is no Ray address; write auto, HOST:6379 or ray://HOST:10001") from None
    except OSError as error:
        raise ProviderError(f"cannot connect to Ray at {address}: {error.strerror or error}") from None
