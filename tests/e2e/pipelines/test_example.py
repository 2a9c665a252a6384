"""The example of docs/pipelines.md, with no client, on agents that share no disk and of which one dies."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import bagflow
from support.harness import wait_until
from support.isolation import require, with_hidden

EXAMPLE = Path(__file__).parents[3] / "examples" / "pipeline"


def test_four_steps_end_after_the_client_has_gone(mesh):
    require(shutil.which("bwa") and shutil.which("samtools"), "bwa and samtools are not installed")
    keeper, copy, _ = mesh.start_many(3, slots=0, prefix=with_hidden(mesh.cwd, []))
    env = mesh.env | {"BAGFLOW_CONNECT": keeper.address}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    for script in ("make_reads.py", "align.sh"):
        subprocess.run([EXAMPLE / script], cwd=mesh.cwd, env=env, check=True, stdin=subprocess.DEVNULL)
    keeper.kill()
    mesh.start_many(2, slots=2, prefix=with_hidden(mesh.cwd, []))
    with bagflow.Client(copy.address, key_file=mesh.key_file) as client:
        wait_until(lambda: not any(bag.pending for bag in client.status()), "the steps to end")
    assert not (mesh.cwd / "all.bam").exists()
    mesh.run("wait", "merge")
    count = subprocess.run(["samtools", "view", "-c", "-F", "4", "all.bam"], cwd=mesh.cwd, capture_output=True)
    assert count.stdout == b"1200\n"
    assert (mesh.cwd / "ref.fa.bwt").exists()
