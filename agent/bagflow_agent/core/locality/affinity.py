"""What the inputs of one bag's queued tasks would cost at each neighbour, and so which tasks suit which."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from bagflow_agent.core.balancing.measurements import HERE, Fetching
from bagflow_agent.core.locality import stock
from bagflow_agent.core.locality.adverts import Adverts
from bagflow_agent.core.locality.stock import Stock, key_of
from bagflow_agent.core.locality.values import are_large, stored_values
from bagflow_proto.v1.bag_pb2 import BagSpec, Blob, File, Task

# Pricing a task at every neighbour takes about this long, and may take a twentieth of the agent's time.
PRICING_S = 20e-6
PRICING_SHARE = 0.05
# Inputs are at hand if they come in at most this multiple of the time that they would take from a near agent.
AT_HAND_RATIO = 2
# So many of the queued tasks show which values they share.
MAX_SAMPLED = 32

Files = list[tuple[int, int]]  # the key and size of each


class Affinity:
    """Prices the inputs of one bag's queued tasks at each neighbour, and keeps the prices while stocks stay alike."""

    def __init__(self, adverts: Adverts, spec: BagSpec) -> None:
        self._adverts = adverts
        self._common = [
            file for file in (*spec.command.inputs, spec.command.program) if weighs_on_placement([file.blob])
        ]
        self._shared_values: set[tuple[int, int]] = set()
        self._sharers: set[int] = set()
        self._stocks: dict[int, Stock] = {}
        self._sizes_bytes: dict[int, int] = {}  # by task
        self._costs_s: dict[int, dict[int, float]] = {}  # by task, and then by peer
        self._revision = -1
        self._reprice_at = -math.inf

    def set_sharing(self, peer: int, shares_directory: bool) -> None:
        if shares_directory != (peer in self._sharers):
            self._sharers ^= {peer}
            self._stocks = {}  # all prices are out of date

    def to_fetch(self, inputs: Iterable[File], peer: int) -> list[Blob]:
        """An agent that shares the directory reads in place the files there that a task only names."""
        is_sharer = peer in self._sharers
        return [
            file.blob
            for file in inputs
            if file.HasField("blob") and not (is_sharer and file.implied and not file.path.startswith(b"/"))
        ]

    def fetching(self, queue: Sequence[Task], peers: Iterable[int], now: float) -> dict[int, Fetching]:
        """For each peer, and for HERE. Of a peer, it describes the tasks that would be given first."""
        adverts = self._adverts
        stocks = {HERE: adverts.mine} | {peer: adverts.of(peer) for peer in peers}
        if stocks.keys() != self._stocks.keys() or (adverts.revision != self._revision and now >= self._reprice_at):
            self._stocks, self._revision, self._costs_s, self._sizes_bytes = stocks, adverts.revision, {}, {}
            self._reprice_at = now + len(queue) * PRICING_S / PRICING_SHARE
        if not any(task.inputs or task.after or task.input_values for task in queue):
            self._shared_values = set()
            return {peer: Fetching(self._common_s(peer), 0.0, False, len(queue)) for peer in stocks}
        if len(self._costs_s) > 2 * len(queue):  # most have left, and stocks may never change to clear them
            self._costs_s = {task.number: self._costs_s[task.number] for task in queue if task.number in self._costs_s}
            self._sizes_bytes = {number: self._sizes_bytes[number] for number in self._costs_s}
        if any(task.number not in self._costs_s for task in queue):
            self._find_shared_values(queue)
        for task in queue:
            if task.number not in self._costs_s:
                files = _large(file.blob for file in task.inputs)
                values = self._own_values(task)
                self._sizes_bytes[task.number] = sum(size_bytes for _, size_bytes in files + values)
                costs_s = self._costs_s[task.number] = {peer: self._price_s(files, peer) for peer in stocks}
                for peer in self._sharers & stocks.keys():
                    costs_s[peer] = self._price_s(_large(self.to_fetch(task.inputs, peer)), peer)
                for peer in stocks if values else ():
                    costs_s[peer] += self._price_s(self._own_values(task, peer), peer)
        return {peer: self._summary(queue, peer) for peer in stocks}

    def prices_s(self, tasks: Sequence[Task], peers: Iterable[int]) -> dict[int, dict[int, float]]:
        """How long each task's inputs and values would take to get to each peer, and HERE."""
        adverts, prices_s = self._adverts, {}
        stocks = {HERE: adverts.mine} | {peer: adverts.of(peer) for peer in peers}
        for task in tasks:
            prices_s[task.number] = {
                peer: sum(theirs.fetch_s(*file, adverts.mine.own) for file in _large(self.needed(task, peer)))
                for peer, theirs in stocks.items()
            }
        return prices_s

    def needed(self, task: Task, peer: int) -> list[Blob]:
        return self.to_fetch(task.inputs, peer) + stored_values(task, peer)

    def best_for(self, peer: int, queue: Sequence[Task], count: int, task_s: float) -> set[int] | None:
        """Positions in the queue, or None if inputs make no difference. Call `fetching` first."""
        if peer not in self._stocks or not all(task.number in self._costs_s for task in queue):
            return None
        # A task should go where its inputs are cheap, and stay for whoever else has them cheaper.
        costs_s = [self._costs_s[task.number] for task in queue]
        regrets_s = [costs[peer] - fmean(costs.values()) for costs in costs_s]
        if not queue or max(regrets_s) - min(regrets_s) < task_s / 20:
            return None
        ranked = sorted(range(len(queue)), key=lambda at: (not self._is_at_hand(queue[at], peer), regrets_s[at], -at))
        return set(ranked[:count])

    def is_far(self, task: Task) -> bool:
        """Whether one of its inputs is neither here nor near."""
        mine = self._adverts.mine
        return any(key not in mine.own and key not in mine.near for key, _ in _large(self.needed(task, HERE)))

    def _find_shared_values(self, queue: Sequence[Task]) -> None:
        """A value that most tasks take is fetched once for all of them, like an input of the whole bag."""
        sample = queue[:: len(queue) // MAX_SAMPLED + 1]
        takers = Counter(file for task in sample for file in set(_large(stored_values(task))))
        shared = {file for file, count in takers.items() if count > max(1, len(sample) / 2)}
        if shared != self._shared_values:
            self._shared_values, self._costs_s, self._sizes_bytes = shared, {}, {}

    def _own_values(self, task: Task, unless_on: int | None = None) -> Files:
        values = stored_values(task, unless_on)
        return [file for file in _large(values) if file not in self._shared_values] if are_large(values) else []

    def _summary(self, queue: Sequence[Task], peer: int) -> Fetching:
        at_hand = [task for task in queue if self._is_at_hand(task, peer)]
        tasks = queue if peer == HERE or not at_hand else at_hand
        each_s = fmean(self._costs_s[task.number][peer] for task in tasks) if tasks else 0.0
        return Fetching(self._common_s(peer), each_s, len(at_hand) < len(tasks), len(tasks))

    def _is_at_hand(self, task: Task, peer: int) -> bool:
        near_s = self._sizes_bytes[task.number] / self._stocks[peer].near_bytes_per_s
        return self._costs_s[task.number][peer] <= AT_HAND_RATIO * near_s

    def _common_s(self, peer: int) -> float:
        return self._price_s([*_large(self.to_fetch(self._common, peer)), *sorted(self._shared_values)], peer)

    def _price_s(self, files: Files, peer: int) -> float:
        theirs, mine = self._stocks[peer], self._adverts.mine.own
        return sum(theirs.fetch_s(key, size_bytes, mine) for key, size_bytes in files)


def weighs_on_placement(blobs: Iterable[Blob]) -> bool:
    return bool(_large(blobs))


def _large(blobs: Iterable[Blob]) -> Files:
    return [(key_of(blob.digest), blob.size_bytes) for blob in blobs if blob.size_bytes >= stock.WORTH_PLACING_BYTES]
