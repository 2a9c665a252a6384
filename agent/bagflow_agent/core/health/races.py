"""Under --speculate, offers overdue tasks to idle agents, and takes on those of others.

Where the two runs have a directory each, the idle agent starts a rival, and the first success counts. Where they would
share one, the first run is ended before the task moves. Either way, only a failure on the first agent counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pyroaring import BitMap

from bagflow_agent.core.health.dispatcher import Dispatcher
from bagflow_agent.core.health.lateness import Lateness
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.holding.reporting.withheld import Failure
from bagflow_agent.core.holding.starting.batch import avoid
from bagflow_agent.core.holding.starting.runs import Run, Runs
from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.lifecycle.table import Event, State
from bagflow_agent.core.log.issues import directory_of
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import BEACON_S, LEASE_S, NEVER
from bagflow_proto.v1.bag_pb2 import Directory, Task
from bagflow_proto.v1.health_pb2 import HealthMessage, RaceNews, RaceOffer

MAX_RACES = 3
# A rival may hang too, but the task is probably just long. So each further race waits this many times as long.
BACKOFF = 4
# An agent has this long to answer an offer, and is left alone for as long after a refusal.
ANSWER_S = 1.0
# An agent whose task is raced takes no tasks for as long as that one had run, which doubles each time up to this.
MAX_ASIDE_FACTOR = 32
MIN_LOOK_S = 0.05
_ASIDE = "raced"


@dataclass(slots=True)
class _Race:
    """One of this agent's tasks that has been offered to others."""

    task: Task
    asked: int = 0
    asked_at: float = -NEVER
    rivals: dict[int, float] = field(default_factory=dict)  # when each agent last said that it runs the task
    latest_rival_at: float = -NEVER
    losers: set[int] = field(default_factory=set)
    next_hop: int = 0  # toward the agent to which the task moves once its run has ended


