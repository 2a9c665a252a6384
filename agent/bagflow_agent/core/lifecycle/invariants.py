"""The error that the core raises when it finds itself inconsistent. A peer's bad message raises BadMessage."""

from pyroaring import AbstractBitMap


class InvariantError(AssertionError):
    """A fault in this agent's own bookkeeping. `task` is 0, and `bag` empty, if the fault concerns none."""

    def __init__(self, problem: str, bag: str = "", task: int = 0) -> None:
        super().__init__(problem, bag, task)
        self.problem = problem
        self.bag = bag
        self.task = task
        self.agent = ""
        self.story: list[str] = []

    def locate(self, agent: str, story: list[str]) -> None:
        self.agent, self.story = agent, story

    def __str__(self) -> str:
        places = (("agent", self.agent), ("bag", self.bag), ("task", self.task))
        where = ", ".join(f"{kind} {name}" for kind, name in places if name)
        return "\n".join([f"{where}: {self.problem}" if where else self.problem, *self.story])


def ensure(holds: object, problem: str, bag: str = "", task: int = 0) -> None:
    if not holds:
        raise InvariantError(problem, bag, task)


def ensure_none(tasks: AbstractBitMap, problem: str, bag: str) -> None:
    """Blames the first of the tasks, if there are any."""
    if tasks:
        raise InvariantError(problem, bag, tasks.min())
