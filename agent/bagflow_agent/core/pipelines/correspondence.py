"""One bag's part in a pipeline, for one term of its keeper."""

from collections.abc import Callable

from bagflow_agent.core.keeping.keeper import Keeper
from bagflow_agent.core.pipelines.informer import Informer
from bagflow_agent.core.pipelines.listener import Listener
from bagflow_agent.core.pipelines.post import Post
from bagflow_agent.core.shared.context import Context


class Correspondence:
    """A keeper's dealings with the bag's parents, through its `listener`, and its children, through its `informer`."""

    def __init__(self, context: Context, keeper: Keeper, post: Post) -> None:
        self.keeper = keeper
        self.listener = Listener(context, keeper, post)
        self.informer = Informer(context, keeper, post)
        self._merged = self._count_merged()

    @property
    def wake_at(self) -> float:
        return min(self.listener.wake_at, self.informer.wake_at)

    def found(self, bag: str) -> None:
        """The way to that bag's keeper has just become known."""
        self.listener.found(bag)
        self.informer.found(bag)

    def drop_forgotten(self, is_forgotten: Callable[[str], bool]) -> None:
        self.listener.drop_forgotten(is_forgotten)
        self.informer.drop_forgotten(is_forgotten)

    def step(self) -> bool:
        """Returns whether entries of another keeper have come, which may have replaced the news in this log."""
        before, self._merged = self._merged, self._count_merged()
        if before != self._merged:
            self.informer.doubt()
        self.listener.step()
        self.informer.step()
        return before != self._merged

    def check_invariants(self) -> None:
        self.listener.check_invariants()
        self.informer.check_invariants()

    def _count_merged(self) -> int:
        version = self.keeper.safe_state.version
        return sum(version.values()) - version.get(self.keeper.keepership, 0)
