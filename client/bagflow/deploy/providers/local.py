"""Agents on this machine."""

import sys
from collections.abc import Sequence

from bagflow.deploy.launches import LaunchRecord
from bagflow.deploy.providers import machine
from bagflow.deploy.providers.base import STOP_PATIENCE_S, AgentSpec, LaunchState, NotStarted, Provider, reraising
from bagflow_common.settings import WILDCARDS
from bagflow_common.units import format_address, parse_address


class LocalProvider(Provider):
    """Starts each agent as a detached process."""

    def start(self, launch: LaunchRecord, spec: AgentSpec) -> str:
        options = spec.agent_options() + ([f"--state-dir={launch.ledger}"] if launch.ledger else [])
        options += [f"--share={launch.place}"] if launch.place else []
        with reraising(machine.MachineError, NotStarted):
            started = machine.start_agent(launch.id, sys.executable, spec.key.hex(), options)
        host, port = parse_address(started["listening"])
        launch.addresses = [format_address("127.0.0.1" if host in WILDCARDS else host, port), *launch.addresses]
        return ""

    def state(self, launch: LaunchRecord) -> LaunchState:
        with reraising(machine.MachineError):
            return LaunchState.RUNNING if machine.is_running(launch.id) else LaunchState.GONE

    def salvage(self, launch: LaunchRecord, held: Sequence[str]) -> str:
        with reraising(machine.MachineError):
            return machine.salvage(launch.id, held)

    def stop(self, launch: LaunchRecord) -> str:
        with reraising(machine.MachineError):
            return machine.stop(launch.id, STOP_PATIENCE_S)