class Races:
    """Both sides of one bag's races on this agent."""

    def __init__(
        self, context: Context, holding: Holding, runs: Runs, dispatcher: Dispatcher, lateness: Lateness
    ) -> None:
        self.wake_at = NEVER
        self._context = context
        self._holding = holding
        self._runs = runs
        self._dispatcher = dispatcher
        self._lateness = lateness
        self._races: dict[int, _Race] = {}  # by task
        self._ways_back: dict[int, Sequence[int]] = {}  # of the rivals that run here
        self._offers: list[tuple[Sequence[int], RaceOffer]] = []
        self._refused_at: dict[int, float] = {}  # by agent
        self._promised_until: list[float] = []  # one for each slot that awaits a moving task
        self._aside_until = -NEVER
        self._aside_factor = 1

    @property
    def tasks(self) -> BitMap:
        return BitMap(self._races)

    def heard(self) -> None:
        for number, path in self._ways_back.items():
            self._tell(path, number, RaceNews.KIND_RUNNING)

    def offered(self, path_back: Sequence[int], offer: RaceOffer) -> None:
        self._offers.append((path_back, offer))

    def answered(self, path_back: Sequence[int], news: RaceNews) -> None:
        agent, now, race = path_back[-1], self._context.now, self._races.get(news.task)
        if news.kind == RaceNews.KIND_RETURNED:
            self._aside_until = -NEVER
        elif news.kind == RaceNews.KIND_REFUSED:
            self._refused_at[agent] = now
        if race is None:
            return
        is_answer = race.asked == agent
        if is_answer:
            race.asked = 0
            # A task with a rival cannot move into a shared directory, where the rival's files may yet arrive.
            is_useless = news.kind == RaceNews.KIND_REFUSED or (news.kind == RaceNews.KIND_VACANT and race.rivals)
            self._refused_at[agent] = now if is_useless else -NEVER
        if news.kind == RaceNews.KIND_RUNNING:
            if agent not in race.rivals:
                race.task.starts += 1
                race.task.races += 1
                race.latest_rival_at = now
                self._stand_aside(news.task)
            race.rivals[agent] = now
        elif news.kind == RaceNews.KIND_FAILED:
            race.rivals.pop(agent, None)
            race.losers.add(agent)
        elif news.kind == RaceNews.KIND_VACANT and is_answer and not race.rivals and (run := self._run_of(news.task)):
            race.next_hop = path_back[0]
            self._stand_aside(news.task)
            self._runs.stop(run)

    def take_failures(self, failures: Sequence[Failure]) -> list[Failure]:
        """Returns the failures that no race concerns."""
        others, me = [], self._context.me.id
        for failure in failures:
            task = failure.task
            if task.is_rival:
                self._holding.withheld.drop(lambda it, task=task: it.task is task)  # type: ignore[misc]
            elif task.origin not in (0, me):
                self._return(failure)
            elif task.number not in self._races:
                others.append(failure)
        return others

    def prepare(self) -> None:
        """Call this before tasks start."""
        holding, now = self._holding, self._context.now
        for number, race in list(self._races.items()):
            states = holding.states.of(number)
            race.rivals = {agent: at for agent, at in race.rivals.items() if now < at + LEASE_S}
            is_open = race.rivals or (race.asked and now < race.asked_at + ANSWER_S)
            if State.RUNNING in states or State.STOPPING in states:
                continue
            if State.WITHHELD in states and is_open and not self._context.leaving:
                continue
            del self._races[number]
            self._dispatcher.count(lambda it, task=race.task: it.task is task)  # type: ignore[misc]
            if State.QUEUED in states and (race.rivals or race.next_hop):
                self._pass_on(race)
        if now < self._aside_until and not self._dispatcher.takers():
            self._aside_until = -NEVER
        holding.fitness.stand_aside(_ASIDE, now < self._aside_until)
        self._promised_until = [until for until in self._promised_until if now < until]
        offers, self._offers = self._offers, []
        for path_back, offer in offers:
            self._consider(path_back, offer)

    def step(self) -> None:
        """Call this after tasks have started, and before any moves."""
        holding, now = self._holding, self._context.now
        if self._ways_back:
            self._report_rivals()
        runs = [run for run in self._runs.of(holding) if run.batch.state is State.RUNNING and run.batch.tasks]
        self._lateness.follow([run.batch for run in runs])
        self.wake_at = self._aside_until if now < self._aside_until else NEVER
        if self._races:
            self.wake_at = min(self.wake_at, now + ANSWER_S)
        for run in runs:
            task, since = next(iter(run.batch.tasks.values())), run.batch.since
            if task.is_rival or task.races >= MAX_RACES or run.batch.is_alone or run.lends_cores:
                continue
            race_at = since + (self._lateness.overdue_at(run.batch) - since) * BACKOFF**task.races
            if (race := self._races.get(task.number)) and race.rivals:
                race_at = max(race_at, race.latest_rival_at + BACKOFF * self._lateness.limit_s(run.batch))
            if race_at <= now and len(run.batch.tasks) == 1:
                self._offer(self._races.setdefault(task.number, _Race(task)))
            # Its age may show the agent to be slow, and another agent may fall idle.
            look_s = min(max(4 * MIN_LOOK_S, (now - since) / 8), BEACON_S)
            self.wake_at = min(self.wake_at, now + look_s, race_at if race_at > now else NEVER)

    def check_invariants(self) -> None:
        bag = self._holding.bag
        for run in self._runs.of(self._holding):
            for number, task in run.batch.tasks.items():
                has_rival = task.is_rival or (number in self._races and bool(self._races[number].rivals))
                ensure(not has_rival or self._is_isolated(task), "it races in a shared directory", bag, number)
        for task in self._holding.queue.tasks[:1]:
            ensure(not task.is_rival, "a rival waits in the queue", bag, task.number)

    def _is_isolated(self, task: Task) -> bool:
        """Whether a run here has a directory of its own. A mirror writes through to the others that a task names."""
        kind = directory_of(self._holding.spec).kind
        is_mirrored = kind == Directory.KIND_SUBMITTERS and self._holding.directory.is_shared is False
        return kind == Directory.KIND_PRIVATE or (is_mirrored and not task.outside)

    def _run_of(self, number: int) -> Run | None:
        return next((run for run in self._runs.of(self._holding) if list(run.batch.tasks) == [number]), None)

    def _offer(self, race: _Race) -> None:
        now, task = self._context.now, race.task
        if race.next_hop or (race.asked and now < race.asked_at + ANSWER_S):
            return
        if race.asked:
            self._refused_at[race.asked], race.asked = now + LEASE_S, 0
        asked = [other.asked for other in self._races.values()]
        idle = [
            offer
            for offer in self._dispatcher.takers()
            if offer.held + asked.count(agent := offer.path[-1]) <= offer.slots - 1
            and not (offer.blocked_s or agent in race.losers or agent in race.rivals or agent in task.avoid)
            and self._refused_at.get(agent, -NEVER) + ANSWER_S <= now
        ]
        if idle:
            task_s = self._holding.balancer.task_s() or 0.0
            best = min(idle, key=lambda offer: offer.task_s(task_s * self._context.me.speed) + offer.away_s)
            race.asked, race.asked_at = best.path[-1], now
            # A rival would be one more task than --max-running allows.
            may_overlap = self._is_isolated(task) and not self._holding.spec.max_running
            self._dispatcher.write(best.path, HealthMessage(race_offer=RaceOffer(task=task, may_overlap=may_overlap)))

    def _consider(self, path_back: Sequence[int], offer: RaceOffer) -> None:
        holding, task, now = self._holding, offer.task, self._context.now
        taken = holding.usage.running + len(holding.queue.tasks) + len(self._promised_until)
        is_late = self._lateness.is_slow or any(self._lateness.is_late(it.batch) for it in self._runs.of(holding))
        is_idle = holding.may_start and taken < holding.fitness.slots and self._runs.slots.vacant.holds(holding.demand)
        if is_late or not is_idle or task.number in self._ways_back or holding.view.is_unwanted(task):
            self._tell(path_back, task.number, RaceNews.KIND_REFUSED)
        elif offer.may_overlap and self._is_isolated(task):
            task.is_rival, task.starts, task.races = True, task.starts + 1, task.races + 1
            self._ways_back[task.number] = path_back
            self._tell(path_back, task.number, RaceNews.KIND_RUNNING)
            holding.queue.add([task])
        else:
            self._promised_until.append(now + MIN_LOOK_S)
            self._tell(path_back, task.number, RaceNews.KIND_VACANT)

    def _report_rivals(self) -> None:
        """A rival that is not running has lost: it never waits, and never moves."""
        holding = self._holding
        if holding.states.count(State.QUEUED, BitMap(self._ways_back)):
            queued = holding.queue.take_at({at for at, task in enumerate(holding.queue.tasks) if task.is_rival})
            holding.states.apply(State.QUEUED, Event.DROP, [task.number for task in queued])
        alive = holding.states.tasks_in(State.RUNNING, State.STOPPING, State.FINISHED, State.REPORTED)
        for number in [number for number in self._ways_back if number not in alive]:
            self._tell(self._ways_back.pop(number), number, RaceNews.KIND_FAILED)

    def _pass_on(self, race: _Race) -> None:
        """The task's run here was ended, so it goes to the agent that has room, or is left to its rival."""
        holding, task = self._holding, race.task
        positions = {at for at, queued in enumerate(holding.queue.tasks) if queued is task}
        if race.rivals:
            holding.states.apply(State.QUEUED, Event.DROP, [it.number for it in holding.queue.take_at(positions)])
        elif positions:
            task.races, task.origin = task.races + 1, task.origin or self._context.me.id
            avoid(task, [self._context.me.id])
            if race.next_hop in self._context.overlay.neighbours:
                self._dispatcher.give(race.next_hop, holding.queue.take_at(positions))

    def _return(self, failure: Failure) -> None:
        """The task was taken from an agent on which it might have succeeded, so it runs there once more."""
        task, origin = failure.task, failure.task.origin
        task.origin = 0
        task.avoid[:] = [agent for agent in task.avoid if agent != origin]
        self._dispatcher.rerun(lambda it: it is failure, [self._context.me.id])
        if origin in self._context.overlay.neighbours:
            self._tell([origin], task.number, RaceNews.KIND_RETURNED)
            queue = self._holding.queue
            self._dispatcher.give(origin, queue.take_at({at for at, it in enumerate(queue.tasks) if it is task}))

    def _stand_aside(self, number: int) -> None:
        now = self._context.now
        if self._aside_until <= now and (run := self._run_of(number)):
            self._aside_until = now + self._aside_factor * (now - run.batch.since)
            self._aside_factor = min(2 * self._aside_factor, MAX_ASIDE_FACTOR)

    def _tell(self, path: Sequence[int], number: int, kind: RaceNews.Kind) -> None:
        self._dispatcher.write(path, HealthMessage(race_news=RaceNews(task=number, kind=kind)))
