"""Which calls of a graph may be sent, which values must stay, and what to compute again when one is lost.

A small value comes to the client with its result. A large one is only *stored* on agents, and may be lost with them.
It is then computed again, and may come out differently, so all that was computed from it is computed again too.
Until that is ruled out a value is *provisional*, and the user is not shown it. To become *final*, a value takes its
ancestors along, and each large one that is still needed is copied first. A final call forgets its parents.

This module does no I/O, and no method recurses.

A lost value is computed again as a new task, and no success is undone, so logs still merge in any order. `status`
counts the old tasks as lost or skipped.
"""

import enum
from collections.abc import Iterable, Sequence
from typing import Generic, Self, TypeVar

from bagflow_common.parents import ALWAYS_FITTING_PARENTS, fingerprint
from bagflow_proto.v1.bag_pb2 import Data

# A value becomes final unasked if computing it again would take this long, or so many calls are kept only for that.
CHECKPOINT_FROM_S = 10.0
MAX_REMEMBERED_CALLS = 5000


class State(enum.Enum):
    """Where a call is. One that is computed again goes back to UNSENT."""

    UNSENT = enum.auto()
    SENT = enum.auto()
    DONE = enum.auto()
    FAILED = enum.auto()


UNSENT, SENT, DONE, FAILED = State


class Node:
    """One call, however often it is sent. Only its `Lineage` changes these attributes."""

    __slots__ = (
        "after",
        "bag",
        "children",
        "error",
        "is_asked_for",
        "is_at_client",
        "is_final",
        "is_held",
        "is_large",
        "is_root",
        "is_stored",
        "is_used",
        "may_follow",
        "parents",
        "redo_s",
        "state",
        "unfinished_children",
        "unfinished_parents",
        "value",
    )

    def __init__(self, bag: object, parents: Sequence[Self] = (), *, is_held: bool = True) -> None:
        self.bag = bag  # None for a value from outside
        self.parents = parents  # distinct
        self.children: dict[Self, None] = {}  # those that are unfinished or provisional
        self.state = UNSENT
        self.after: Sequence[Self] = ()  # the parents that were unfinished when it was sent, in the order of its task
        self.value: Data | None = None
        self.error: BaseException | None = None
        self.unfinished_parents = self.unfinished_children = 0
        self.redo_s = 0.0
        self.is_held = is_held  # by the user, who may yet ask for it or pass it on
        self.may_follow = True
        self.is_root = not parents
        self.is_used = False  # by a child that has ended
        self.is_large = self.is_stored = self.is_at_client = self.is_final = self.is_asked_for = False

    @property
    def is_needed(self) -> bool:
        return self.is_held or self.unfinished_children > 0

    @property
    def is_irreplaceable(self) -> bool:
        """Of a final call: whether its value has had an effect, or was made from values that are forgotten."""
        return self.is_used or self.is_at_client or not self.is_root


N = TypeVar("N", bound=Node)


