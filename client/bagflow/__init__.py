"""Run a bag of independent tasks on whatever machines you have."""

# Names load on first use, because gRPC takes far longer to import than `bagflow --help` takes to run.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from bagflow.api.bag import AsyncBag
    from bagflow.api.blocking import Bag, Client
    from bagflow.api.client import AsyncClient
    from bagflow.errors import Error, InputError, NotFoundError, StorageError, UnreachableError, WaitTimeoutError
    from bagflow.executor.pool import Executor
    from bagflow.records import (
        Example,
        Explanation,
        FailureGroup,
        Link,
        Move,
        Obstacle,
        Peer,
        Result,
        Status,
        TaskExplanation,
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
    "Peer",
    "Result",
    "Status",
    "StorageError",
    "TaskExplanation",
    "UnreachableError",
    "WaitTimeoutError",
]

_MODULES = {
    "AsyncBag": "api.bag",
    "AsyncClient": "api.client",
    "Bag": "api.blocking",
    "Client": "api.blocking",
    "Executor": "executor.pool",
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
