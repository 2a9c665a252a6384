"""A parameter sweep: how hard should a damped spring be damped to settle soonest?

Run it as it is for a temporary local agent, or with BAGFLOW_CONNECT=HOST:PORT for a mesh.
"""

import itertools
from dataclasses import dataclass

import bagflow

STEP_S = 0.001


@dataclass
class Spring:
    stiffness: float
    damping: float


def settling_time_s(spring: Spring) -> float:
    """When the spring, released from 1, is last further than 0.02 from rest."""
    position, velocity, last_outside_s = 1.0, 0.0, 0.0
    for step in range(30_000):
        velocity -= (spring.stiffness * position + spring.damping * velocity) * STEP_S
        position += velocity * STEP_S
        if abs(position) > 0.02:
            last_outside_s = step * STEP_S
    return last_outside_s


springs = list(itertools.starmap(Spring, itertools.product([1, 4, 16], [1, 2, 4, 8])))
with bagflow.Executor() as pool:
    times_s = list(pool.map(settling_time_s, springs))

for spring, time_s in zip(springs, times_s, strict=True):
    print(f"{spring} settles in {time_s:.2f} s")
print("best:", springs[times_s.index(min(times_s))])
