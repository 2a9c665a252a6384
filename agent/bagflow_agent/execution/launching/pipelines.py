"""Learns from bash that a stage of a pipeline was killed or could not start, which its exit status hides.

`pipefail` would change what `grep x | wc -l` means, and adding to the line would show in bash's messages. So bash
reads a start-up file, whose DEBUG trap looks at PIPESTATUS before each command. It reports with a real-time signal
to the shepherd, since that needs no descriptor or file, and works from any subshell.
"""

import os
import signal

from bagflow_agent.execution.launching.memory_file import open_memory_file
from bagflow_agent.execution.launching.messages import PipelineWatch
from bagflow_agent.execution.launching.programs import NOT_EXECUTABLE, NOT_FOUND, Programs

_DESCRIPTOR = 3
# With POSIXLY_CORRECT set, bash reads no start-up file. Our file restores the user's values of both.
_DISPLACED_VARIABLES = (b"BASH_ENV", b"POSIXLY_CORRECT")
_FATAL_SIGNALS = sorted(
    signal.Signals[f"SIG{name}"]
    for names in ("HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2", "ALRM TERM XCPU XFSZ VTALRM PROF IO SYS")
    for name in names.split()
)
_STATUS_BY_REPORT = dict(
    enumerate([NOT_EXECUTABLE, NOT_FOUND, *(128 + number for number in _FATAL_SIGNALS)], signal.SIGRTMIN)
)
_REPORTS = b" ".join(b"[%d]=%d" % (status, report) for report, status in _STATUS_BY_REPORT.items())

# It takes PIPESTATUS and $_, which is passed only so that it keeps its value.
# A file that the line sources often looks for programs by trying them.
_CHECK = b"""\
_bagflow_check() {
  local _bagflow_status _bagflow_reports=(%(reports)b)
  for _bagflow_status in "${@:1:$#-1}"; do
    [[ ${_bagflow_reports[_bagflow_status]-} ]] || continue
    if ((_bagflow_status < 128)); then
      if ((%(tests_status)d)) && [[ -o pipefail || ${@:$#-1:1} != 0 ]]; then continue; fi
      if [[ -f ${BASH_SOURCE[1]-} && ${BASH_SOURCE[1]} != "$0" ]]; then continue; fi
    fi
    builtin kill -n "${_bagflow_reports[_bagflow_status]}" "$PPID" || :
  done
}
"""
# `case` changes neither $? nor $_, and closing standard error hides all this from `set -x`.
_ON_DEBUG = b'case ${PIPESTATUS[1]+${PIPESTATUS[@]}} in *1[2-5][0-9]*) _bagflow_check "${PIPESTATUS[@]}" "$_";; esac'
# EXIT and RETURN traps give the DEBUG trap a turn after the last pipeline. Every subshell starts without the former.
_ARM = b"""\
_bagflow_arm() { _bagflow_level=$BASH_SUBSHELL; builtin trap '{ :; } 2>&-' EXIT; }
"""
_ARM_SUBSHELL = b'((BASH_SUBSHELL == _bagflow_level)) || _bagflow_arm "$_"'


class PipelineWatcher:
    """Starts bash with the trap, and receives its reports."""

    def __init__(self) -> None:
        self._file = open_memory_file(b"watch")
        self._watch: PipelineWatch | None = None  # that the file is for
        self.broken_status = 0  # of the first stage that broke in the current task
        for report in _STATUS_BY_REPORT:
            signal.signal(report, self._hear)

    def set_up(self, environment: dict[bytes, bytes], descriptors: dict[int, int]) -> None:
        others = environment | {b"BASH_ENV": b"/proc/self/fd/%d" % _DESCRIPTOR}
        others.pop(b"POSIXLY_CORRECT", None)
        self._displaced = {name: environment[name] for name in _DISPLACED_VARIABLES if name in environment}
        self._programs = Programs(others, descriptors | {_DESCRIPTOR: self._file})
        self._watch = None

    def start(self, argv: list[bytes], variables: dict[bytes, bytes], watch: PipelineWatch) -> int:
        """Start bash, like `Programs.start`."""
        if watch != self._watch:
            os.ftruncate(self._file, os.pwrite(self._file, _start_up_file(watch, self._displaced), 0))
            self._watch = watch
        return self._programs.start(argv, variables)

    def _hear(self, report: int, _: object) -> None:
        self.broken_status = self.broken_status or _STATUS_BY_REPORT[report]


def _start_up_file(watch: PipelineWatch, displaced: dict[bytes, bytes]) -> bytes:
    lines = [b"_bagflow_last=$_; exec %d<&-; unset BASH_ENV" % _DESCRIPTOR]
    lines += [b"export %b='%b'" % (name, value.replace(b"'", b"'\\''")) for name, value in displaced.items()]
    if users_file := b"POSIXLY_CORRECT" not in displaced and displaced.get(b"BASH_ENV"):
        # Bash expands the name as if it stood in double quotes, and ignores a missing file.
        name = b'"%b"' % users_file.replace(b'"', b'\\"')
        lines.append(b"if [[ -e %b ]]; then . %b; fi" % (name, name))
    lines.append(_CHECK % {b"reports": _REPORTS, b"tests_status": watch.tests_status} + _ARM)
    if watch.at_exit:
        lines.append(b"[[ $(trap -p EXIT) ]] || _bagflow_arm" if users_file else b"_bagflow_arm")
    if watch.in_subshells:
        lines.append(b"_bagflow_level=0; set -T; trap '{ :; } 2>&-' RETURN")
    action = _ON_DEBUG + b"; " + _ARM_SUBSHELL if watch.at_subshell_exit else _ON_DEBUG
    lines.append(b"trap '{ %b; } 2>&-' DEBUG" % action)
    lines.append(b': "$_bagflow_last"')
    return b"\n".join(lines) + b"\n"
