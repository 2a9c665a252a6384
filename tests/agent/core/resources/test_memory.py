"""What an agent makes of the memory that tasks were seen to use, and of the kernel's kills."""

from types import SimpleNamespace

import pytest

from agent.core.holder import BAG, PEER, Holder
from bagflow_agent.core.effects import Ran
from bagflow_agent.core.resources.room import Demand
from bagflow_agent.core.resources.slots import Slots
from bagflow_proto.limits import GIB
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED, Needs, Result


class Machine:
    """An agent with eight slots and 16 GiB."""

    def __init__(self, tasks, **options):
        self.holder = Holder(slots=8, memory_bytes=16 * GIB, **options)
        self.holder.release(*range(1, tasks + 1))
        self.running = self.holder.take()

    def end(self, size_bytes=0, is_killed=False, task=None):
        start = next(start for start in self.running if task in (None, start.tasks[0].number))
        self.running.remove(start)
        number, state = start.tasks[0].number, TASK_STATE_FAILED if is_killed else TASK_STATE_SUCCEEDED
        result = Result(task=number, state=state, seconds=1, memory_bytes=size_bytes, is_out_of_memory=is_killed)
        self.holder.workload.ran(Ran(start.run, [result], out_of_memory=[number] * is_killed))
        self.holder.step()
        self.running += self.holder.take()

    def result_of(self, task):
        return next(result for result in self.holder.results() if result.task == task)


def test_later_tasks_reserve_what_was_seen_until_they_are_small_again():
    machine = Machine(200, needs=Needs(memory_bytes=GIB))
    assert len(machine.running) == 8
    for _ in range(10):
        machine.end(4 * GIB)
    assert len(machine.running) == machine.holder.workload.shares()[BAG].fit_in_memory == 3
    for _ in range(40):
        machine.end()
    assert len(machine.running) == 8


@pytest.mark.parametrize("small_bytes", [0, GIB])
@pytest.mark.parametrize("earlier", [0, 31])
def test_one_giant_does_not_make_a_bag_serial_nor_an_agent_unfit(earlier, small_bytes):
    machine = Machine(200)
    for size_bytes in [small_bytes] * earlier + [15 * GIB] + [small_bytes] * 2:
        machine.end(size_bytes)
    assert len(machine.running) == 8
    for _ in range(12):
        machine.end(20 * GIB)
    assert len(machine.running) == 1


def test_a_killed_task_runs_again_beside_fewer_then_alone_and_then_fails():
    machine, company = Machine(30), []
    for _ in range(3):
        while all(start.tasks[0].number != 1 for start in machine.running):
            machine.end()
        company.append(len(machine.running))
        machine.end(16 * GIB, is_killed=True, task=1)
    assert company == [8, 5, 1]
    result = machine.result_of(1)
    assert (result.state, result.attempt, result.starts) == (TASK_STATE_FAILED, 1, 3)
    assert len(machine.running) == 8


def test_a_task_that_outgrows_its_agent_moves_to_a_larger_one():
    machine = Machine(1)
    larger = AgentInfo(id=PEER, slots=1, speed=1, memory_bytes=64 * GIB)
    machine.holder.context.overlay.neighbours[PEER] = SimpleNamespace(info=larger, rtt_s=0.01)
    machine.end(is_killed=True)
    assert not machine.running
    assert [task.number for frame in machine.holder.frames() for it in frame.handovers for task in it.tasks] == [1]


def test_at_most_once_reruns_nothing():
    machine = Machine(1, at_most_once=True)
    machine.end(is_killed=True)
    assert not machine.running and machine.result_of(1).state == TASK_STATE_FAILED


def test_a_guess_cannot_keep_out_the_call_for_which_all_others_wait():
    slots, large = Slots(AgentInfo(slots=2, memory_bytes=4 * GIB)), Demand(1).with_guess(3 * GIB)
    slots.take(large)
    assert not slots.admits(large)
    slots.lend(1)
    assert slots.admits(large) and slots.admits(Demand(1, 4 * GIB))
    slots.take(large)
    assert not slots.admits(large)
