import csv
import subprocess
import sys
from pathlib import Path

import pytest

EXPERIMENT = Path(__file__).parents[2] / "scripts" / "experiment.py"


@pytest.mark.parametrize(("on", "overlays"), [("emulated", ["centralized", "random"]), ("hosts", ["decentralized"])])
def test_the_comparison_runs_simulated_and_on_real_agents(tmp_path, on, overlays):
    (tmp_path / "rtt.csv").write_text(",a,b\na,0.5,20\nb,20,0.5\n")
    (tmp_path / "agents.csv").write_text("name,site,slots,speed,address\nnear,a,1,1,127.0.0.1\nfar,b,1,1,127.0.0.1\n")
    (tmp_path / "bag.csv").write_text("task,seconds\n1,0.05\n2,0.05\n")
    options = ["--on", "sim", on, "--shell", "env HOST={name} sh -c", "--rounds", "1", "--settle", "0"]
    subprocess.run(
        [sys.executable, EXPERIMENT, tmp_path, tmp_path / "out", *options, "--overlays", *overlays], check=True
    )
    runs = list(csv.DictReader((tmp_path / "out" / "runs.csv").read_text().splitlines()))
    assert len({(run["on"], run["overlay"], run["rule"]) for run in runs}) == 2 * len(overlays) * 3
    assert all(float(run["makespan_s"]) >= 0.05 and 0 < float(run["utilization"]) <= 1 for run in runs)
    assert (tmp_path / "out" / "makespan.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "out" / "utilization.png").exists()
