import shutil
import subprocess
from pathlib import Path

from support.harness import PATIENCE_S


def test_snakemakes_kit_for_executors_passes_on_an_agent_that_lacks_snakemake(user):
    folder = user.new_folder()
    shutil.copy(Path(__file__).with_name("kit.py"), folder)
    done = subprocess.run(
        [user.environment.python, "-m", "pytest", "-q", "--basetemp=runs", "kit.py"],
        cwd=folder,
        env=user.mesh.env | {"BAGFLOW_CONNECT": user.mesh.address},
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE_S,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 passed" in done.stdout
