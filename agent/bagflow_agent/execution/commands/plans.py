"""What is worked out once for a bag of commands, rather than for each task."""

import os
import re
import shutil

from bagflow_agent.execution.commands.lines import SHELL_WORDS, plain_arguments, split_redirections, watch_for
from bagflow_agent.execution.environment import bag_umask
from bagflow_agent.execution.launcher import make_setup
from bagflow_agent.execution.launching.messages import Job, ParsedLine
from bagflow_agent.execution.software.namesakes import program_paths
from bagflow_agent.execution.software.preparation import BagSoftware
from bagflow_common.environment.functions import function_variable
from bagflow_common.environment.surroundings import missing_locale
from bagflow_common.errors import BadInput
from bagflow_common.files.directories import Unfit, shared_directory
from bagflow_common.templates.command import Template
from bagflow_proto.v1.bag_pb2 import BagSpec, Command, Directory, Task

# A name without quotes, placeholders or expansions, which is neither assigned to nor defined as a function.
_FIRST_WORD = re.compile(rb"\s*([\w./+-]+)(?:[;|&\n]|$|[ \t]+(?![ \t(]))")
_PLAIN_PATH = re.compile(rb"[\w./+-]+")
_STRICT = b"set -euo pipefail; "
# If one of these is set, bash does more than start a line's program.
_START_UP_VARIABLES = frozenset([b"BASH_ENV", b"BASHOPTS", b"SHELLOPTS", b"EXECIGNORE"])


class CommandPlan:
    """Turns a bag's tasks into jobs for a shepherd, and knows in which kind of directory they run."""

    def __init__(self, spec: BagSpec, software: BagSoftware) -> None:
        """May block. Raises Unfit."""
        self.software = software
        self.next_start_at = 0.0  # in a bag with a delay
        is_moved = software.prefix != spec.software.prefix.path and _PLAIN_PATH.fullmatch(software.prefix)
        self._programs = program_paths(spec) if is_moved else None
        command = self._led_command(spec.command)
        try:
            self._template = Template(command)
        except BadInput as error:
            raise Unfit(str(error)) from error
        environment = software.environment
        if locale := missing_locale(environment, spec.surroundings):
            raise Unfit(
                f"it lacks the submitter's locale {locale}, so sort order and numbers would differ; "
                "install that locale there, or submit with --env LC_ALL=C.UTF-8"
            )
        bash = shutil.which("bash") if self._template.needs_shell else None
        # Where ssh started the agent, bash would otherwise read ~/.bashrc for every task.
        self._shell = [os.fsencode(bash), b"--norc"] if bash else [b"/bin/sh"] * self._template.needs_shell
        self._has_bash = bash is not None
        self._may_skip_shell = _START_UP_VARIABLES.isdisjoint(environment) and b"~" not in environment.get(
            b"PATH", b"~"
        )
        self._is_strict = command.strict and self._template.needs_shell
        self._values_are_lines = not command.words
        line = command.words[0] if len(command.words) == 1 else b""
        self._watch = watch_for(line, environment)
        self.setup = make_setup(environment, _first_word(line), bag_umask(spec))
        self.has_one_program = bool(self._shell) or self._template.program is not None
        wants_files = bool(command.outputs) or any(not file.implied for file in command.inputs)
        self.directory = None if wants_files else shared_directory(command.directory)
        is_submitters = command.directory.kind == Directory.KIND_SUBMITTERS and bool(command.directory.path)
        is_partial = self.directory is None or bool(software.lacked_sources)
        self.needs_mirror = is_submitters and is_partial and not wants_files

    def job(self, task: Task, slot: int, extras: dict[bytes, bytes]) -> Job:
        """Raises BadInput for values that cannot stand in the command."""
        if self._programs and self.software.has_namesake:
            task = Task(number=task.number, failures=task.failures, values=map(self._led, task.values))
        argv = self._shell + self._template.render(task.values, task.number, slot)
        variables = {b"BAGFLOW_TASK": b"%d" % task.number, b"BAGFLOW_ATTEMPT": b"%d" % (task.failures + 1), **extras}
        # Scripts that were written for GNU parallel read these.
        variables[b"PARALLEL_SEQ"], variables[b"PARALLEL_JOBSLOT"] = variables[b"BAGFLOW_TASK"], b"%d" % slot
        line = tuple(self._line(task, slot, argv[-1])) if self._has_bash else None
        if self._is_strict:
            argv[-1] = _STRICT + argv[-1]
        return argv, variables, line

    def words(self, task: Task, slot: int) -> bytes:
        """The task's command, with its values in place."""
        return self._template.display(task.values, task.number, slot)

    def _led_command(self, command: Command) -> Command:
        """A path to a program of the submitter's environment, such as `sys.executable`, is led to the replica.

        Past the first word it may be data, so there it is changed only if it would reach a namesake.
        """
        if not (self._programs and command.words):
            return command
        command = Command.FromString(command.SerializeToString())
        if self.software.has_namesake:
            command.words[:] = [self._led(word) for word in command.words]
        elif match := self._programs.match(command.words[0]):
            command.words[0] = self.software.prefix + command.words[0][match.end() :]
        return command

    def _led(self, text: bytes) -> bytes:
        return self._programs.sub(lambda _: self.software.prefix, text) if self._programs else text

    def _line(self, task: Task, slot: int, text: bytes) -> ParsedLine:
        environment = self.setup.environment
        if self._may_skip_shell and not self._watch:
            program, redirections = split_redirections(self._template.display(task.values, task.number, slot))
            plain = plain_arguments(program)
            if plain and function_variable(plain[0]) not in environment:
                return ParsedLine(plain, None, redirections)
        watch = watch_for(text, environment) if self._values_are_lines else self._watch
        return ParsedLine([], watch and tuple(watch))


def _first_word(line: bytes) -> bytes:
    """The program without which a shell line makes no sense; a line with `||` may have foreseen its absence."""
    match = _FIRST_WORD.match(line)
    return match[1] if match and match[1] not in SHELL_WORDS and b"||" not in line else b""
