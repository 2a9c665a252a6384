"""An agent's state at one moment, bounded in size and safe to hand to another thread."""

import asyncio
import heapq
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass

from bagflow_agent.core.effects import Ran
from bagflow_agent.core.log import state as log_state
from bagflow_agent.core.node import Node
from bagflow_agent.daemon.store.transfers import Transfers
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.client_pb2 import BagState, BagStatus

# Running bags come first, then the newest.
MAX_BAGS_SHOWN = 50
# Longer than any pause of an agent that its neighbours still take for alive.
_PATIENCE_S = 10.0


@dataclass(frozen=True, slots=True)
class BagProgress:
    """How far a bag has come. These are the fields of its MQTT message."""

    bag: str
    name: str | None
    state: str
    keeper: str
    total: int
    pending: int
    blocked: int
    succeeded: int
    failed: int
    cancelled: int
    lost: int
    skipped: int
    eta_s: float | None


@dataclass(frozen=True, slots=True)
class AgentReading:
    """All that the metrics and the MQTT messages show."""

    me: AgentInfo
    running: int
    queued: int
    load: float
    is_leaving: bool
    storage_trouble: str
    fetched_bytes: int
    rtts_s: list[tuple[str, float]]  # by neighbour's name, nearest first
    attempts: Counter[int]  # by TaskState
    task_seconds: float
    bags_kept: int
    bags: list[BagProgress]


class AgentObserver:
    """Takes readings of the agent on its loop, for the monitoring threads."""

    def __init__(
        self, node: Node, transfers: Transfers, forgotten: Container[str], report: Callable[[Ran], None]
    ) -> None:
        self.me = node.me
        self._node, self._transfers, self._forgotten, self._report = node, transfers, forgotten, report
        self._loop = asyncio.get_running_loop()
        self._attempts: Counter[int] = Counter()
        self._task_seconds = 0.0

    def ran(self, news: Ran) -> None:
        """Counts what the runner reports, and passes it on."""
        for result in news.results:
            self._attempts[result.state] += 1
            self._task_seconds += result.seconds
        self._report(news)

    def read_from_thread(self) -> AgentReading:
        """Raises TimeoutError if the agent's loop does not answer."""
        return asyncio.run_coroutine_threadsafe(self.reading(), self._loop).result(_PATIENCE_S)

    def has_forgotten(self, bag: str) -> bool:
        """Any thread may call this and `keeps`, since they only look into dicts."""
        return bag in self._forgotten

    def keeps(self, bag: str) -> bool:
        return self._node.answers_for(bag)

    async def reading(self) -> AgentReading:
        node = self._node
        shares = node.shares().values()
        # Until its first entry is safe, nobody has been told that a bag exists.
        states = (_shown_state(node, bag) for bag in filter(node.answers_for, node.replicas))
        kept = [state for state in states if state.version]
        shown = heapq.nlargest(MAX_BAGS_SHOWN, kept, key=lambda state: (state.active, state.created_unix_s))
        neighbours = sorted(node.overlay.neighbours.values(), key=lambda neighbour: neighbour.rtt_s)
        return AgentReading(
            me=node.me,
            running=sum(share.running for share in shares),
            queued=sum(share.queued for share in shares),
            load=node.load,
            is_leaving=node.leaving,
            storage_trouble=node.storage_trouble,
            fetched_bytes=self._transfers.fetched_bytes,
            rtts_s=[(neighbour.info.name, neighbour.rtt_s) for neighbour in neighbours],
            attempts=self._attempts.copy(),
            task_seconds=self._task_seconds,
            bags_kept=len(kept),
            bags=[_progress(node.status(state.spec.id), state.spec.name) for state in shown],
        )


def _shown_state(node: Node, bag: str) -> log_state.BagState:
    keeper = node.keeper(bag)
    return keeper.safe_state if keeper else node.replicas[bag].state


def _progress(status: BagStatus, name: str) -> BagProgress:
    eta_s = status.eta_s if status.HasField("eta_s") else None
    return BagProgress(
        bag=status.bag,
        name=name or None,
        state=BagState.Name(status.state).removeprefix("BAG_STATE_").lower(),
        keeper=status.keeper,
        total=status.total,
        pending=status.total - status.succeeded - status.failed - status.cancelled - status.lost - status.skipped,
        blocked=status.blocked,
        succeeded=status.succeeded,
        failed=status.failed,
        cancelled=status.cancelled,
        lost=status.lost,
        skipped=status.skipped,
        eta_s=None if eta_s is None else round(eta_s, 1),
    )
