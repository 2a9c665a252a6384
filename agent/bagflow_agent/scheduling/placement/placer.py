"""The one interface to every way of choosing agents."""

from collections.abc import Sequence

from bagflow_agent.scheduling.placement.terms import Candidate, Choice, Never, Placement, Request, Wait


class Placer:
    """A coordinator keeps one for its life."""

    def choose(self, request: Request, agents: Sequence[Candidate], now_s: float) -> Choice:
        return self.plan([request], agents, now_s)[0]

    def plan(self, queue: Sequence[Request], agents: Sequence[Candidate], now_s: float) -> list[Choice]:
        """A choice for each request. The queue has the oldest first, and its ranks are all of one size."""
        free = [agent.id for agent in agents for _ in range(agent.room)]
        busy = [a.id for a in sorted(agents, key=lambda a: a.free_in_s) for _ in range(a.capacity - a.room)]
        total = len(free) + len(busy)
        choices: list[Choice] = []
        for request in queue:
            silent = (0.0,) * request.ranks
            if request.ranks > total:
                choices.append(Never(f"it has {request.ranks} ranks, and the agents have room for {total}"))
            elif request.ranks <= len(free):
                choices.append(Placement(tuple(free[: request.ranks]), 0.0, silent))
                del free[: request.ranks]
            elif busy and request.ranks <= len(free) + len(busy):
                chosen = tuple((free + busy)[: request.ranks])
                in_s = max(agent.free_in_s for agent in agents if agent.id in chosen)
                choices.append(Placement(chosen, max(in_s, 0.001), silent))
                free, busy = [], []
            else:
                choices.append(Wait("older tasks come first"))
        return choices
