"""A bag as its user described it, checked and turned into a spec and tasks. Nothing here talks to a mesh."""

import logging
import marshal
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Unpack

from bagflow.connecting.jobs import count_jobs
from bagflow.errors import InputError, as_input_error
from bagflow.planning.batching import arrange
from bagflow.planning.disk_map import DiskMap
from bagflow.planning.functions import describe_functions
from bagflow.planning.inputs import InputFiles, inner_path, mark_directory, own_outputs, walk
from bagflow.planning.options import (
    CommandLine,
    Options,
    PathName,
    check_text,
    new_spec,
    path_templates,
    paths,
    source_options,
    whole_number,
)
from bagflow.planning.parents import FoundParent
from bagflow.planning.piping.blocks import blocks_for
from bagflow.planning.shell_words import as_arguments, stray_operator
from bagflow.planning.values import Values, from_keywords
from bagflow.transport.uploads import Upload
from bagflow_common.errors import BadInput
from bagflow_common.failure_limit import failure_limit
from bagflow_common.files.directories import directory_fingerprint
from bagflow_common.software.description import active_software
from bagflow_common.templates.command import Template, has_placeholder, render_paths
from bagflow_common.templates.fields import refuse_foreign_placeholders
from bagflow_common.templates.patterns import render_patterns
from bagflow_proto.limits import MAX_SPEC_BYTES, MAX_TASK_BYTES
from bagflow_proto.v1.bag_pb2 import Command, Directory, File, Task

_TOO_MANY_FILES = "pack many small inputs into one archive"
_GNU_WORKDIR = re.compile(rb"\A\.\.\.\Z|\{[-0-9/.#%]*\}")

_log = logging.getLogger("bagflow")


def plan_bag(
    command: CommandLine, values: Iterable[object] | None, options: Options, slots: int | None = None
) -> "BagPlan":
    """Check the arguments of `Client.submit`. It reads files, and so may block. Raises InputError.

    `slots` are those of all agents, if they are known.
    """
    given = [command] if isinstance(command, str | bytes | os.PathLike) else command or ()
    words = [os.fsencode(str(word) if isinstance(word, int | float) else word) for word in given]
    sources = source_options(options)
    if not words and values is None and not sources.names_sources:
        raise InputError("there is nothing to run; give a command, or shell lines as the values")
    if (jobs := options.get("jobs")) is not None:
        if options.get("max_running") is not None:
            raise InputError("-j and --max-running both limit how many tasks run at once; give only one")
        options = {**options, "max_running": count_jobs(jobs, slots)}
    if options.get("quote"):
        words = as_arguments(words)
    elif operator := stray_operator(words):
        _log.warning(
            f"`{operator.decode()}` is passed to the program as an argument, since several words run without a "
            "shell; to use a shell, give the whole command as one string"
        )
    templates = [*words, *path_templates(options)]
    with as_input_error():
        blocks = blocks_for(words, values, options)
        rows = blocks or from_keywords(templates, values, sources)
        if options.get("once") and rows.columns:
            raise InputError("once=True makes one task with no values, so it cannot go with values")
        for column in rows.columns:
            check_text("the column", column)
        at_once = whole_number("--max-running", options.get("max_running"), least=1) or slots or count_jobs("100%")
        parsed, rows = (blocks.command, rows) if blocks else arrange(words, rows, options, at_once)
        refuse_foreign_placeholders(templates, parsed)
    plan = BagPlan(parsed, rows, options)
    for warning in plan.template.warnings:
        _log.warning(warning)
    return plan


def shell_lines(
    command: CommandLine, values: Iterable[object] | None = None, **options: Unpack[Options]
) -> Iterator[bytes]:
    """Check the arguments of `Client.submit`, and give every task's command as a shell line. It needs no mesh."""
    plan = plan_bag(command, values, options)
    return (plan.template.display(row, number, 1) for number, row, _ in plan.checked_rows())


