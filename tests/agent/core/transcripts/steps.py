"""What the scripts under `scripts/steps` need: several bags, each with a name, that come after one another."""

from agent.core.transcripts.agent import ScriptedAgent
from agent.core.transcripts.mesh import ScriptedMesh
from agent.core.transcripts.script import Commands
from bagflow_agent.core import effects
from bagflow_agent.core.keeping.keeper import Keeper
from bagflow_proto.v1 import bag_pb2
from bagflow_proto.v1.bag_pb2 import BagSpec, Command, Directory, Result, Retry, Seal, Task, TaskState
from bagflow_proto.v1.client_pb2 import Append, Cancel
from bagflow_proto.v1.steps_pb2 import Parent


class StepsAgent(ScriptedAgent):
    """Tells of every bag by its name. A task is written as `bag.number`."""

    def end_run(self, bag, task, state):
        (run,) = [run for run, start in self.runs.items() if (start.spec.id, start.tasks[0].number) == (bag, task)]
        del self.runs[run]
        self.node.ran(effects.Ran(run, [Result(task=task, state=state, seconds=1)]), self.mesh.now)
        self.has_news = True

    def _perform(self, effect):
        if isinstance(effect, effects.Start):
            self.runs[effect.run] = effect
            self.say(f"starts {effect.spec.id}.{effect.tasks[0].number}")
        else:
            super()._perform(effect)

    def _complete(self, effect):
        if isinstance(effect, effects.Erase):
            self.ledger.erase(effect.bag, effect.forgotten)
            self.has_news = True
        else:
            super()._complete(effect)

    def _tell_of_keeper(self):
        """A change is told once for the whole mesh, whichever keeper shows it first."""
        for bag in self.node.replicas:
            state = keeper.safe_state if (keeper := self.node.keeper(bag)) else None
            for task in range(1, state.total + 1) if state else ():
                shown = state.state_of(task)
                if shown != self._shown.get((bag, task), 0) and shown != self.mesh.shown.get((bag, task), 0):
                    self.mesh.shown[bag, task] = shown
                    ending = TaskState.Name(shown).removeprefix("TASK_STATE_").lower() if shown else "unfinished"
                    self.say(f"shows {bag}.{task} as {ending}")
                self._shown[bag, task] = shown


class StepsMesh(ScriptedMesh):
    """A mesh of agents that tell of several bags."""

    agent_type = StepsAgent

    def __init__(self):
        super().__init__()
        self.shown = {}


class StepsCommands(Commands):
    """The commands about a bag also take its name. `after:NAME` and `each:NAME` give a new bag its parents."""

    def submit(self, name, bag, *parents, tasks=1, unsealed=False, **spec):
        after = [Parent(bag=other, each=kind == "each") for kind, other in (word.split(":") for word in parents)]
        command = Command(words=[b"task"], directory=Directory(kind=Directory.KIND_PRIVATE))
        self._touch(name).node.create(BagSpec(id=bag, command=command, after=after, **spec), self._mesh.now)
        self.append(name, bag, tasks, unsealed)

    def append(self, name, bag, tasks, unsealed=False):
        numbered = [Task(number=number) for number in range(1, tasks + 1)]
        self._ask(name, bag, Keeper.append, Append(tasks=numbered, total=tasks, seal=None if unsealed else Seal()))

    def finish(self, name, task, failed=False):
        bag, number = task.split(".")
        state = bag_pb2.TASK_STATE_FAILED if failed else bag_pb2.TASK_STATE_SUCCEEDED
        self._agents[name].end_run(bag, int(number), state)

    def cancel(self, name, bag):
        self._ask(name, bag, Keeper.cancel, Cancel())

    def retry(self, name, bag):
        self._ask(name, bag, Keeper.retry, Retry())

    def deliver(self, name, bag):
        """The client has all the results, so the bag may expire."""
        self._touch(name).node.keeper(bag).deliver(self._mesh.now)

    def forget(self, name, bag):
        self._touch(name).node.forget(bag, self._mesh.now)

    def status(self, name, bag):
        status = self._agents[name].node.replicas[bag].status()
        missing = "".join(f", {parent.missing} is missing" for parent in status.parents if parent.missing)
        self._mesh.say(f"{status.succeeded} succeeded, {status.blocked} blocked, {status.skipped} skipped{missing}")

    def stored(self, name):
        self._mesh.say(" ".join(self._agents[name].node.replicas) or "nothing")

    def _ask(self, name, bag, change, request):
        change(self._touch(name).node.keeper(bag), request, self._mesh.now)
