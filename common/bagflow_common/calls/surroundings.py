"""Makes a worker look like a child of the client's process, as far as its machine allows."""

import os
import pickle
import site
import socket
import sys
import time
from collections.abc import Collection

from bagflow_common.calls import settings
from bagflow_common.calls.loading import functions
from bagflow_common.calls.shipped import ShippedFinder
from bagflow_common.software.variables import take_prepared

# The agent decides these for its tasks.
_AGENTS_VARIABLES = ("BAGFLOW_BAG", "BAGFLOW_AGENT", "BAGFLOW_TASK", "BAGFLOW_ATTEMPT")
# These describe one machine, login or installation, and would mislead a program on another.
_MACHINE_NAMES = frozenset(
    {"DISPLAY", "HOME", "HOST", "HOSTNAME", "LANG", "LOGNAME", "OLDPWD", "PWD", "SHELL", "TEMP", "TMP", "TMPDIR"}
    | {"USER", "VIRTUAL_ENV", "PYTHONHOME", "KRB5CCNAME", "SSL_CERT_DIR", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"}
    | {"PATH", "PYTHONPATH", "MANPATH", "CPATH", "LIBRARY_PATH", "PKG_CONFIG_PATH", "MODULEPATH"}
    | {"CUDA_HOME", "JAVA_HOME", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"}
)
_MACHINE_PREFIXES = (
    *("BAGFLOW_", "CONDA_", "DBUS_", "DYLD_", "LC_", "LD_", "SSH_", "XDG_"),
    *("LSB_", "PBS_", "SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_", "OMPI_COMM_WORLD_"),
)


def is_installed(path: str) -> bool:
    """Whether a path belongs to this Python's standard library or installed packages."""
    homes = [os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages()]
    return any((path + os.sep).startswith(home + os.sep) for home in homes)


def describes_machine(variable: str) -> bool:
    return variable.upper() in _MACHINE_NAMES or variable.startswith(_MACHINE_PREFIXES)


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def describe(
    top_modules: Collection[str], imported: Collection[str], initializer: bytes, variables: dict[str, str]
) -> dict[str, object]:
    """This process's surroundings, whose pickle is for `adopt`. `initializer` is a packed call."""
    from bagflow_common.environment.gpus import GPU_VARIABLES  # workers are spared what it imports

    path, left_out = search_path(), {"", *_AGENTS_VARIABLES, *GPU_VARIABLES}
    return {
        "host": os.uname().nodename,
        "prefix": sys.prefix,
        "path": path,
        "own_path": [entry for entry in path if not is_installed(entry)],
        "argv": sys.argv[:],
        "environment": {name: value for name, value in os.environ.items() if name not in left_out} | variables,
        "settings": settings.describe(),
        "top_modules": sorted(top_modules),
        "imported": sorted(imported),
        "initializer": initializer,
    }


def adopt(described: bytes, root: str, module_channel: socket.socket) -> tuple[settings.Settings, bytes]:
    """Returns what may fail or take long, and so is left to the first call: the settings and the initializer.

    `root` goes before the paths of the user's code, in a mirror that cannot show them as they are.
    """
    client, prepared = pickle.loads(described), take_prepared()
    same_host = client["host"] == os.uname().nodename
    # The compiled modules of another installation may not load here.
    path = client["path" if same_host and client["prefix"] == sys.prefix else "own_path"]
    path = [entry for entry in path if entry not in prepared.paths]
    path = [entry if entry in sys.path or entry not in client["own_path"] else root + entry for entry in path]
    functions.mirror_root = root
    sys.path[:] = dict.fromkeys([*path, *sys.path])
    sys.argv[:] = client["argv"]
    os.environ.pop("PYTHONHASHSEED", None)  # it has done its work, and the client may not have it
    for name, value in client["environment"].items():
        if (same_host or not describes_machine(name)) and name not in prepared.variables:
            os.environ[name] = value
    time.tzset()
    ShippedFinder(frozenset(client["top_modules"]), frozenset(client["imported"]), root, module_channel).install()
    return client["settings"], client["initializer"]
