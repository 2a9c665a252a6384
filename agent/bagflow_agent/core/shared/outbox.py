"""Gathers a step's effects, with one frame for each neighbour and lane."""

from bagflow_agent.core.effects import Effect, Send
from bagflow_agent.core.shared.tuning import Tuning
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.peer_pb2 import Frame, Letter


class Outbox:
    """Collects what the parts of a node ask and send during one step."""

    def __init__(self, my_id: int, tuning: Tuning) -> None:
        self.links: dict[int, AgentInfo] = {}
        self._my_id = my_id
        self._tuning = tuning
        self._effects: list[Effect] = []
        self._control: dict[int, Frame] = {}
        self._bulk: dict[int, Frame] = {}
        self._bulk_bytes: dict[int, int] = {}
        self._own_letters: list[Letter] = []

    def ask(self, effect: Effect) -> None:
        self._effects.append(effect)

    def control(self, peer: int) -> Frame:
        frame = self._control.get(peer)
        if frame is None:
            frame = self._control[peer] = Frame()
        return frame

    def bulk(self, peer: int, size_bytes: int) -> Frame:
        if self._bulk_bytes.get(peer, 0) > self._tuning.batch_bytes:
            self._effects.append(Send(peer, self._bulk.pop(peer), bulk=True))
            del self._bulk_bytes[peer]
        self._bulk_bytes[peer] = self._bulk_bytes.get(peer, 0) + size_bytes
        return self._bulk.setdefault(peer, Frame())

    def frame_for(self, peer: int, size_bytes: int) -> Frame:
        return self.control(peer) if size_bytes <= self._tuning.max_control_bytes else self.bulk(peer, size_bytes)

    def has_control(self, peer: int) -> bool:
        return peer in self._control

    def post(self, letter: Letter) -> None:
        """Pass a letter to the next agent on its path. Writers repeat letters that get lost."""
        path = list(letter.path)
        if path == [self._my_id]:
            self._own_letters.append(letter)
            return
        peer = path[path.index(self._my_id) + 1]
        if peer in self.links:
            # Syncs share one lane so that they stay in order.
            lane = self.bulk if letter.HasField("sync") else self.frame_for
            lane(peer, letter.ByteSize()).letters.append(letter)

    def take_own_letters(self) -> list[Letter]:
        letters, self._own_letters = self._own_letters, []
        return letters

    def unlink(self, peer: int) -> bool:
        """Returns whether there was a link. What was gathered for it must not go out on a later one."""
        for table in (self._control, self._bulk, self._bulk_bytes):
            table.pop(peer, None)
        return self.links.pop(peer, None) is not None

    def drain(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        for frames, bulk in ((self._control, False), (self._bulk, True)):
            if frames:
                effects += [Send(peer, frame, bulk) for peer, frame in frames.items() if peer in self.links]
                frames.clear()
        self._bulk_bytes.clear()
        return effects
