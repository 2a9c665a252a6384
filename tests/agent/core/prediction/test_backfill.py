from bagflow_agent.core.prediction.predictor import Guess
from bagflow_agent.core.resources.backfill import Running, Waiting, next_start, reserve
from bagflow_agent.core.resources.room import Demand, Room
from bagflow_common.needs import WHOLE_GPU

# Two of eight cores are free; four more will be in 90 s, and the rest in 990 s.
FREE = Room(2)
RUNNING = [Running(Room(2), 10, Guess(900, 1000)), Running(Room(4), 10, Guess(50, 100))]


def task(cores, seconds=None, priority=0):
    return Waiting(Demand(cores), seconds and Guess(seconds / 2, seconds), priority)


def test_the_reservation_is_the_earliest_time_with_room():
    assert reserve(Demand(5), FREE, RUNNING) == (90, Room(1))
    assert reserve(Demand(8), FREE, RUNNING) == (990, Room(0))
    on_the_gpu = Running(Room(1, gpus=(WHOLE_GPU,)), 30, None)
    assert reserve(Demand(1, gpus=1), FREE, [on_the_gpu]) == (30, Room(2, gpus=(0,)))


def test_only_what_ends_in_time_or_uses_spare_room_passes():
    assert next_start([task(2, 500), task(1, 1)], FREE, RUNNING, 0) == 0
    assert next_start([task(6), task(1, 91), task(1), task(3, 1)], FREE, RUNNING, 0) is None
    assert next_start([task(6), task(1, 91), task(2, 90)], FREE, RUNNING, 0) == 2
    assert next_start([task(5), task(2, 5000), task(1, 5000)], FREE, RUNNING, 0) == 2


def test_of_those_that_may_pass_the_most_urgent_and_then_the_shortest_does():
    assert next_start([task(6), task(1, 50), task(1, 5)], FREE, RUNNING, 0) == 2
    assert next_start([task(6), task(1, 50, priority=1), task(1, 5)], FREE, RUNNING, 0) == 1


def test_wrong_guesses_cannot_hold_a_wide_task_back_for_ever():
    assert next_start([task(6), task(1, 5)], FREE, RUNNING, blocked_s=20) == 1
    assert next_start([task(6), task(1, 5)], FREE, RUNNING, blocked_s=40) is None