class BagPlan:
    """A bag's spec and tasks, ready to send. Whatever can be known to be wrong raises InputError at once."""

    def __init__(self, command: Command, values: Values, options: Options) -> None:
        self.values = values
        self.spec = new_spec(options)
        # A percentage then applies from the start, and not only once the last task has been sent.
        self.spec.max_fails = failure_limit(self.spec, values.count or 0, values.count is not None) or 0
        if self.spec.name:
            self.spec.surroundings.functions.extend(describe_functions())
        if software := active_software():
            self.spec.software.CopyFrom(software)
        self.uploads: list[Upload] = []  # the files that the spec names
        self.program: File | None = None  # a program with a relative path, if the bag is named or private
        self.parents: Sequence[FoundParent] = ()
        self._inputs = InputFiles(may_lack=bool(options.get("after") or options.get("after_each")))
        self._is_checked = False
        self._remembered: DiskMap | None = None
        inputs, outputs = paths(options.get("input")), paths(options.get("output"))
        if any(b"\0" in text for text in (*command.words, *inputs, *outputs)):
            raise InputError("the command or a path has a NUL byte, which no argument can hold")
        self.command = self.spec.command
        self.command.MergeFrom(command)
        self.command.MergeFrom(
            Command(
                directory=_directory(options.get("workdir"), has_files=bool(inputs or outputs)),
                outputs=map(mark_directory, outputs),
            )
        )
        with as_input_error():
            self.template = Template(self.command)
            self._own_inputs = [path for path in inputs if has_placeholder(path, command)]
            shared = [path for path in inputs if path not in self._own_inputs]
            shared = [render_paths(path, command, [b""] * len(values.columns), 1)[0] for path in shared]
        if values.count is not None and (self._own_inputs or outputs or self._may_do_arithmetic()):
            for _, _, own_inputs in self.checked_rows():
                for path in own_inputs:
                    all(walk(path, self._inputs.may_lack))
            self._is_checked = True
        self._shared_inputs = [inner_path("--input", path) for path in shared]
        if self._inputs.may_lack:
            self.spec.inheritance.inputs.extend(inputs)
        self.read_shared_files()

    def read_shared_files(self) -> None:
        """Describe the inputs of all tasks, and the program, as they are now. It blocks, and raises InputError."""
        files, self.uploads = self._inputs.collect(self._shared_inputs)
        self.command.ClearField("inputs")
        self.command.ClearField("program")
        self.command.inputs.extend(files)
        self._add_program()
        if self.spec.ByteSize() > MAX_SPEC_BYTES:
            raise InputError(
                f"the command, its --env and the names of its {len(files):,} shared inputs are over the limit of "
                f"{MAX_SPEC_BYTES:,} bytes; {_TOO_MANY_FILES}"
            )

    def follow(self, parents: Sequence[FoundParent]) -> None:
        """Make the bag come after these."""
        self.parents = parents
        self.spec.after.extend(found.parent for found in parents)
        if self.values.count is not None:
            self.check_size(self.values.count, is_all=True)

    def check_size(self, count: int, *, is_all: bool) -> None:
        """Whether a bag with so many tasks, so far or in all, can wait for its parents task by task."""
        for found in self.parents:
            found.check_size(count, is_all=is_all)

    def checked_rows(self) -> Iterator[tuple[int, tuple[bytes, ...], list[bytes]]]:
        """Each task's number, values and own inputs. It may block, and may raise InputError midway."""
        reserved = DiskMap() if self.command.outputs and not self._is_checked else None
        with as_input_error():
            for number, row in enumerate(self.values, 1):
                try:
                    self.template.check(row)
                    patterns = render_patterns(self._own_inputs, self.command, row, number)
                    own = [inner_path("--input", pattern) for pattern in patterns]
                    outputs = own_outputs(self.command, row, number) if reserved else ()
                except (BadInput, InputError) as error:
                    raise InputError(f"task {number}: {error}") from None
                if reserved:
                    _reserve_outputs(reserved, outputs, number)
                yield number, row, own

    def tasks(self) -> Iterator[tuple[Task, Sequence[Upload]]]:
        """The tasks, with the files that each names. Iterate once."""
        for number, row, own_inputs in self.checked_rows():
            if self._remembered:
                self._remembered.put(number, marshal.dumps(row))
            if not own_inputs:
                yield Task(number=number, values=row), ()
                continue
            files, uploads = self._inputs.collect(own_inputs, of_one_task=True)
            task = Task(number=number, values=row, inputs=files)
            if task.ByteSize() > MAX_TASK_BYTES:
                raise InputError(f"task {number} has too many input files ({len(files):,}); {_TOO_MANY_FILES}")
            yield task, uploads

    def remember_values(self) -> None:
        """Results come without their values. Call this before `tasks` to have `values_of` supply them."""
        self._remembered = DiskMap()

    def values_of(self, number: int) -> Sequence[bytes]:
        packed = self._remembered and self._remembered.get(number)
        return marshal.loads(packed) if packed else ()

    def _may_do_arithmetic(self) -> bool:
        """Only in a shell's arithmetic can a value be wrong, so other bags need no pass over their values."""
        words = self.command.words
        return len(words) == 1 and any(sign in words[0] for sign in (b"((", b"[", b"${", b"let", b"-i"))

    def _add_program(self) -> None:
        """A program that is missing here is left for the agents to find, or to report."""
        program, directory = self.template.program, self.command.directory
        if not program or b"/" not in program or os.path.isabs(program):
            return
        is_private = directory.kind == Directory.KIND_PRIVATE
        if not (is_private or self.spec.name):
            return
        if is_private and self._inputs.may_lack:
            self.spec.inheritance.program = os.path.normpath(program)
        is_fixed = directory.kind == Directory.KIND_FIXED
        path = os.path.join(directory.path, program) if is_fixed else os.path.normpath(program)
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            return
        (self.program, *_), uploads = self._inputs.collect([path])
        if is_private:
            self.command.program.CopyFrom(self.program)
            self.uploads += uploads


