"""Shows that the fault simulator's checks can fail."""

from bagflow_agent.sim.faults.promises import Violation


def is_caught(kind, complaint, first_seed=1):
    """Whether some seed of this kind of trial ends in a violation with this complaint."""
    for seed in range(first_seed, first_seed + 300):
        try:
            kind(seed).run()
        except Violation as violation:
            if complaint in str(violation):
                return True
    return False
