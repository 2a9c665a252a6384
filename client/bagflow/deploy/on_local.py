"""Agents on this machine."""

import contextlib
import sys
from collections.abc import Iterator, Sequence

from bagflow.deploy import machine
from bagflow.deploy.launches import Launch
from bagflow.deploy.provider import STOP_PATIENCE_S, NotStarted, Order, Provider, ProviderError, State
from bagflow_agent.daemon.net.addresses import WILDCARDS
from bagflow_common.units import format_address, parse_address


class Local(Provider):
    def start(self, launch: Launch, order: Order) -> str:
        options = order.agent_options() + ([f"--state-dir={launch.ledger}"] if launch.ledger else [])
        options += [f"--share={launch.place}"] if launch.place else []
        try:
            started = machine.start_agent(launch.id, sys.executable, order.key.hex(), options)
        except machine.Failure as error:
            raise NotStarted(str(error)) from None
        host, port = parse_address(started["listening"])
        launch.addresses = [format_address("127.0.0.1" if host in WILDCARDS else host, port), *launch.addresses]
        return ""

    def state(self, launch: Launch) -> State:
        with _as_provider_error():
            return State.RUNNING if machine.is_running(launch.id) else State.GONE

    def salvage(self, launch: Launch, held: Sequence[str]) -> str:
        with _as_provider_error():
            return machine.salvage(launch.id, held)

    def stop(self, launch: Launch) -> str:
        with _as_provider_error():
            return machine.stop(launch.id, STOP_PATIENCE_S)


@contextlib.contextmanager
def _as_provider_error() -> Iterator[None]:
    try:
        yield
    except machine.Failure as error:
        raise ProviderError(str(error)) from None
