"""Drives `Lineage` as an Executor does, on a model of a mesh whose calls are random and whose values get lost."""

import itertools
import random

import pytest

from bagflow_common.lineage import DONE, FAILED, SENT, Lineage, Node
from bagflow_common.parents import fingerprint
from bagflow_proto.v1.bag_pb2 import Blob, Data, RemoteBlob


def name_of(value):
    return value.inline or value.remote.blob.digest


class Model:
    def __init__(self, seed, **options):
        self.random = random.Random(seed)
        self.lineage = Lineage(**options)
        self.nodes, self.held, self.asked = [], [], []
        self.parents, self.makes_large = {}, {}
        self.runs = {}  # for each value: the call that made it, and the values that it saw
        self.copies = {}
        self.shown = {}
        self.copying = None
        self._names = (b"%d" % number for number in itertools.count())

    def submit(self, parents=None, is_large=None):
        if parents is None:
            parents = self.random.sample(self.held, min(len(self.held), self.random.randrange(3)))
        node = Node(self.random.choice("aab"), parents)
        self.parents[node] = parents
        self.makes_large[node] = self.random.random() < 0.6 if is_large is None else is_large
        self.nodes.append(node)
        self.held.append(node)
        self.lineage.add(node)
        return node

    def release(self, node=None):
        if unwanted := [node] if node else [each for each in self.held if each not in self.asked]:
            self.held.remove(node := self.random.choice(unwanted))
            self.lineage.release(node)

    def send(self):
        lineage = self.lineage
        while lineage.ready or lineage.followers:
            node = (lineage.ready or lineage.followers).pop()
            if lineage.is_ready(node) or lineage.can_follow(node):
                lineage.sent(node, [parent for parent in node.parents if parent.state is not DONE])

    def runnable(self):
        return [node for node in self.nodes if node.state is SENT and not node.unfinished_parents]

    def run(self):
        if not (runnable := self.runnable()):
            return
        node = self.random.choice(runnable)
        if any(parent.is_large and not self.copies[name_of(parent.value)] for parent in node.parents):
            self.notice_losses()
            self.lineage.recall(node)
            return
        assert self.lineage.agrees(node, fingerprint(parent.value for parent in node.after))
        name = next(self._names)
        self.runs[name] = node, [name_of(parent.value) for parent in node.parents]
        self.copies[name] = 1
        value = Data(remote=RemoteBlob(blob=Blob(digest=name))) if self.makes_large[node] else Data(inline=name)
        self.lineage.finish(node, value, self.random.choice([0, 0, 0, 6]))

    def cancel(self):
        if self.held and self.random.random() < 0.2:
            self.lineage.fail(self.random.choice(self.held), InterruptedError())

    def ask(self, node=None):
        if self.held:
            self.asked.append(node := node or self.random.choice(self.held))
            self.lineage.ask(node)

    def copy(self):
        if self.copying is None:
            if self.lineage.wants_copies:
                self.copying = [name_of(node.value) for node in self.lineage.begin_copying()]
            return
        names, self.copying = self.copying, None
        self.copies |= {name: 2 for name in names if self.copies[name]}
        stored = self.lineage.stored
        self.lineage.end_copying([stored[name] for name in names if name in stored and not self.copies[name]])

    def kill_agent(self):
        """A value with two copies survives, and gets its second one back before the next death."""
        self.copies |= {name: 0 for name, count in self.copies.items() if count == 1 and self.random.random() < 0.4}

    def notice_losses(self):
        lost = [node for name, node in self.lineage.stored.items() if not self.copies[name]]
        self.lineage.lose(lost)
        assert not any(node.is_stored for node in lost), "a value that cannot be computed again had no copy"

    def check(self):
        while self.lineage.freed:
            self.copies[name_of(self.lineage.freed.pop())] = 0
        self.lineage.check_invariants(self.nodes)
        for node in [node for node in self.asked if node.is_final or node.state is FAILED]:
            self.asked.remove(node)
            if node.state is DONE:
                self.show(node)

    def show(self, node):
        """All that the user sees must come from one run of each call."""
        unseen = [name_of(node.value)]
        while unseen:
            call, inputs = self.runs[name := unseen.pop()]
            if call not in self.shown:
                unseen += inputs
            assert self.shown.setdefault(call, name) == name

    def settle(self):
        self.check()
        while self.runnable() or self.lineage.ready or self.lineage.wants_copies or self.copying is not None:
            for step in (self.send, self.run, self.copy):
                step()
                self.check()


@pytest.mark.parametrize("first_seed", range(0, 300, 100))
def test_whatever_is_lost_the_user_sees_one_run_of_each_call(first_seed):
    for seed in range(first_seed, first_seed + 100):
        model = Model(seed, max_remembered_calls=seed % 10 + 1)
        steps = [model.submit, model.send, model.run, model.release, model.copy, model.ask, model.cancel]
        steps += [model.kill_agent, model.notice_losses, model.lineage.tick]
        for step in model.random.choices(steps, [5, 6, 12, 3, 3, 1, 1, 1, 1, 0.3], k=200):
            step()
            model.check()
        for node in model.held:
            model.ask(node)
        model.settle()
        assert not model.asked, f"seed {seed}"
        assert all(node.state is DONE or isinstance(node.error, InterruptedError) for node in model.nodes)
        while model.held:
            model.release()
        model.settle()
        assert not model.lineage.stored, f"seed {seed}"


def test_a_result_that_rests_on_another_value_of_its_parent_does_not_count():
    lineage, parent = Lineage(), Node("bag")
    child = Node("bag", [parent])
    lineage.sent(parent)
    lineage.add(child)
    assert lineage.followers == [child]
    lineage.sent(child, [parent])
    lineage.finish(parent, Data(inline=b"first"))
    assert lineage.agrees(child, fingerprint([Data(inline=b"first")]))
    assert not lineage.agrees(child, fingerprint([Data(inline=b"second")]))


def test_a_long_loop_remembers_few_calls_and_stores_few_values():
    model = Model(1, max_remembered_calls=20)
    last = model.submit([], is_large=True)
    for _ in range(200):
        last, previous = model.submit([last], is_large=True), last
        model.release(previous)
        model.settle()
        model.nodes = [node for node in model.nodes if node.children or node is last]
        assert len(model.nodes) <= 23
        assert len(model.lineage.stored) <= 2
