"""`bagflow run` and `bagflow submit`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import click

import bagflow
from bagflow.cli.commands.gnu_parallel import BagCommand, spelling, warn_of_defaults
from bagflow.cli.common import (
    EXIT_BAD_INPUT,
    EXIT_FAILED,
    Decorator,
    examples,
    json_option,
    mesh_options,
    require_mesh,
    showing_notes,
    together,
    with_client,
)
from bagflow.cli.display.console import ProgressConsole, say
from bagflow.cli.display.failures import has_succeeded, report_failures
from bagflow.cli.display.tables import print_json
from bagflow_common.settings import OVERLAYS
from bagflow_common.text import harmless

_OPTIONS_FIRST = {"allow_interspersed_args": False, "token_normalize_func": spelling}
_LANGUAGE = """

Options come before the command. Several words are a program and its arguments; one word is a line for the shell.
Either way a value stays text. With no command, each value is a shell line.

\b
Values (several sources multiply; with none, a pipe or file on standard input is read):
  ::: A B C     these values          :::+ A B C    paired with the source before
  :::: FILE     the lines of a file   ::::+ FILE    paired with the source before

\b
Placeholders (with none, the value is appended):
  {}  the value          {.}  without its extension    {#}     the task's number
  {/} its last part      {/.} both of those            {%}     the slot's number
  {//} its directory     {1}  the first source's       {name}  a named column
"""


def _option(*names: str, metavar: str, help: str, many: bool = False) -> Decorator:
    return click.option(*names, metavar=metavar, help=help, multiple=many, type=int if metavar == "N" else str)


_bag_options = together(
    _option("--range", "ranges", metavar="A-B[:STEP]", many=True, help="The numbers from A to B as values."),
    _option("-a", "--arg-file", "arg_files", metavar="FILE", many=True, help="The lines of a file as values."),
    _option("--csv", "csv_files", metavar="FILE", many=True, help="A task for each row. The header names columns."),
    click.option("-C", "--colsep", metavar="REGEXP", help="Split each line of values into {1}, {2} and so on."),
    _option("--header", metavar=":", help="The first line of each source names its columns, or starts each block."),
    click.option("-0", "--null", is_flag=True, help="Values in files and standard input end with NUL."),
    click.option("--link", is_flag=True, help="Pair all sources, and repeat the values of the shorter ones."),
    _option("-n", "--max-args", metavar="N", help="Give each task so many values."),
    _option("-N", "--max-replace-args", metavar="N", help="The same, and repeat a word such as in/{} for each."),
    click.option("-m", "multiple", is_flag=True, help="Give each task as many values as fit, but use every slot."),
    click.option("-X", "context_replace", is_flag=True, help="The same, and repeat a word such as in/{} for each."),
    click.option("--xargs", is_flag=True, help="Give each task as many values as fit."),
    click.option("--plus", is_flag=True, help="Add placeholders, such as {..}, {+/}, {%.gz}, {/old/new} and {##}."),
    _option("-I", "--replace", metavar="TEXT", help="This text stands for the value, in place of {}."),
    click.option("-q", "--quote", is_flag=True, help="Pass every word to the program as it stands, even `>` or `|`."),
    click.option("--pipe", is_flag=True, help="Cut standard input into blocks, and give one to each task as its own."),
    _option("--block", metavar="SIZE", help="For --pipe, the size of a block; 1M by default. -N counts records."),
    _option("--recstart", metavar="TEXT", help="For --pipe, what a record starts with."),
    _option("--recend", metavar="TEXT", help="For --pipe, what a record ends with; a newline by default."),
    _option("-L", "--max-lines", metavar="N", help="For --pipe, the lines of a record."),
    click.option("--once", is_flag=True, help="Run the command as one task, with no values."),
    _option("--after", metavar="BAG", many=True, help="Start when every task of that bag has succeeded."),
    _option("--after-each", metavar="BAG", many=True, help="Start task n when that bag's task n has succeeded."),
    click.option("--strict", is_flag=True, help="Run shell lines under `set -euo pipefail`."),
    _option("--setup", metavar="LINE", help="A shell line to run once on each agent, such as 'module load bwa'."),
    _option("--name", metavar="NAME", help="Resume: run only what failed, is new, or has changed files."),
    click.option("--dry-run", is_flag=True, help="Print the commands that would run, and run nothing."),
    _option("--attempts", metavar="N", help="Tries for a failing task, in total. Losing a machine uses none."),
    _option("--max-fails", metavar="N|P%", help="Start nothing more after so many tasks have failed."),
    _option("--halt", metavar="now|soon,WHY", help="Stop early, as at fail=1, success=3 or done=10%."),
    _option("--delay", metavar="DURATION", help="The least time from one task's start to the next one's."),
    _option("--timeout", metavar="DURATION", help="Fail a task that runs longer, such as 90s or 2h."),
    click.option("--at-most-once", is_flag=True, help="Never start a task twice, even if its machine dies."),
    click.option("--speculate", is_flag=True, help="Also start an overdue task on an idle agent."),
    _option("--cores", metavar="N", help="Slots that each task takes."),
    _option("--memory", metavar="SIZE", help="Memory to reserve for each task, such as 4G. It is no limit."),
    _option("--gpus", metavar="N|SHARE", help="GPUs that each task takes, or a share of one, such as 0.25."),
    _option("--resource", metavar="NAME=N", many=True, help="Each task takes N of what agents have of this."),
    _option("--require", metavar="K=V", many=True, help="Run only on agents with this label."),
    _option("--estimate", metavar="DURATION", help="A first guess at how long a task runs."),
    _option("--priority", metavar="N", help="Bags with a higher one go first. The default is 0."),
    _option("--max-running", metavar="N", help="Run at most so many tasks at once, in the whole mesh."),
    _option("-j", "-P", "--jobs", metavar="N|P%|+N|-N", help="Tasks at once; 50% or -1 of the cores, or 0 for many."),
    _option("--env", metavar="K[=V]", many=True, help="Set a variable, or pass on a variable or function from here."),
    _option("--workdir", metavar="PATH|private", help="Run in this directory, or each task in one of its own."),
    _option("--input", metavar="PATH", many=True, help="Give tasks only these files. Takes globs and placeholders."),
    _option("--output", metavar="PATH", many=True, help="Bring back only these files. Takes globs and placeholders."),
    _option("--policy", metavar="adaptive|vector", help="How agents decide where tasks go."),
    _option("--flow", metavar="[PHASE:]WEIGHTS", many=True, help="For vector, such as queue=-0.7,latency=-0.3."),
    _option("--ranks", metavar="N", help="Start each task as so many processes at once, across agents."),
    _option("--pattern", metavar="NAME", help="How ranks talk: none, master-worker, all-to-all or mesh2d."),
    _option("--traffic", metavar="SIZE", help="Bytes that each rank sends a second, such as 5M."),
    _option("--link-threshold", metavar="FRACTION|auto", help="Spread no task over a site whose link is busier."),
    _option("--split-threshold", metavar="FRACTION|auto", help="The least share of a task's ranks on one site."),
    click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[COMMAND]... [::: VALUE...]..."),
)


@click.command(
    cls=BagCommand,
    context_settings=_OPTIONS_FIRST,
    help="Run a bag of tasks, print their output and wait. With no mesh, they run on this machine." + _LANGUAGE,
    epilog=examples(
        "bagflow run gzip -k {} ::: *.fastq",
        "bagflow run --local 4 'sleep 0.1; echo {} on $BAGFLOW_AGENT' ::: a b c",
        "bagflow run --connect lab1:7420 --name sweep --csv sweep.csv ./model --rate {rate}",
        "bagflow run --once bwa index ref.fa",
        "bagflow run < commands.txt",
        "bagflow run --pipe -k --block 10M gzip < reads.fastq > reads.fastq.gz",
    ),
)
@mesh_options
@_option("--local", metavar="N", help="Run on so many temporary agents, even if BAGFLOW_CONNECT is set.")
@_option("--slots", metavar="N", help="Slots of each temporary agent. By default they share the cores.")
@click.option("--overlay", type=click.Choice(OVERLAYS), help="How the temporary agents link up.")
@click.option("-k", "--keep-order", is_flag=True, help="Print in task order, not as tasks finish.")
@click.option("--line-buffer", is_flag=True, help="Print whole lines while tasks run.")
@click.option("--tag", is_flag=True, help="Start each line of output with the task's values and a tab.")
@_bag_options
def run(
    connect: str | None,
    key_file: str | None,
    local: int | None,
    slots: int | None,
    overlay: str | None,
    keep_order: bool,
    line_buffer: bool,
    tag: bool,
    dry_run: bool,
    **description: Any,
) -> None:
    new_client = functools.partial(bagflow.AsyncClient, connect, local=local, overlay=overlay, key_file=key_file)
    client = new_client(slots=slots)
    if not client.address and (slots is None) != (description["jobs"] is None):
        # Temporary agents get as many slots as there are jobs, and then need no limit besides.
        jobs = description["jobs"] if slots is None else slots
        client = new_client(slots=jobs)
        is_planned_without_client = dry_run and description["name"] is None and description["max_running"] is None
        description["jobs"] = jobs if is_planned_without_client else None
    if dry_run:
        _print_commands(client, _parse(**description))
        return
    with bagflow.warm_agents(local) if local and description["name"] is None else contextlib.nullcontext():
        console = ProgressConsole()
        action = functools.partial(
            _run, bag=_parse(**description), console=console, keep_order=keep_order, line_buffer=line_buffer, tag=tag
        )
        sys.exit(with_client(client, action, console.say))


async def _run(
    client: bagflow.AsyncClient,
    bag: _BagArguments,
    console: ProgressConsole,
    keep_order: bool,
    line_buffer: bool,
    tag: bool,
) -> int:
    def tag_of(values: Sequence[bytes]) -> bytes:
        text = b"" if 0 in (bag.options["max_args"], bag.options["max_replace_args"]) else b" ".join(values)
        return (os.fsencode(harmless(os.fsdecode(text))) if console.stdout_is_terminal else text) + b"\t"

    try:
        summary = await client.run(
            bag.words,
            bag.values,
            on_stdout=functools.partial(console.write, flush=line_buffer),
            on_stderr=functools.partial(console.write, stderr=True),
            on_progress=console.progress,
            keep_order=keep_order,
            line_buffer=line_buffer,
            tag=tag_of if tag else None,
            raise_errors=False,
            **bag.options,
        )
    finally:
        console.erase_bar()
    status = summary.status
    if not (status.total or summary.error or bag.options["pipe"]):
        console.say("there were no values, so nothing ran; to run a command as one task, use --once")
    is_as_wished = summary.halt_status == 0 and not summary.is_stale
    if not (has_succeeded(status) or is_as_wished):
        report_failures(summary, console.say)
    if isinstance(summary.error, bagflow.StorageError):
        raise summary.error
    is_all_skipped = 0 < status.skipped == status.total
    if not (has_succeeded(status) or is_as_wished or is_all_skipped or status.name) and client.address:
        console.say(f"see `bagflow explain {status.bag}`; `bagflow retry {status.bag}` runs those tasks again")
    if summary.error:  # bad input, which was reported when it was read
        return EXIT_BAD_INPUT
    if summary.halt_status is not None and not summary.is_stale:
        return summary.halt_status
    return 0 if has_succeeded(status) and not summary.is_stale else EXIT_FAILED


@click.command(
    cls=BagCommand,
    context_settings=_OPTIONS_FIRST,
    help="Hand a bag to a mesh, and print its id once it is durable. It runs on without this machine." + _LANGUAGE,
    epilog=examples(
        "bagflow submit --connect lab1:7420 --csv sweep.csv ./model --rate {rate} --seed {seed}",
        "bag=$(bagflow submit --range 1-100000 ./trial {}) && bagflow wait $bag",
        "bagflow submit --name merge --after sort --once 'samtools merge all.bam *.bam'",
    ),
)
@mesh_options
@json_option
@click.option("--local", "--slots", "temporary", hidden=True)
@_bag_options
def submit(
    connect: str | None, key_file: str | None, as_json: bool, temporary: str | None, dry_run: bool, **description: Any
) -> None:
    if temporary is not None:
        raise click.UsageError(
            "--local and --slots are for the temporary agents of `bagflow run`. To limit how many tasks a mesh runs at "
            "once, use --max-running N."
        )
    client = bagflow.AsyncClient(connect, key_file=key_file)
    if dry_run:
        _print_commands(client, _parse(**description))
        return
    require_mesh(client.address, "To run the bag on this machine, use `bagflow run`")
    words, values, options = _parse(**description)

    async def send(client: bagflow.AsyncClient) -> None:
        bag = await client.submit(words, values, **options)
        if values is not None and not values.count and not (await bag.status()).total:
            say("there were no values, so the bag has no tasks; to run a command as one task, use --once")
        if as_json:
            print_json([await bag.status()])
        else:
            print(bag.id)

    with_client(client, send)


class _BagArguments(NamedTuple):
    """A command line's bag, as the library takes it."""

    words: list[bytes]
    values: bagflow.Values | None  # None with --pipe
    options: dict[str, Any]


def _parse(arguments: list[str], **options: Any) -> _BagArguments:
    _warn_of_stray_options(arguments)
    warn_of_defaults(_warn)
    if options["pipe"]:
        return _parse_piped(arguments, options)
    names = ("ranges", "csv_files", "arg_files", "null", "colsep", "header", "link")
    sources = {name: options.pop(name) for name in names}
    paths = [*options["input"], *options["output"]]
    words, values = bagflow.parse_arguments(
        arguments, **sources, once=options["once"], quote=options["quote"], path_templates=paths, warn=_warn
    )
    return _BagArguments(words, values, options)


def _parse_piped(arguments: list[str], options: dict[str, Any]) -> _BagArguments:
    """The library refuses the sources of values, under the names that it has for them."""
    for ours, theirs in (("ranges", "range"), ("csv_files", "csv"), ("arg_files", "arg_file")):
        options[theirs] = options.pop(ours)
    if not arguments or any(re.fullmatch(r":{3,4}\+?", argument) for argument in arguments):
        raise click.UsageError("--pipe takes a command and no values; give it a file with < FILE.")
    words, _ = bagflow.parse_arguments(arguments, once=True, quote=options["quote"])
    return _BagArguments(words, None, options)


def _warn(warning: str) -> None:
    say(f"warning: {warning}")


def _warn_of_stray_options(arguments: list[str]) -> None:
    """Among the command's words an option is the command's own, but among values it is most likely misplaced."""
    known = {name for option in (*run.params, *submit.params) for name in option.opts if name.startswith("-")}
    for value in itertools.dropwhile(lambda argument: not re.fullmatch(r":{3,4}\+?", argument), arguments):
        if value.partition("=")[0] in known or re.fullmatch(r"-j[0-9]+", value):
            _warn(f"{value} stands among the values, so it counts as one; options come before the command")
            return


def _print_commands(client: bagflow.AsyncClient, bag: _BagArguments) -> None:
    def show(line: bytes) -> None:
        sys.stdout.buffer.write(line + b"\n")
        if bag.values is None or bag.values.count is None:
            sys.stdout.buffer.flush()

    async def show_unfinished(client: bagflow.AsyncClient) -> None:
        async for line in client.dry_run(bag.words, bag.values, **bag.options):
            show(line)

    if bag.options["name"] is not None:
        with_client(client, show_unfinished)
        return
    with showing_notes():
        for line in bagflow.shell_lines(bag.words, bag.values, **bag.options):
            show(line)
