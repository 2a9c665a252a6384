"""A client that is killed while it applies changes loses nothing, and the next one finishes the job."""

import subprocess
import sys
from pathlib import Path


def test_a_client_is_killed_at_every_step(tmp_path, state):
    command = [sys.executable, "-m", "client.results.killing", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(done.stdout) > 50