def _directory(workdir: PathName | None, *, has_files: bool) -> Directory:
    is_private = workdir == "private" or (workdir is None and has_files)
    if has_files and not is_private:
        raise InputError("with --input or --output each task has a private directory, so --workdir cannot name one")
    if workdir is not None and not os.fspath(workdir):
        raise InputError("--workdir needs a path, or the word `private`")
    if workdir is not None and _GNU_WORKDIR.search(os.fsencode(workdir)) and not os.path.isdir(workdir):
        raise InputError(
            "--workdir takes one directory for all tasks, or `private` in place of GNU parallel's `...`; "
            "for a directory that depends on the value, start the command with 'cd {//} && '"
        )
    try:
        if workdir is not None and not is_private:
            return Directory(kind=Directory.KIND_FIXED, path=os.path.abspath(os.fsencode(workdir)))
        here, user_home = os.getcwdb(), os.path.realpath(os.path.expanduser(b"~"))
        kind = Directory.KIND_PRIVATE if is_private else Directory.KIND_SUBMITTERS
        return Directory(kind=kind, path=here, fingerprint=directory_fingerprint(here), user_home=user_home)
    except OSError as error:
        raise InputError(f"cannot use the current directory: {error.strerror}") from None


def _reserve_outputs(reserved: DiskMap, outputs: Sequence[bytes], number: int) -> None:
    """Refuse an output that is, holds or lies within another task's. A key ending in / is a parent folder."""
    mine = b"%d" % number
    for path in outputs:
        parts = path.split(b"/")
        parents = [b"/".join(parts[:depth]) for depth in range(1, len(parts))]
        for key in (path, path + b"/", *parents):
            if (other := reserved.get(key)) not in (None, mine):
                raise InputError(
                    f"tasks {int(other or 0)} and {number} both name the output {os.fsdecode(key)}; "
                    "give each its own with a placeholder, such as {} or {#}, or end a directory with /"
                )
        for key in (path, *(parent + b"/" for parent in parents)):
            reserved.setdefault(key, mine)
