"""Start an agent, and stop it."""

from bagflow_agent.daemon.settings import AgentSettings


def run_agent(settings: AgentSettings, *, temporary_key: bytes | None = None) -> int:
    raise NotImplementedError
