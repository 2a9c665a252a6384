"""A real node whose disk, tasks and directory do only what a script tells them to."""

import random
from collections import deque

from bagflow_agent.core import effects
from bagflow_agent.core.log.issues import needs_leases
from bagflow_agent.core.node import Node
from bagflow_overlay.actions import Close
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_DECENTRALIZED, AgentInfo
from bagflow_proto.v1.bag_pb2 import TASK_STATE_UNSPECIFIED, Blob, Result, TaskState

BAG = "bag"
DISK_EFFECTS = (effects.Store, effects.Erase, effects.ReadTasks, effects.ReadValues, effects.ReadEntries)


class ScriptedAgent:
    """It has no address, so the overlay dials nobody, and the only links are those that the script makes."""

    def __init__(self, mesh, name, number, ledger, slots=0, shares=True, **node_options):
        self.mesh, self.name, self.id, self.ledger, self.slots, self.shares = mesh, name, number, ledger, slots, shares
        self.info = AgentInfo(id=number, name=name, host=name, ledger=ledger.id, speed=1, slots=slots)
        self.node = Node(
            self.info,
            seeds=[],
            overlay=OVERLAY_KIND_DECENTRALIZED,
            rng=random.Random(number),
            now=mesh.now,
            stored=ledger.heads(),
            forgotten=ledger.forgotten,
            stories=mesh.stories,
            **node_options,
        )
        self.is_frozen = False
        self.has_news = True
        self.holds = set()  # of "disk", "fetches", "marker" and "stops"
        self.runs = {}  # each `Start` that has not ended, by its number
        self._pending = {kind: deque() for kind in ("disk", "fetches", "marker", "stops")}
        self._paused = set()
        self._term = 0
        self._shown = {}
        self._unacknowledged = []

    @property
    def keeper(self):
        return self.node.keeper(BAG)

    def say(self, text):
        self.mesh.say(f"{self.name} {text}")

    def work(self):
        """Finish what is not held, and step the node if anything has happened. Returns whether it stepped."""
        for kind, pending in self._pending.items():
            while pending and kind not in self.holds:
                self._complete(pending.popleft())
        if not self.has_news:
            return False
        self.has_news = False
        asked = self.node.step(self.mesh.now)
        self.node.check_invariants()
        self._tell_of_keeper()
        for effect in asked:
            self._perform(effect)
        if self.node.has_left:
            self.say("has left")
            self.mesh.remove(self, closes_links=True)
        return True

    def request(self, what, change):
        """Make a client's request, and say when it is acknowledged."""
        self._unacknowledged.append((what, self.keeper, change(self.keeper, self.mesh.now)))
        self.has_news = True

    def finish(self, task, state, seconds, has_blob):
        (run,) = [run for run, start in self.runs.items() if start.tasks[0].number == task]
        assert run not in self._paused, "a paused task cannot finish"
        result = Result(task=task, state=state, seconds=seconds)
        result.value.inline = f"{self.name}{task}".encode()
        if has_blob:
            result.stdout.blob.CopyFrom(Blob(digest=f"{self.name}/{run}".encode(), size_bytes=1))
        del self.runs[run]
        self.node.ran(effects.Ran(run, [result]), self.mesh.now)
        self.has_news = True

    def refuse(self):
        """The only run turns out to lack its program."""
        run, start = self.runs.popitem()
        self.node.ran(effects.Ran(run, unstarted=[start.tasks[0].number], unfit="lacks the program"), self.mesh.now)
        self.has_news = True

    def end_fetch(self, ok):
        fetch = self._pending["fetches"].pop()
        self.node.fetched(fetch.bag, fetch.ticket, ok)
        self.has_news = True

    def writing_tasks(self):
        """Those that work in the shared directory. A task pauses when its lease ends, even if its agent is frozen."""
        for run, start in self.runs.items():
            is_paused = start.lease_until <= self.mesh.now
            if is_paused != (run in self._paused):
                self._paused ^= {run}
                self.say(f"{'pauses' if is_paused else 'resumes'} task {start.tasks[0].number}")
        starts = [start for run, start in self.runs.items() if run not in self._paused and self.shares]
        return [start.tasks[0].number for start in starts if needs_leases(start.spec) and not start.rank]

    def _perform(self, effect):
        match effect:
            case effects.Send():
                self.mesh.send(self, effect)
            case Close():
                self.mesh.close(self, effect.peer)
            case effects.Start():
                (task,) = effect.tasks
                self.runs[effect.run] = effect
                values = " and ".join(value.inline.decode() for value in task.parent_values)
                self.say(
                    f"starts task {task.number}" + f" with {values}" * bool(values) + " on a permit" * task.permitted
                )
            case effects.Renew() if effect.run in self.runs:
                self.runs[effect.run].lease_until = effect.until
            case effects.Stop():
                self._pending["stops"].append(effect)
            case effects.Fetch():
                self._pending["fetches"].append(effect)
            case effects.SwapMarker():
                self._pending["marker"].append(effect)
            case effects.FindPort():
                self.node.port_found(effect.gang, 1)
                self.has_news = True
            case effects.CheckDirectory():
                self.node.directory_checked(effect.bag, self.shares)
                self.has_news = True
            case _ if isinstance(effect, DISK_EFFECTS):
                self._pending["disk"].append(effect)

    def _complete(self, effect):
        node, ledger, now = self.node, self.ledger, self.mesh.now
        self.has_news = True
        match effect:
            case effects.Store():
                ledger.store(effect.bag, effect.entries)
                node.stored(effect.bag, effect.version)
            case effects.Erase():
                ledger.erase(effect.bag, effect.forgotten)
                self.say("forgets the bag" if effect.forgotten else "erases its copy")
            case effects.ReadTasks():
                node.tasks_read(effect.bag, ledger.read_tasks(effect.bag, effect.numbers))
            case effects.ReadValues():
                node.values_read(effect.bag, ledger.read_values(effect.bag, effect.numbers))
            case effects.ReadEntries():
                node.entries_read(effect.bag, effect.peer, ledger.read_entries(effect.bag, effect.after))
            case effects.Fetch():
                node.fetched(effect.bag, effect.ticket, True)
            case effects.Stop() if effect.run in self.runs:
                self.say(f"stops task {self.runs.pop(effect.run).tasks[0].number}")
                node.ran(effects.Ran(effect.run), now)
            case effects.SwapMarker() if self.shares:
                node.marker_swapped(effect, effects.MarkerNews(self.mesh.swap_marker(effect)), now)
            case effects.SwapMarker():
                node.marker_swapped(effect, effects.MarkerNews(trouble="not shared", is_unusable=True), now)

    def _tell_of_keeper(self):
        keeper = self.keeper
        term = keeper.keepership.term if keeper else 0
        if term != self._term:
            self._term = term
            self.say(f"keeps the bag in term {term}" if term else "no longer keeps the bag")
        for request in [it for it in self._unacknowledged if it[1] is keeper and keeper.is_safe(it[2])]:
            self._unacknowledged.remove(request)
            self.say(f"acknowledges the {request[0]}")
        for task in range(1, keeper.safe_state.total + 1) if keeper else ():
            state = keeper.safe_state.state_of(task)
            if state != self._shown.get(task, TASK_STATE_UNSPECIFIED):
                self._shown[task] = state
                ending = TaskState.Name(state).removeprefix("TASK_STATE_").lower() if state else "unfinished"
                self.say(f"shows task {task} as {ending}")
