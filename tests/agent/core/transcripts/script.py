"""Plays a transcript: a script of events for a few real nodes, with what must follow from each.

A line that starts with `#` is a comment. An indented line is what the command above it must cause. Any other line is a
command: one of the methods of `Commands`, with dashes for underscores, followed by its arguments. An argument is a
word, `name=number`, or `+flag`. Time passes only in `wait`, and a task runs until `finish` ends it.
"""

import itertools
from dataclasses import replace

from pyroaring import BitMap

from agent.core.transcripts.agent import BAG
from agent.core.transcripts.mesh import LANES, ScriptedMesh
from bagflow_agent.core.routing.locating import KeeperPaths
from bagflow_agent.core.shared.tuning import DEFAULT_TUNING
from bagflow_common.errors import OutOfOrder, Refused
from bagflow_common.tasksets import pack
from bagflow_proto.v1 import bag_pb2
from bagflow_proto.v1.bag_pb2 import BagSpec, Calls, Command, Directory, Ranks, Retry, Seal, Task
from bagflow_proto.v1.client_pb2 import Append, Cancel

INDENT = "    "


class Commands:
    """What a script can do."""

    def __init__(self, mesh):
        self._mesh = mesh
        self._agents = mesh.agents
        self._tuning = DEFAULT_TUNING

    def tuning(self, **values):
        """For the agents that start from now on."""
        self._tuning = replace(self._tuning, **values)

    def start(self, *names, outsider=False, new_disk=False, **options):
        """An agent has no slots, unless `slots` says so. With a name that was used before, it restarts."""
        for name in names:
            self._mesh.start(
                name, not new_disk, tuning=self._tuning, **options, **{"shares": False} if outsider else {}
            )

    def crash(self, name, silently=False):
        self._mesh.remove(self._agents[name], closes_links=not silently)

    def leave(self, name, grace_s=0):
        self._touch(name).node.leave(grace_s, self._mesh.now)

    def freeze(self, name):
        self._agents[name].is_frozen = True

    def thaw(self, name):
        self._touch(name).is_frozen = False

    def fill_disk(self, name):
        self._touch(name).node.set_storage_trouble("the disk is full")
        self.hold(name, "disk")

    def free_disk(self, name):
        self._touch(name).node.set_storage_trouble("")
        self.resume(name, "disk")

    def wait(self, seconds):
        self._mesh.wait(float(seconds))

    def link(self, name, *others):
        """Link the first agent to each of the others, anew and with nothing held."""
        for other in others:
            self._mesh.held -= {*self._lanes(f"{name}<>{other}")}
            self._mesh.link(self._agents[name], self._agents[other])

    def unlink(self, name, *others):
        """Reset the connections. Both ends notice at once, and frames on their way are lost."""
        for other in others:
            self._mesh.unlink(self._agents[name], self._agents[other])

    def cut(self, name, *others):
        """Hold every frame between the first agent and the others, who find out only by the silence."""
        for other in others:
            self.hold(f"{name}<>{other}")

    def hold(self, where, what=None):
        """Hold the frames `a>b` or `a<>b`, perhaps of one lane. Or hold an agent's disk, fetches, marker or stops."""
        if ">" in where:
            self._mesh.held.update(self._lanes(where, what))
        else:
            self._agents[where].holds.add(what)

    def resume(self, where, what=None):
        """Undo `hold` or `lose`."""
        if ">" in where:
            self._mesh.held -= {*self._lanes(where, what)}
            self._mesh.lost -= {*self._lanes(where, what)}
        else:
            self._agents[where].holds.remove(what)

    def lose(self, where, kind):
        """Drop one kind of message, as a relay does that has no route."""
        self._mesh.lost.update(self._lanes(where, kind))

    def trace(self, *kinds):
        """From now on, note the messages of just these kinds."""
        self._mesh.traced = set(kinds)

    def end_fetch(self, name, failed=False):
        """End the latest of the agent's held fetches."""
        self._agents[name].end_fetch(not failed)

    def finish(self, name, task, failed=False, blob=False, seconds=1):
        state = bag_pb2.TASK_STATE_FAILED if failed else bag_pb2.TASK_STATE_SUCCEEDED
        self._agents[name].finish(int(task), state, seconds, blob)

    def refuse(self, name):
        self._agents[name].refuse()

    def submit(self, name, tasks, unsealed=False, private=False, ranks=0, calls=False, **spec):
        """Create the bag. Its tasks run in a directory that all agents but outsiders share, unless it is private."""
        directory = Directory(kind=Directory.KIND_PRIVATE) if private else Directory(path=b"/shared")
        spec |= (
            {"calls": Calls(directory=directory)}
            if calls
            else {"command": Command(words=[b"task"], directory=directory)}
        )
        spec = BagSpec(id=BAG, ranks=Ranks(count=ranks) if ranks else None, **spec)
        self._touch(name).node.create(spec, self._mesh.now)
        self.append(name, tasks, unsealed)

    def submit_again(self, name, at_most_once=False):
        """The client had no answer, and repeats its request at an agent that surveys its neighbours first."""
        node, spec = self._agents[name].node, BagSpec(id=BAG, at_most_once=at_most_once)
        reached = [agent.node for agent in self._agents.values() if agent.id in node.overlay.neighbours]
        findings = filter(None, (KeeperPaths(other).finding(BAG) for other in reached))
        paths = KeeperPaths(node)
        plan = paths.plan_creation(spec, is_first_try=False, found=paths.conclude(BAG, findings, is_partial=False))
        self._mesh.say(f"{name} decides: {plan.name.lower().replace('_', ' ')}")

    def append(self, name, tasks, unsealed=False):
        """Make sure that the bag has so many tasks."""
        numbered = [Task(number=number) for number in range(1, tasks + 1)]
        append = Append(tasks=numbered, total=tasks, seal=None if unsealed else Seal())
        self._agents[name].request("tasks", lambda keeper, now: keeper.append(append, now))

    def submit_graph(self, name, *parents, unsealed=False, **options):
        """Each word is a task: its parents with commas between them, or a dash."""
        self.submit(name, 0, unsealed=True, **options)
        self.append_graph(name, *parents, unsealed=unsealed)

    def append_graph(self, name, *parents, unsealed=False):
        total = self._agents[name].keeper.replica.state.total
        lists = [[] if word == "-" else [int(it) for it in word.split(",")] for word in parents]
        tasks = [Task(number=number, after=after) for number, after in enumerate(lists, total + 1)]
        append = Append(tasks=tasks, total=total + len(tasks), seal=None if unsealed else Seal())
        self._agents[name].request("graph", lambda keeper, now: keeper.append(append, now))

    def touch(self, name):
        """The client says that it lives."""
        self._touch(name).keeper.touch(30, self._mesh.now)

    def cancel(self, name, *tasks):
        cancel = Cancel(tasks=pack(BitMap(map(int, tasks))))
        self._agents[name].request("cancellation", lambda keeper, now: keeper.cancel(cancel, now))

    def retry(self, name):
        self._agents[name].request("retry", lambda keeper, now: keeper.retry(Retry(), now))

    def forget(self, name):
        self._touch(name).node.forget(BAG, self._mesh.now)

    def status(self, name):
        """What the keeper would tell a client."""
        status = self._agents[name].keeper.status()
        state = self._agents[name].keeper.safe_state
        copies = " and ".join(sorted(status.copies)) or "nobody"
        waiting = f", waits for {status.awaited_grantor}" if status.awaited_grantor else ""
        gone = ", its client is gone" if state.abandoned else ""
        self._mesh.say(f"{len(state.finished)} of {status.total} finished, copied by {copies}{waiting}{gone}")

    def route(self, name):
        """The way by which the agent would reach the keeper."""
        names = {agent.id: agent.name for agent in self._agents.values()}
        path = self._agents[name].node.path_to_keeper(BAG)
        self._mesh.say("none" if path is None else " -> ".join([name, *(names.get(hop, "(dead)") for hop in path)]))

    def _touch(self, name):
        self._agents[name].has_news = True
        return self._agents[name]

    def _lanes(self, where, lane=None):
        sender, receiver = where.replace("<", "").split(">")
        pairs = [(sender, receiver), (receiver, sender)] if "<>" in where else [(sender, receiver)]
        return [(*pair, lane) for pair, lane in itertools.product(pairs, [lane] if lane else LANES)]


def play(script, mesh_type=ScriptedMesh, commands_type=Commands):
    """Yields the script's lines, with what really happens in place of what was expected."""
    mesh = mesh_type()
    commands = commands_type(mesh)
    for line in script.splitlines():
        if not line.startswith(INDENT):
            yield line
        if line[:1].isalpha():
            name, *words = line.split()
            options = {word[1:].replace("-", "_"): True for word in words if word.startswith("+")}
            options |= {key: int(value) for key, _, value in (word.partition("=") for word in words) if value}
            try:
                getattr(commands, name.replace("-", "_"))(
                    *(w for w in words if w[0] != "+" and "=" not in w), **options
                )
                mesh.settle()
            except (Refused, OutOfOrder) as error:
                mesh.say(f"refused: {str(error) or 'try again'}")
            finally:
                yield from (INDENT + event for event in mesh.events)
                mesh.events.clear()
