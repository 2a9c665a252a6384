"""Everything that one agent does for tasks with ranks. It sleeps while the agent knows of none."""

from collections.abc import Mapping

from bagflow_agent.core.gangs.delegations import Delegations
from bagflow_agent.core.gangs.gang import Gang
from bagflow_agent.core.gangs.leader import Leader
from bagflow_agent.core.gangs.member import GangMember
from bagflow_agent.core.gangs.messenger import REPEAT_S, Messenger
from bagflow_agent.core.gangs.planner import Planner
from bagflow_agent.core.gangs.vacancies import Vacancies
from bagflow_agent.core.holding.handovers import Handovers
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.holding.starting.batch import Batch
from bagflow_agent.core.holding.starting.runs import Runs
from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.lifecycle.table import State
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.entries import blobs_of
from bagflow_agent.core.shared.timing import NEVER
from bagflow_proto.v1.bag_pb2 import Blob
from bagflow_proto.v1.gang_pb2 import RoomQuery
from bagflow_proto.v1.peer_pb2 import Letter, PermitReply, Progress
from bagflow_proto.v1.scheduling_pb2 import Move

# Two agents that are both leaving pass a queue between them no faster than this.
HAND_ON_GAP_S = 0.25


class Gangs:
    """Passes messages and time to this agent's planners, its leaders and its member."""

    def __init__(self, context: Context, holdings: Mapping[str, Holding], runs: Runs, handovers: Handovers) -> None:
        self.is_awake = True
        self.wake_at = NEVER
        self._messenger = messenger = Messenger(context)
        self.member = GangMember(context, messenger, holdings, runs)
        self._context = context
        self._holdings = holdings
        self._runs = runs
        self._handovers = handovers
        self._vacancies = Vacancies(context, messenger, holdings, self.member)
        self._delegations = Delegations(context, messenger)
        self._planners: dict[str, Planner] = {}
        self._leaders: dict[int, Leader] = {}  # by gang
        self._search_at = self._hand_on_at = context.now

    @property
    def is_busy(self) -> bool:
        return any(self.sizes)

    @property
    def sizes(self) -> tuple[int, ...]:
        return len(self.member.bookings.all), len(self._leaders), len(self._delegations.given)

    def wake(self) -> None:
        self.is_awake = True

    def step(self) -> None:
        """Ordinary tasks start here too: after slots are freed, and before reservations take them."""
        for letter in self._messenger.take_own_letters():
            self.receive(letter)
        member = self.member
        member.expire()
        member.bookings.note_turns(self._holdings)
        ranked = {bag: holding for bag, holding in self._holdings.items() if holding.has_ranks}
        self._runs.start_what_fits([h for h in self._holdings.values() if not h.has_ranks], member.bookings)
        member.seat()
        self._lead()
        self._plan(ranked)
        self._delegations.step()
        self._vacancies.step()
        member.report()
        self.wake_at = min(
            self._context.now if self._messenger.own_letters else NEVER,
            member.wake_at,
            self._vacancies.wake_at,
            self._delegations.wake_at,
            *(planner.wake_at for planner in self._planners.values()),
            *(leader.gang.repeat_at for leader in self._leaders.values()),
        )
        self.is_awake = bool(ranked or self.is_busy or self._messenger.own_letters or self._vacancies.askers)

    def receive_query(self, query: RoomQuery) -> None:
        if (news := self._messenger.pass_on(query)) is None:
            return
        if news.bag:
            self._vacancies.queried(news)
        else:
            self.member.queried_by(news.path[-1])

    def receive(self, letter: Letter) -> None:
        self._messenger.opened(letter)
        writer, bag, message = letter.path[0], letter.bag, letter.gang_message
        match message.WhichOneof("content"):
            case "vacancy" if bag in self._planners:
                self._planners[bag].heard(writer, message.vacancy)
            case "order":
                self.member.obey(writer, bag, message.order)
                self._vacancies.ordered(bag)
            case "status" if gang := self._gang(bag, message.status.gang):
                gang.heard(writer, message.status)
            case "delegation" if bag in self._holdings:
                if gang := self._delegations.take(list(letter.path)[::-1], bag, message.delegation):
                    leader = Leader(self._context, self._holdings[bag], message.delegation.task, gang)
                    self._leaders[gang.id] = leader
            case "delegation_taken":
                self._delegations.end_transit(message.delegation_taken)

    def permitted(self, reply: PermitReply) -> None:
        if (leader := self._leaders.get(reply.ticket)) is not None:
            leader.permitted(reply)

    def port_found(self, gang_id: int, port: int) -> None:
        if (leader := self._leaders.get(gang_id)) is not None:
            leader.port_found(port)

    def fetched(self, ticket: int, ok: bool) -> bool:
        """Returns whether the ticket is a leader's."""
        if (leader := self._leaders.get(ticket)) is not None:
            leader.fetched(ok)
        return leader is not None

    def interrupt(self) -> None:
        """This agent's time is up."""
        self.member.interrupt()
        for leader in self._leaders.values():
            leader.interrupt()

    def stalled(self) -> None:
        self.member.stalled()
        planned = [gang for planner in self._planners.values() for gang in planner.gangs()]
        for gang in (*planned, *(leader.gang for leader in self._leaders.values())):
            gang.stalled()

    def heard(self, holding: Holding, progress: Progress) -> None:
        self._context.reach.hear_of(progress.gone, self._context.now)
        for booking in [booking for booking in self.member.bookings.all.values() if booking.holding is holding]:
            self.member.renew(booking)

    def batches(self, holding: Holding) -> list[Batch]:
        return [leader.batch for leader in self._leaders.values() if leader.holding is holding]

    def in_transit(self, holding: Holding) -> list[int]:
        return [given.delegation.task.number for given in self._delegations.given.values() if given.holding is holding]

    def shortfall(self, bag: str) -> str:
        return self._vacancies.shortfall(bag)

    def check_invariants(self) -> None:
        self.member.check_invariants()
        for bag, holding in self._holdings.items():
            running = sum(batch.state is State.RUNNING and bool(batch.tasks) for batch in self.batches(holding))
            ensure(not holding.has_ranks or holding.usage.running == running, "its gangs are miscounted", bag)

    def blobs(self) -> list[Blob]:
        bookings, leaders = self.member.bookings.all.values(), self._leaders.values()
        tasks = [leader.task for leader in leaders] + [booking.task for booking in bookings if booking.task]
        results = [result for booking in bookings for result in booking.results.values()]
        return blobs_of(tasks, results + [leader.result for leader in leaders if leader.result])

    def _gang(self, bag: str, gang_id: int) -> Gang | None:
        if gang_id in self._leaders:
            return self._leaders[gang_id].gang
        gangs = self._planners[bag].gangs() if bag in self._planners else []
        return next((gang for gang in gangs if gang.id == gang_id), None)

    def _lead(self) -> None:
        for gang_id, leader in list(self._leaders.items()):
            if self._holdings.get(leader.holding.bag) is not leader.holding:
                leader.close()
            if not leader.is_done:
                leader.step()
            if leader.is_done:
                del self._leaders[gang_id]
        now = self._context.now
        if self._search_at <= now and any(leader.gang.has_quiet_member for leader in self._leaders.values()):
            self._search_at = now + REPEAT_S / 2
            self._messenger.query("")

    def _plan(self, ranked: Mapping[str, Holding]) -> None:
        context = self._context
        queued = {bag: holding for bag, holding in ranked.items() if holding.queue.tasks and not holding.view.is_stale}
        for bag, planner in list(self._planners.items()):
            if context.leaving or queued.get(bag) is not planner.holding:
                self._planners.pop(bag).close()
        if context.leaving:
            self._hand_on(queued)
            return
        for bag, holding in queued.items():
            if bag not in self._planners:
                answer, commit = self._vacancies.queried, self._delegations.give
                self._planners[bag] = Planner(context, self._messenger, holding, answer, commit)
            self._planners[bag].step()

    def _hand_on(self, queued: Mapping[str, Holding]) -> None:
        """Gives each queue to any neighbour, since planning needs no slots."""
        context = self._context
        if queued and context.overlay.neighbours and self._hand_on_at <= context.now:
            self._hand_on_at = context.now + HAND_ON_GAP_S
            for holding in queued.values():
                peer = context.rng.choice(list(context.overlay.neighbours))
                self._handovers.give(peer, holding, holding.queue.take(0, len(holding.queue.tasks)), Move())
