"""The example MPI program, built with each MPI that Debian has."""

import os
import shutil
import subprocess
from pathlib import Path

from support.isolation import require

EXAMPLE = Path(__file__).parents[2] / "examples" / "mpi"
MPIS = ("mpich", "openmpi")


def use_mpi(name, directory):
    """Builds `pi` in the directory. Returns the options of `run` that make this MPI's `mpiexec` the tasks' own."""
    require(shutil.which(f"mpicc.{name}") and shutil.which(f"mpiexec.{name}"), f"{name} is not installed")
    subprocess.run([f"mpicc.{name}", "-o", directory / "pi", EXAMPLE / "pi.c"], check=True)
    (mpiexec := directory / name / "mpiexec").parent.mkdir()
    mpiexec.write_text(f'#!/bin/sh\nexec {shutil.which(f"mpiexec.{name}")} "$@"\n')
    mpiexec.chmod(0o755)
    settings = [f"PATH={mpiexec.parent}:{os.environ['PATH']}", "OMPI_ALLOW_RUN_AS_ROOT=1"]
    settings += ["OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"]
    return [word for setting in settings for word in ("--env", setting)]
