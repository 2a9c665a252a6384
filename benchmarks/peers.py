"""Installs the systems that bagflow is compared with, and runs them where they can reach nothing.

Ray otherwise contacts cloud metadata addresses, and HyperQueue dials the host's name.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

PACKAGES = ["dask[distributed]", "hyperqueue", "numpy", "parsl", "ray"]
ENVIRONMENT = Path(__file__).resolve().parents[1] / ".cache" / "peers"


def python_with_peers():
    python, installed = ENVIRONMENT / "bin" / "python", ENVIRONMENT / "installed"
    if not installed.exists():
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES], check=True)
        installed.touch()
    return str(python)


def install_gnu_parallel():
    if not shutil.which("parallel"):
        subprocess.run([*(["sudo"] if os.geteuid() else []), "apt-get", "install", "-y", "parallel"], check=True)


def cut_off(argv):
    """`argv`, in namespaces that have nothing but loopback and that end with it."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    namespaces = ["unshare", *user, "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return [*namespaces, "sh", "-c", 'ip link set lo up && hostname localhost && "$@"; exit $?', "sh", *argv]
