"""Run a bag of independent tasks on whatever machines you have.

The public API is the names below and the modules `agent`, `deploy.commands`, `joblib` and `simulation`.
"""

# Names load on first use, so that temporary agents can start before anything slow is imported, even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from bagflow.api.bag import AsyncBag as AsyncBag
    from bagflow.api.blocking import Bag as Bag
    from bagflow.api.blocking import Client as Client
    from bagflow.api.client import AsyncClient as AsyncClient
    from bagflow.api.overview import Overview as Overview
    from bagflow.connecting.spawning import warm_agents as warm_agents
    from bagflow.errors import Error as Error
    from bagflow.errors import InputError as InputError
    from bagflow.errors import NotFoundError as NotFoundError
    from bagflow.errors import StorageError as StorageError
    from bagflow.errors import UnreachableError as UnreachableError
    from bagflow.errors import WaitTimeoutError as WaitTimeoutError
    from bagflow.executor.pool import Executor as Executor
    from bagflow.inspecting.records import Example as Example
    from bagflow.inspecting.records import Explanation as Explanation
    from bagflow.inspecting.records import FailureGroup as FailureGroup
    from bagflow.inspecting.records import Link as Link
    from bagflow.inspecting.records import Move as Move
    from bagflow.inspecting.records import Obstacle as Obstacle
    from bagflow.inspecting.records import Peer as Peer
    from bagflow.inspecting.records import Progress as Progress
    from bagflow.inspecting.records import Result as Result
    from bagflow.inspecting.records import RunningTask as RunningTask
    from bagflow.inspecting.records import RunSummary as RunSummary
    from bagflow.inspecting.records import Status as Status
    from bagflow.inspecting.records import TaskExplanation as TaskExplanation
    from bagflow.inspecting.records import Timing as Timing
    from bagflow.planning.options import Options as Options
    from bagflow.planning.plan import shell_lines as shell_lines
    from bagflow.planning.values import Values as Values
    from bagflow.planning.values import parse_arguments as parse_arguments
    from bagflow.web.server import serving_page as serving_page
else:
    _NAMES = {
        "api.bag": "AsyncBag",
        "api.blocking": "Bag Client",
        "api.client": "AsyncClient",
        "api.overview": "Overview",
        "errors": "Error InputError NotFoundError StorageError UnreachableError WaitTimeoutError",
        "executor.pool": "Executor",
        "connecting.spawning": "warm_agents",
        "planning.options": "Options",
        "planning.plan": "shell_lines",
        "planning.values": "Values parse_arguments",
        "web.server": "serving_page",
        "inspecting.records": "Example Explanation FailureGroup Link Move Obstacle Peer Progress Result "
        "RunningTask RunSummary Status TaskExplanation Timing",
    }
    _MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'bagflow' has no attribute {name!r}")
        import importlib

        return getattr(importlib.import_module(f"bagflow.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
