"""The links between scripted agents, and the clock. Nothing takes time, unless a script holds it back."""

import itertools
from collections import Counter, deque

from agent.core.transcripts.agent import ScriptedAgent
from bagflow_agent.core.lifecycle.stories import Stories
from bagflow_agent.sim.ledger import MemoryLedger
from bagflow_overlay.actions import Dial
from bagflow_proto.v1.peer_pb2 import Frame

LANES = ("control", "bulk")
RTT_S = 0.001
TIMER_S = 0.005


class ScriptedMesh:
    """Runs the agents until nothing more happens. Every step is checked, and what matters is noted in `events`."""

    agent_type = ScriptedAgent

    def __init__(self):
        self.now = 0.0
        self.agents = {}  # the living, by name
        self.events = []
        self.stories = Stories()
        self.held = set()  # the (sender, receiver, lane) that pass nothing on
        self.lost = set()  # the (sender, receiver, kind of message) that vanish
        self.traced = set()  # the kinds of message that are noted
        self._everyone = {}  # the last agent of each name
        self._numbers = itertools.count(1)
        self._lanes = {}  # the frames on their way from one agent to another; None closes the link
        self._marker = ""

    def say(self, text):
        self.events.append(text)

    def start(self, name, keeps_disk=True, **options):
        number, earlier = next(self._numbers), self._everyone.get(name)
        if earlier is not None:
            options = {"slots": earlier.slots, "shares": earlier.shares} | options
        ledger = earlier.ledger if earlier and keeps_disk else MemoryLedger(number)
        self.agents[name] = self._everyone[name] = self.agent_type(self, name, number, ledger, **options)

    def remove(self, agent, closes_links):
        """Frames that it has sent still arrive."""
        del self.agents[agent.name]
        for other in self.agents.values() if closes_links else ():
            self.close(agent, other.id)

    def link(self, one, other):
        for near, far in ((one, other), (other, one)):
            self._lanes.update({(near, far, lane): deque() for lane in LANES})
            near.node.link_up(far.info, Dial([], far.id) if near is one else None, RTT_S, self.now)
            near.has_news = True

    def unlink(self, one, other):
        for near, far in ((one, other), (other, one)):
            for lane in LANES:
                self._lanes.pop((near, far, lane), None)
            near.node.link_down(far.id, self.now)
            near.has_news = True

    def send(self, sender, send):
        for (near, far, lane), frames in self._lanes.items():
            if near is sender and far.id == send.peer and lane == LANES[send.bulk]:
                frames.append(Frame.FromString(send.frame.SerializeToString()))

    def close(self, sender, peer):
        for (near, far, lane), frames in self._lanes.items():
            if near is sender and far.id == peer and lane == "control":
                frames.append(None)

    def swap_marker(self, swap):
        if self._marker == swap.old:
            self._marker = swap.new
        return self._marker

    def settle(self):
        while any([self._deliver(), *(agent.work() for agent in self._awake())]):
            self._check_writers()
        self._check_writers()

    def wait(self, seconds):
        until = self.now + seconds
        while self.now < until:
            wake_at = min((agent.node.wake_at for agent in self._awake()), default=until)
            self.now = min(until, max(wake_at, self.now + TIMER_S))
            for agent in self._awake():
                agent.has_news |= agent.node.wake_at <= self.now
            self.settle()

    def _awake(self):
        return [agent for agent in self.agents.values() if not agent.is_frozen]

    def _deliver(self):
        has_delivered = False
        for (sender, receiver, lane), frames in self._lanes.items():
            while frames and receiver in self._awake() and (sender.name, receiver.name, lane) not in self.held:
                if (frame := frames.popleft()) is None:
                    receiver.node.link_down(sender.id, self.now)
                else:
                    receiver.node.receive(sender.id, self._filtered(sender.name, receiver.name, frame), self.now)
                has_delivered = receiver.has_news = True
        return has_delivered

    def _filtered(self, sender, receiver, frame):
        """A kind of message is a field of a frame, or of the reports and letters in it."""
        for message in (frame, *frame.reports, *frame.letters):
            for field, _ in message.ListFields():
                if (sender, receiver, field.name) in self.lost:
                    if message in frame.letters:
                        frame.letters.remove(message)
                    message.ClearField(field.name)
                elif field.name in self.traced:
                    self.say(f"{sender} -> {receiver}: {field.name}")
        return frame

    def _check_writers(self):
        writers = Counter(task for agent in self.agents.values() for task in agent.writing_tasks())
        clashing = [task for task, count in writers.items() if count > 1]
        assert not clashing, f"two runs of task {clashing[0]} write at once"
