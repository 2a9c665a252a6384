"""Everything that one agent does for tasks with ranks. It sleeps while the agent knows of none."""

from collections.abc import Callable, Mapping

from pyroaring import BitMap

from bagflow_agent.core.context import Context
from bagflow_agent.core.entries import blobs_of
from bagflow_agent.core.gangs.charges import Charges
from bagflow_agent.core.gangs.crew import Crew
from bagflow_agent.core.gangs.leader import Leader
from bagflow_agent.core.gangs.member import Member
from bagflow_agent.core.gangs.planner import Planner
from bagflow_agent.core.gangs.post import REPEAT_S, Post
from bagflow_agent.core.gangs.vacancies import Vacancies
from bagflow_agent.core.holding.handovers import Handovers
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.holding.runs import Runs
from bagflow_agent.core.timing import NEVER
from bagflow_common.tasksets import pack
from bagflow_proto.v1.bag_pb2 import Blob, Task
from bagflow_proto.v1.client_pb2 import Share
from bagflow_proto.v1.gang_pb2 import Call
from bagflow_proto.v1.peer_pb2 import Letter, PermitReply, PermitRequest, Progress
from bagflow_proto.v1.scheduling_pb2 import Move

# Two agents that are both leaving pass a queue between them no faster than this.
HAND_ON_GAP_S = 0.25


