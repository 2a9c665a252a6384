"""The three phases of a bag, as one agent sees them."""

from enum import StrEnum

# A guess: with this few queued tasks for each slot, one task on a slow agent can decide the makespan.
ENDGAME_ROUNDS = 2


class Phase(StrEnum):
    """No run time is known in the flood, and few tasks are left in the endgame."""

    FLOOD = "flood"
    STEADY = "steady"
    ENDGAME = "endgame"


def phase_of(run_time_known: bool, waiting: int, slots: int) -> Phase:
    if not run_time_known:
        return Phase.FLOOD
    return Phase.STEADY if waiting > ENDGAME_ROUNDS * slots else Phase.ENDGAME
