"""How long a bag's tasks take, and how fast this agent really is at them."""

from bagflow_proto.v1.scheduling_pb2 import Load

# No task is expected to be quicker than this before one has finished: about the cost of starting a process.
FIRST_GUESS_S = 0.001
SHORTEST_S = 1e-6
# Older tasks fade, so that the estimates follow a sweep whose tasks grow, or a machine that slows down.
MEMORY_TASKS = 256
MAX_BATCH_WEIGHT = 16
# The weight, in finished tasks, of `--estimate` and of what an agent knows only from its neighbours.
HEARSAY = 0.01
# A guess: the benchmark is off by about 20% for a given program. This is that error's variance.
BENCHMARK_VARIANCE = 0.04
# Until run times are seen to be alike, differences between agents may be luck. Counts as one task.
FIRST_SPREAD = 0.5
# The task that holds up the end of a bag is a long one. Weighing tasks by their length would add the spread
# once; a few hundred samples miss much of a heavy tail, and twice did better on recorded workflows.
TAIL = 2.0
# A task is overdue after this many times the mean, and is then expected to stay so for as long again.
OVERDUE = 1.5
# An agent's first task tells of its speed before it ends, once it has taken this many times the mean.
FAR_OVERDUE = 4.0


class Estimates:
    """Pools finished tasks with the neighbours' figures into a run time at speed 1.

    This agent's speed starts from its benchmark and outside load. Its own tasks correct that:
    at once if they all take equally long, and slowly if one long task could explain the difference.
    """

    def __init__(self, estimate_s: float, speed: float) -> None:
        self.unit_s = max(estimate_s, FIRST_GUESS_S)
        self.task_s = self.unit_s / speed  # here
        self.tail = 1.0  # how much longer than the mean a task that holds up the end of the bag is
        self.certainty = 0.0  # how far this agent's own tasks overrule its benchmark
        self.known = estimate_s > 0
        self.speed = speed
        self.measured_s = 0.0  # the mean of the tasks that ended here
        self._count = 0.0
        self._sum_s = 0.0
        self._squares = 0.0
        self._spread = FIRST_SPREAD
        self._heard: dict[int, tuple[float, float, float]] = {}
        self._overdue_s = 0.0  # at speed 1
        self._overdue_there_s: dict[int, float] = {}
        self._stale = False

    def finished(self, seconds: float, count: int) -> None:
        mean_s = max(seconds / count, SHORTEST_S)
        # A batch of tiny tasks is one observation of their spread, and must not wipe out the memory.
        weight = min(count, MAX_BATCH_WEIGHT)
        kept = min(1.0, (MEMORY_TASKS - weight) / self._count) if self._count else 1.0
        self._count = self._count * kept + weight
        self._sum_s = self._sum_s * kept + weight * mean_s
        self._squares = self._squares * kept + weight * mean_s * mean_s
        self.measured_s = self._sum_s / self._count
        self._stale = True

    def heard(self, peer: int, load: Load) -> None:
        self._overdue_there_s[peer] = load.overdue_s
        if load.samples:
            self._heard[peer] = (load.unit_s, load.samples, load.spread)
            self._stale = True
        elif not self.known:
            self.unit_s = max(self.unit_s, load.unit_s)

    def forget(self, peer: int) -> None:
        self._heard.pop(peer, None)
        self._overdue_there_s.pop(peer, None)

    def update(self, benchmark: float, load: float, oldest_running_s: float) -> None:
        # The kernel shares a core evenly, so a fully loaded machine still gives a task half of one.
        benchmark /= 1 + load
        if benchmark != self.speed:
            self.speed = benchmark
            self._stale = True
        if self._stale and (self._count or self._heard):
            self._pool()
        elif not self.known:
            self.unit_s = max(self.unit_s, oldest_running_s * benchmark)
        self.task_s = self.certainty * self.measured_s + (1 - self.certainty) * self.unit_s / benchmark
        if self._count or self._heard:
            # Long tasks are the last to finish, so the first sign of a heavy tail is a task that is still running.
            self._overdue_s = max(0.0, oldest_running_s - OVERDUE * self.task_s) * benchmark
            overdue_s = max([self._overdue_s, *self._overdue_there_s.values()])
            self.tail = max(1 + TAIL * self._spread, 2 * overdue_s / self.unit_s)

    def measurement(self, oldest_running_s: float) -> tuple[float, float]:
        """The mean run time here, and its certainty. A first task that is far overdue counts as if it ended now."""
        if not self._count and self._heard and oldest_running_s > FAR_OVERDUE * self.task_s:
            return oldest_running_s, self._certainty_of(1)
        return self.measured_s, self.certainty

    def tell(self, load: Load) -> None:
        load.unit_s = self.unit_s
        load.samples = max(self._count, HEARSAY) if self.known else 0
        load.spread = self._spread
        load.overdue_s = self._overdue_s

    def _pool(self) -> None:
        count, sum_s = self._count, self._sum_s
        weight, work_s = count, sum_s * self.speed
        freedom, scatter = 1.0, FIRST_SPREAD
        if count > 1:
            freedom += count - 1
            scatter += count * max(0.0, self._squares * count / (sum_s * sum_s) - 1)
        for unit_s, samples, spread in self._heard.values():
            weight += samples
            work_s += samples * unit_s
            freedom += samples
            scatter += samples * spread
        self.unit_s = max(work_s / weight, SHORTEST_S)
        self._spread = scatter / freedom
        self.certainty = self._certainty_of(count)
        self.known = True
        self._stale = False

    def _certainty_of(self, count: float) -> float:
        return count / (count + self._spread / BENCHMARK_VARIANCE + HEARSAY)