class Lineage(Generic[N]):
    """An Executor's graph. The caller reports what happens, and empties the public lists to learn what to do."""

    def __init__(self, max_remembered_calls: int = MAX_REMEMBERED_CALLS) -> None:
        # By the time that these two are read they may be out of date, so `is_ready` and `can_follow` must agree.
        self.ready: list[N] = []
        self.followers: list[N] = []  # which may be sent at once, to wait on the mesh for their parents
        self.unblocked: list[N] = []  # followers on the mesh whose parents are now done
        self.recalled: list[N] = []  # their tasks no longer count
        self.failed: list[N] = []
        self.changed: list[N] = []  # values that are now final, or are to be computed again
        self.freed: list[Data] = []
        self.stored: dict[bytes, N] = {}  # by digest; only for reading
        self._max_remembered_calls = max_remembered_calls
        self._remembered: set[N] = set()  # provisional calls that nothing needs, but for computing their children again
        self._asked_for: dict[N, None] = {}  # those that wait for the next round of copies
        self._copying: dict[N, None] = {}  # all that this round will make final
        self._lingering: set[N] = set()

    def add(self, node: N) -> None:
        for parent in node.parents:
            if parent.error is not None:
                node.parents = ()
                self.fail(node, parent.error)
                return
        for parent in node.parents:
            parent.children[node] = None
            parent.unfinished_children += 1
            node.unfinished_parents += parent.state is not DONE
        self._offer(node)

    @staticmethod
    def is_ready(node: N) -> bool:
        return node.state is UNSENT and not node.unfinished_parents

    @staticmethod
    def can_follow(node: N) -> bool:
        """Whether it has unfinished parents, and all of those are on the mesh in its own bag."""
        if node.state is not UNSENT or not (node.unfinished_parents and node.may_follow):
            return False
        if len(node.parents) > ALWAYS_FITTING_PARENTS:
            return False
        for parent in reversed(node.parents):
            if parent.state is not DONE and (parent.state is not SENT or parent.bag is not node.bag):
                return False
        return True

    def sent(self, node: N, after: Sequence[N] = ()) -> None:
        node.state, node.after = SENT, after
        for child in node.children:
            if self.can_follow(child):
                self.followers.append(child)

    @staticmethod
    def agrees(node: N, parents_fingerprint: int) -> bool:
        """Whether a result rests on the values that count. Its parents must be done."""
        values = [parent.value for parent in node.after if parent.value is not None]
        return not node.after or fingerprint(values) == parents_fingerprint

    def finish(self, node: N, value: Data | None, seconds: float = 0.0) -> None:
        """Its parents must be done."""
        node.state, node.value, node.after = DONE, value, ()
        if value is not None and value.HasField("remote"):
            node.is_large = node.is_stored = True
            self.stored[value.remote.blob.digest] = node
        for child in node.children:
            child.unfinished_parents -= 1
            if not child.unfinished_parents and child.state is SENT:
                self.unblocked.append(child)
            elif not child.unfinished_parents or (child.state is UNSENT and child.bag is not node.bag):
                self._offer(child)
        parents, is_provisional, redo_s = node.parents, node.is_large, 0.0
        for parent in parents:
            parent.unfinished_children -= 1
            parent.is_used = True
            if not parent.is_final:
                is_provisional, redo_s = True, max(redo_s, parent.redo_s)
        if not is_provisional:
            self._make_final([node])
            return
        node.redo_s = redo_s + seconds
        is_crowded = len(self._remembered) >= self._max_remembered_calls and not all(p.is_final for p in parents)
        if node.is_asked_for or node.redo_s >= CHECKPOINT_FROM_S or is_crowded:
            self.ask(node)
        self._review([node, *parents])

    def fail(self, node: N, error: BaseException, *, has_run: bool = False) -> None:
        """Its unfinished descendants fail with it. An error that it raised pins down its parents' values."""
        if has_run:
            for parent in node.parents:
                parent.is_used = True
                self.ask(parent)
        failing = [node]
        bereft: list[N] = []
        while failing:
            if (node := failing.pop()).state in (DONE, FAILED):
                continue
            node.state, node.error, node.after = FAILED, error, ()
            self.failed.append(node)
            failing += node.children
            for parent in node.parents:
                parent.unfinished_children -= 1
            bereft += self._unlink(node)
        self._review(bereft)

    def recall(self, node: N) -> None:
        """Its task came to nothing that counts. It is sent again once its parents are done."""
        if node.state is SENT:
            node.may_follow = False
            self._take_back([node])

    def release(self, node: N) -> None:
        """The user has let go of it."""
        node.is_held = False
        self._review([node])

    def arrived(self, node: N) -> None:
        """The client has the large value, and so can replace it."""
        node.is_at_client = True

    def ask(self, node: N) -> None:
        """Make it final, as soon as it is done and the copies that this takes have been made."""
        if node.is_final or node.state is FAILED:
            return
        node.is_asked_for, node.redo_s = True, 0.0
        if node.state is DONE and node not in self._asked_for:
            if (members := self._closure([node], without_copies=True)) is None:
                self._asked_for[node] = None
            else:
                self._make_final(members)

    @property
    def wants_copies(self) -> bool:
        return bool(self._asked_for)

    def begin_copying(self) -> list[N]:
        """The values that must be copied. One round of copies is under way at a time."""
        asked_for, self._asked_for = self._asked_for, {}
        self._copying = self._closure(node for node in asked_for if node.state is DONE) or {}
        return [node for node in self._copying if node.is_stored and not node.is_at_client]

    def end_copying(self, lost: Sequence[N]) -> None:
        """All but the lost values have their copies."""
        self.lose(lost)
        members, self._copying = self._copying, {}
        self._make_final(members)

    def lose(self, nodes: Iterable[N]) -> None:
        """No agent has these values. A final one that is irreplaceable is left to `give_up`."""
        redone = [node for node in nodes if node.is_stored and not (node.is_final and node.is_irreplaceable)]
        taken_back: list[N] = []
        is_round_spoiled = False
        while redone:
            if (node := redone.pop()).state is SENT:
                taken_back.append(node)
            if node.state is not DONE:
                continue
            self._free(node)
            node.state, node.value = UNSENT, None
            node.is_large = node.is_at_client = node.is_final = False
            self._remembered.discard(node)
            is_round_spoiled |= node in self._copying
            self.changed.append(node)
            taken_back.append(node)
            for child in node.children:
                child.unfinished_parents += 1
                redone.append(child)
            for parent in node.parents:
                parent.unfinished_children += 1
                self._remembered.discard(parent)
                if parent.is_large and not (parent.is_stored or parent.is_final):
                    redone.append(parent)
        self._take_back(taken_back)
        if is_round_spoiled:
            members, self._copying = self._copying, {}
            self._asked_for.update(dict.fromkeys(node for node in members if node.is_asked_for))
            self._review(list(members))

    def give_up(self, node: N, error: BaseException) -> None:
        """Every copy of a final value is lost. Unless the client has it, what still needs it fails."""
        self._free(node)
        node.is_large = False
        if node.is_at_client:
            return
        node.state, node.error = FAILED, error
        self.failed.append(node)
        for child in list(node.children):
            self.fail(child, error)

    def tick(self) -> None:
        """Call it every few seconds. Checkpoints that nothing else needs give way to their children's values.

        A value that has waited unused since the last tick becomes final too, as it may wait for long.
        """
        lingering, self._lingering = self._lingering, set()
        for node in list(self.stored.values()):
            if node.is_final and not node.is_needed:
                for child in list(node.children):
                    self.ask(child)
            elif node in lingering and not node.children:
                self.ask(node)
            elif not (node.is_final or node.is_used or node.children):
                self._lingering.add(node)

    def check_invariants(self, nodes: Iterable[N]) -> None:
        for node in nodes:
            assert node.unfinished_children == sum(child.state in (UNSENT, SENT) for child in node.children)
            assert all(node in parent.children for parent in node.parents)
            assert not (node.is_final and node.parents)
            assert node.is_stored == (node.value is not None and node.value.remote.blob.digest in self.stored)
            if node.state is DONE:
                assert all(parent.state in (DONE, FAILED) for parent in node.parents)
                is_available = node.is_stored or not node.is_large
                assert is_available or not (node.is_needed or (node.is_final and node.children))
            elif node.state is not FAILED:
                assert node.unfinished_parents == sum(parent.state is not DONE for parent in node.parents)

    def _offer(self, node: N) -> None:
        if self.is_ready(node):
            self.ready.append(node)
        elif self.can_follow(node):
            self.followers.append(node)

    def _take_back(self, nodes: list[N]) -> None:
        """The tasks that wait on the mesh for these are taken back too."""
        for node in nodes:  # it grows meanwhile
            if node.state is SENT:
                node.state, node.after = UNSENT, ()
                self.recalled.append(node)
                nodes += (child for child in node.children if child.state is SENT)
        for node in nodes:
            if error := next((parent.error for parent in node.parents if parent.error is not None), None):
                self.fail(node, error)
            self._offer(node)

    def _closure(self, nodes: Iterable[N], without_copies: bool = False) -> dict[N, None] | None:
        """The provisional values that become final with these. None if that takes copies which are not allowed."""
        members: dict[N, None] = {}
        unseen = list(nodes)
        while unseen:
            if (node := unseen.pop()).is_final or node in members:
                continue
            if without_copies and node.is_stored and not node.is_at_client:
                return None
            members[node] = None
            unseen += node.parents
            if node.is_large and not node.is_stored:  # without it, its children can no longer be computed again
                unseen += node.children
        return members

    def _make_final(self, members: Iterable[N]) -> None:
        touched: list[N] = []
        for node in members:
            node.is_final = True
            if node.is_asked_for:
                self.changed.append(node)
            if node.is_stored:
                touched.append(node)
            self._remembered.discard(node)
            for parent in self._unlink(node):
                if parent.is_stored:
                    touched.append(parent)
        self._review(touched)

    def _unlink(self, node: N) -> Sequence[N]:
        parents, node.parents = node.parents, ()
        for parent in parents:
            del parent.children[node]
        return parents

    def _review(self, nodes: list[N]) -> None:
        """Frees the values, and forgets the calls, that nothing can need."""
        while nodes:
            node = nodes.pop()
            if node.state is not DONE or node.is_needed or node in self._copying:
                continue
            if node.is_final:
                if not node.children:
                    self._free(node)
                continue
            self._free(node)
            if node.children or node.is_asked_for:
                self._remembered.add(node)
            elif not node.is_used:  # it ran for what it does, so its parents' values have had an effect
                self.ask(node)
            else:
                self._remembered.discard(node)
                nodes += self._unlink(node)

    def _free(self, node: N) -> None:
        if node.is_stored and node.value is not None:
            node.is_stored = False
            del self.stored[node.value.remote.blob.digest]
            self.freed.append(node.value)
