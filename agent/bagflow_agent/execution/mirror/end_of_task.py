"""How a shepherd or worker that runs many tasks tells its mirror where one ends."""

import os

END_OF_TASK = b"/.bagflow-end-of-task"


def end_task() -> None:
    """Returns once the mirror has noted what the call changed."""
    os.access(END_OF_TASK, os.F_OK)
