"""Decides which changes to the environment variables can change a saved call's result."""

import hashlib
from collections.abc import Iterable, Mapping

from bagflow.executor.resuming.identity.packages import Packages
from bagflow_common.call_usage import ALL_VARIABLES
from bagflow_common.calls.surroundings import describes_machine

# These differ from one terminal, login or job to the next.
_SESSION_NAMES = frozenset(
    {"_", "COLORTERM", "COLUMNS", "LINES", "LS_COLORS", "PYTHONHASHSEED", "SHLVL", "STY", "WINDOW", "WINDOWID"}
    | {"GPG_TTY", "INVOCATION_ID", "JOURNAL_STREAM", "PS1", "SESSION_MANAGER", "SYSTEMD_EXEC_PID", "XAUTHORITY"}
)
_SESSION_PREFIXES = ("GNOME_", "ITERM_", "JPY_", "KITTY_", "KONSOLE_", "TERM", "TMUX", "VSCODE_", "WSL_", "WT_")
# These describe a machine or a job, but also choose what a child process runs.
_CHOOSING_NAMES = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "LSB_JOBINDEX")


def digest_variables(worker: int, environment: Mapping[str, str]) -> dict[str, str]:
    """The values themselves are never stored."""
    return {
        name: hashlib.sha256(ascii((worker, name, value)).encode()).hexdigest()[:16]
        for name, value in environment.items()
    }


def changed_variables(worker: int, digests: Mapping[str, str], environment: Mapping[str, str]) -> list[str]:
    return sorted({name for name, _ in digests.items() ^ digest_variables(worker, environment).items()})


def counts(variable: str, read: Mapping[str, bool], packages: Packages, imported: Iterable[str]) -> bool:
    """Whether a worker may have used the variable. `read` is as `Usage.variables`, and `imported` are packages."""
    if read.get(variable) or (ALL_VARIABLES in read and variable in _CHOOSING_NAMES):
        return True
    if variable in _SESSION_NAMES or variable.startswith(_SESSION_PREFIXES) or describes_machine(variable):
        return False
    return variable in read or ALL_VARIABLES in read or any(packages.has_word(each, variable) for each in imported)
