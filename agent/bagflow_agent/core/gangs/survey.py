"""What a planner knows of the agents that could take one bag's ranks."""

from collections.abc import Mapping

from bagflow_agent.core.gangs.gang import QUIET_S
from bagflow_agent.core.gangs.placement import Candidate
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import NEVER
from bagflow_proto.v1.gang_pb2 import Vacancy

# The first answers come from near by. The rest get this many round trips to the farthest agent known.
ANSWER_TRIPS = 2
# Agents that were started together may take this long to have all joined.
VERDICT_S = 1.0


class VacancySurvey:
    """The latest vacancy of each agent that has answered."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._since = context.now
        self._answers: dict[int, tuple[Vacancy, float]] = {}
        self._farthest_s = max((neighbour.rtt_s for neighbour in context.overlay.neighbours.values()), default=0.0)
        self._is_complete = False

    @property
    def complete_at(self) -> float:
        if not self._is_complete:
            complete_at = self._since + ANSWER_TRIPS * self._farthest_s
            if complete_at > self._context.now:
                return complete_at
            self._is_complete = True
        return -NEVER

    @property
    def is_conclusive(self) -> bool:
        """Whether an agent that has not answered can be taken not to exist."""
        return self._since + VERDICT_S + 2 * ANSWER_TRIPS * self._farthest_s <= self._context.now

    @property
    def blame(self) -> str:
        return next((vacancy.blame for vacancy in self._fresh().values() if vacancy.blame), "")

    def heard(self, agent: int, vacancy: Vacancy) -> None:
        self._answers[agent] = vacancy, self._context.now
        self._farthest_s = max(self._farthest_s, 2 * vacancy.away_s)

    def forget(self, agent: int) -> None:
        self._answers.pop(agent, None)

    def candidates(self, asked: Mapping[int, tuple[int, float]]) -> list[Candidate]:
        """`asked` has the ranks, and their traffic, that each agent was asked to hold since it last answered."""
        candidates = []
        for agent, vacancy in sorted(self._fresh().items()):
            ranks, bytes_per_s = asked.get(agent, (0, 0.0))
            if vacancy.capacity:
                candidate = Candidate(
                    id=agent,
                    labels=vacancy.labels,
                    room=max(0, vacancy.room - ranks),
                    capacity=vacancy.capacity,
                    free_in_s=max(0.0, self._answers[agent][1] + vacancy.free_in_s - self._context.now),
                    rtt_s=2 * vacancy.away_s,
                    uplink_bytes_per_s=vacancy.uplink_bytes_per_s + bytes_per_s,
                )
                candidates.append(candidate)
        return candidates

    def _fresh(self) -> dict[int, Vacancy]:
        oldest = self._context.now - QUIET_S - self._farthest_s
        self._answers = {agent: answer for agent, answer in self._answers.items() if answer[1] > oldest}
        return {agent: vacancy for agent, (vacancy, _) in self._answers.items()}