class Gangs:
    def __init__(
        self,
        context: Context,
        holdings: Mapping[str, Holding],
        runs: Runs,
        handovers: Handovers,
        ask_keeper: Callable[[str, PermitRequest], None],
    ) -> None:
        self.is_awake = True
        self.wake_at = NEVER
        self._post = post = Post(context)
        self.member = Member(context, post, holdings, runs)
        self._context = context
        self._holdings = holdings
        self._runs = runs
        self._handovers = handovers
        self._ask_keeper = ask_keeper
        self._vacancies = Vacancies(context, post, holdings, self.member)
        self._charges = Charges(context, post)
        self._planners: dict[str, Planner] = {}
        self._leaders: dict[int, Leader] = {}  # by gang
        self._search_at = self._hand_on_at = context.now

    @property
    def is_busy(self) -> bool:
        return bool(self.member.bookings.all or self._leaders or self._charges.given)

    def step(self) -> None:
        """Ordinary tasks start here too: after slots are freed, and before reservations take them."""
        letters, self._post.own_letters = self._post.own_letters, []
        for letter in letters:
            self.receive(letter)
        member = self.member
        member.expire()
        member.bookings.note_turns(self._holdings)
        ranked = {bag: holding for bag, holding in self._holdings.items() if holding.has_ranks}
        self._runs.start_what_fits([h for h in self._holdings.values() if not h.has_ranks], member.bookings)
        member.seat()
        self._lead()
        self._plan(ranked)
        self._charges.step()
        self._vacancies.step()
        member.report()
        self.wake_at = min(
            self._context.now if self._post.own_letters else NEVER,
            member.wake_at,
            self._vacancies.wake_at,
            self._charges.wake_at,
            *(planner.wake_at for planner in self._planners.values()),
            *(leader.crew.repeat_at for leader in self._leaders.values()),
        )
        self.is_awake = bool(ranked or self.is_busy or self._post.own_letters or self._vacancies.callers)

    def receive_call(self, call: Call) -> None:
        if (news := self._post.pass_on(call)) is None:
            return
        if news.bag:
            self._vacancies.called(news)
        else:
            self.member.called_by(news.path[-1])

    def receive(self, letter: Letter) -> None:
        self._post.opened(letter)
        writer, bag, parley = letter.path[0], letter.bag, letter.parley
        match parley.WhichOneof("content"):
            case "vacancy" if bag in self._planners:
                self._planners[bag].heard(writer, parley.vacancy)
            case "order":
                self.member.obey(writer, bag, parley.order)
                self._vacancies.ordered(bag)
            case "standing" if crew := self._crew(bag, parley.standing.gang):
                crew.heard(writer, parley.standing)
            case "charge" if bag in self._holdings:
                if crew := self._charges.take(list(letter.path)[::-1], bag, parley.charge):
                    leader = Leader(self._context, self._holdings[bag], parley.charge.task, crew, self._ask_keeper)
                    self._leaders[crew.gang] = leader
            case "charge_taken":
                self._charges.given.pop(parley.charge_taken, None)

    def permitted(self, reply: PermitReply) -> None:
        if (leader := self._leaders.get(reply.ticket)) is not None:
            leader.permitted(reply)

    def port_found(self, gang: int, port: int) -> None:
        if (leader := self._leaders.get(gang)) is not None:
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
        planned = [crew for planner in self._planners.values() for crew in planner.crews()]
        for crew in (*planned, *(leader.crew for leader in self._leaders.values())):
            crew.stalled()

    def heard(self, holding: Holding, progress: Progress) -> None:
        self._context.reach.hear_of(progress.gone, self._context.now)
        for booking in [booking for booking in self.member.bookings.all.values() if booking.holding is holding]:
            self.member.renew(booking)

    def started(self, holding: Holding) -> list[tuple[Task, float]]:
        leaders = (leader for leader in self._leaders.values() if leader.holding is holding)
        return [(leader.task, leader.started_at) for leader in leaders if leader.has_started]

    def claims(self, holding: Holding) -> BitMap:
        given = [given.charge.task.number for given in self._charges.given.values() if given.holding is holding]
        return BitMap(given + [leader.task.number for leader in self._leaders.values() if leader.holding is holding])

    def describe(self, shares: Mapping[str, Share]) -> None:
        """A task counts as running on the agent of its rank 0."""
        for bag, share in shares.items():
            if (holding := self._holdings[bag]).has_ranks:
                leaders = (leader for leader in self._leaders.values() if leader.holding is holding)
                share.running_tasks = pack(BitMap([leader.task.number for leader in leaders if leader.has_started]))
                share.unfit = share.unfit or self._vacancies.shortfall(bag)

    def blobs(self) -> list[Blob]:
        bookings, leaders = self.member.bookings.all.values(), self._leaders.values()
        tasks = [leader.task for leader in leaders] + [booking.task for booking in bookings if booking.task]
        results = [result for booking in bookings for result in booking.results.values()]
        return blobs_of(tasks, results + [leader.result for leader in leaders if leader.result])

    def _crew(self, bag: str, gang: int) -> Crew | None:
        if gang in self._leaders:
            return self._leaders[gang].crew
        crews = self._planners[bag].crews() if bag in self._planners else []
        return next((crew for crew in crews if crew.gang == gang), None)

    def _lead(self) -> None:
        for gang, leader in list(self._leaders.items()):
            if self._holdings.get(leader.holding.bag) is not leader.holding:
                leader.close()
            if not leader.is_done:
                leader.step()
            if leader.is_done:
                del self._leaders[gang]
        now = self._context.now
        if self._search_at <= now and any(leader.crew.has_quiet_one for leader in self._leaders.values()):
            self._search_at = now + REPEAT_S / 2
            self._post.call("")

    def _plan(self, ranked: Mapping[str, Holding]) -> None:
        context = self._context
        queued = {bag: holding for bag, holding in ranked.items() if holding.queue and not holding.is_stale}
        for bag, planner in list(self._planners.items()):
            if context.leaving or queued.get(bag) is not planner.holding:
                self._planners.pop(bag).close()
        if context.leaving:
            self._hand_on(queued)
            return
        for bag, holding in queued.items():
            if bag not in self._planners:
                answer, commit = self._vacancies.called, self._charges.give
                self._planners[bag] = Planner(context, self._post, holding, answer, commit)
            self._planners[bag].step()

    def _hand_on(self, queued: Mapping[str, Holding]) -> None:
        """Any agent can plan, with or without slots."""
        context = self._context
        if queued and context.overlay.neighbours and self._hand_on_at <= context.now:
            self._hand_on_at = context.now + HAND_ON_GAP_S
            for bag, holding in queued.items():
                peer = context.rng.choice(list(context.overlay.neighbours))
                self._handovers.give(peer, bag, holding.take_for_move(len(holding.queue)), Move())
