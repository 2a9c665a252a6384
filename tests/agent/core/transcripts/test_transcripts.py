"""Each file under `scripts/` retells one race, and fails if the rule that settles the race is removed.

To add one, write its commands, run it with REWRITE_TRANSCRIPTS=1 to fill in what happens, and read the result.
"""

import os
from pathlib import Path

import pytest

from agent.core.transcripts.script import play
from agent.core.transcripts.steps import StepsCommands, StepsMesh

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.mark.parametrize("name", sorted(str(path.relative_to(SCRIPTS)) for path in SCRIPTS.rglob("*.txt")))
def test_transcript(name):
    expected, actual = (SCRIPTS / name).read_text(), []
    try:
        for line in play(expected, StepsMesh, StepsCommands) if name.startswith("steps/") else play(expected):
            actual.append(line)
    finally:
        print("\n".join(actual))
    if os.environ.get("REWRITE_TRANSCRIPTS"):
        (SCRIPTS / name).write_text("\n".join([*actual, ""]))
    else:
        assert actual == expected.splitlines()
