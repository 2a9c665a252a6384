"""The files for other systems that bagflow ships."""

import shutil
import subprocess
import sys
from pathlib import Path

from support.isolation import isolated, require

SCRIPTS = Path(__file__).parents[3] / "scripts"


def test_systemd_accepts_the_unit(tmp_path):
    require(shutil.which("systemd-analyze"), "systemd-analyze is not installed")
    unit = tmp_path / "bagflow.service"
    unit.write_text((SCRIPTS / unit.name).read_text().replace("/opt/bagflow/bin", str(Path(sys.executable).parent)))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr


@isolated(network=True)
def test_cloud_init_accepts_its_file():
    require(shutil.which("cloud-init"), "cloud-init is not installed")
    subprocess.run(["cloud-init", "schema", "--config-file", SCRIPTS / "cloud-init.yaml"], check=True)
