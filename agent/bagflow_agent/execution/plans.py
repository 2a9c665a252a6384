"""What is worked out once for a bag of commands, rather than for each task."""

import os
import re
import shutil

from bagflow_agent.errors import BadInput
from bagflow_agent.execution.directories import Unfit, shared_directory
from bagflow_agent.execution.environment import bag_environment
from bagflow_agent.execution.launcher import make_setup
from bagflow_agent.execution.launching.messages import Job
from bagflow_agent.execution.template import Template
from bagflow_proto.v1.bag_pb2 import BagSpec, Directory, Task

# A name without quotes, placeholders or expansions, which is neither assigned to nor defined as a function.
_FIRST_WORD = re.compile(rb"\s*([\w./+-]+)(?:[;|&\n]|$|[ \t]+(?![ \t(]))")


class Plan:
    def __init__(self, spec: BagSpec, agent_name: str) -> None:
        """It may block, and raises Unfit."""
        command = spec.command
        try:
            self._template = Template(command)
        except BadInput as error:
            raise Unfit(str(error)) from error
        self._shell = _shell() if self._template.needs_shell else []
        first_word = _first_word(command.words[0]) if len(command.words) == 1 else b""
        self.setup = make_setup(bag_environment(spec, agent_name), first_word)
        self.has_one_program = bool(self._shell) or self._template.program is not None
        wants_files = bool(command.outputs) or any(not file.implied for file in command.inputs)
        self.directory = None if wants_files else shared_directory(command.directory)
        # The user expects the submitter's directory, and is told that the task ran elsewhere.
        self.is_away = (
            self.directory is None and not wants_files and command.directory.kind == Directory.KIND_SUBMITTERS
        )

    def job(self, task: Task, slot: int, extras: dict[bytes, bytes]) -> Job:
        """Raises BadInput for values that cannot stand in the command."""
        argv = self._shell + self._template.render(task.values, task.number, slot)
        return argv, {b"BAGFLOW_TASK": b"%d" % task.number, b"BAGFLOW_ATTEMPT": b"%d" % (task.failures + 1), **extras}


def _shell() -> list[bytes]:
    bash = shutil.which("bash")
    # Where ssh started the agent, bash would otherwise read ~/.bashrc for every task.
    return [os.fsencode(bash), b"--norc"] if bash else [b"/bin/sh"]


def _first_word(line: bytes) -> bytes:
    """The program without which a shell line makes no sense; a line with `||` may have foreseen its absence."""
    match = _FIRST_WORD.match(line)
    return match[1] if match and b"||" not in line else b""
