"""Run a bag of independent tasks on whatever machines you have.

The public API is the names below and the modules `agent`, `deploy.commands`, `joblib` and `simulation`.
"""

# Names load on first use, so that temporary agents can start before anything slow is imported, even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from bagflow.api.bag import AsyncBag
    from bagflow.api.blocking import Bag, Client
    from bagflow.api.client import AsyncClient
    from bagflow.api.overview import Overview
    from bagflow.errors import Error, InputError, NotFoundError, StorageError, UnreachableError, WaitTimeoutError
    from bagflow.executor.pool import Executor
    from bagflow.localmesh.spawning import warm_agents
    from bagflow.planning.options import Options
    from bagflow.planning.plan import shell_lines
    from bagflow.planning.values import Values, parse_arguments
    from bagflow.records import (
        Example,
        Explanation,
        FailureGroup,
        Link,
        Move,
        Obstacle,
        Peer,
        Progress,
        Result,
        RunSummary,
        Status,
        TaskExplanation,
        Timing,
    )

__all__ = [
    "AsyncBag",
    "AsyncClient",
    "Bag",
    "Client",
    "Error",
    "Example",
    "Executor",
    "Explanation",
    "FailureGroup",
    "InputError",
    "Link",
    "Move",
    "NotFoundError",
    "Obstacle",
    "Options",
    "Overview",
    "Peer",
    "Progress",
    "Result",
    "RunSummary",
    "Status",
    "StorageError",
    "TaskExplanation",
    "Timing",
    "UnreachableError",
    "Values",
    "WaitTimeoutError",
    "parse_arguments",
    "shell_lines",
    "warm_agents",
]

_MODULES = {
    "AsyncBag": "api.bag",
    "AsyncClient": "api.client",
    "Bag": "api.blocking",
    "Client": "api.blocking",
    "Executor": "executor.pool",
    "Options": "planning.options",
    "Overview": "api.overview",
    "Values": "planning.values",
    "parse_arguments": "planning.values",
    "shell_lines": "planning.plan",
    "warm_agents": "localmesh.spawning",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'bagflow' has no attribute {name!r}")
        import importlib

        module = _MODULES.get(name, "errors" if name.endswith("Error") else "records")
        return getattr(importlib.import_module(f"bagflow.{module}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
