"""`bagflow status`, `results`, `output`, `fetch` and `report`."""

from __future__ import annotations

import codecs
import dataclasses
import json
import sys
from collections.abc import AsyncIterator

import click

import bagflow
from bagflow.cli.common import examples, json_option, mesh_options, on_bag, one_format, with_client
from bagflow.cli.display import tables
from bagflow.cli.display.bag_list import print_bags
from bagflow.cli.display.console import say
from bagflow.cli.display.running import print_running
from bagflow_common.text import counted


@click.command(epilog=examples("bagflow status", "bagflow status --json sweep | jq .pending"))
@mesh_options
@json_option
@click.option("--all", "is_whole", is_flag=True, help="On a terminal too, show every bag and every column.")
@click.argument("bag", required=False)
def status(connect: str | None, key_file: str | None, as_json: bool, is_whole: bool, bag: str | None) -> None:
    """Show the bags and their counts, or one: by its name, its id or the start of that, or as `last`.

    A terminal gets the running bags and the last few others.
    With no mesh, these are the named bags that `bagflow run` has kept on this machine.
    """

    async def show(client: bagflow.AsyncClient) -> None:
        bags = await client.status() if bag is None else [await (await client.bag(bag, only_looks=True)).status()]
        if as_json:
            tables.print_json(bags)
        else:
            print_bags(bags, is_whole=is_whole or bag is not None)

    with_client(bagflow.AsyncClient(connect, key_file=key_file), show)


@click.command(
    epilog=examples(
        "bagflow results sweep",
        "bagflow results --csv sweep > sweep-results.csv",
        "bagflow results --json sweep | jq 'select(.state != \"succeeded\") | .values'",
    )
)
@mesh_options
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV that is safe to open in a spreadsheet.")
@click.option("--trace", is_flag=True, help="Print CSV of when each task ran, in seconds since submission.")
@click.option("--running", is_flag=True, help="Show the tasks that are running, and which are overdue.")
@click.argument("bag")
def results(
    connect: str | None, key_file: str | None, as_json: bool, as_csv: bool, trace: bool, running: bool, bag: str
) -> None:
    """Show a row for each finished task of a bag, in task order."""
    one_format(json=as_json, csv=as_csv, trace=trace)
    one_format(running=running, trace=trace)

    async def show(client: bagflow.AsyncClient) -> None:
        found, table = await client.bag(bag, only_looks=True), tables.TextTable(tables.RESULT_HEADER)
        if running:
            print_running(await found.running(), found.columns, as_json=as_json, as_csv=as_csv)
            return
        if trace or as_csv:
            await (_print_trace if trace else _print_csv)(found)
            return
        async for result in found.results():
            if as_json:
                tables.print_json([result])
            else:
                table.add(tables.result_row(result))
        if not as_json:
            table.print()

    with_client(bagflow.AsyncClient(connect, key_file=key_file), show)


async def _print_csv(bag: bagflow.AsyncBag) -> None:
    _, _, *fields = names = [field.name for field in dataclasses.fields(bagflow.Result)]
    columns = [f"values.{name}" if name in names or name.isdigit() else name for name in bag.columns]
    tables.print_csv(["task", *columns, *fields])
    async for result in bag.results():
        tables.print_csv([result.task, *result.values.values(), *(getattr(result, field) for field in fields)])


async def _print_trace(bag: bagflow.AsyncBag) -> None:
    tables.print_csv(["task", "agent", "started", "finished", "recorded"])
    async for timing in bag.trace():
        moments_s = timing.started, timing.finished, timing.recorded
        tables.print_csv([timing.task, timing.agent, *(f"{at_s:.6f}" for at_s in moments_s)])


@click.command(epilog=examples("bagflow output sweep > all.txt", "bagflow output --stderr --follow sweep 17"))
@on_bag
@click.option("--stderr", is_flag=True, help="Print their standard error instead.")
@click.option("-f", "--follow", is_flag=True, help="Wait for unfinished tasks, and print while they run.")
@click.option("--rank", type=int, metavar="N", help="Of tasks with ranks, print only this rank's output.")
@click.argument("task", type=int, required=False)
async def output(
    bag: bagflow.AsyncBag, as_json: bool, stderr: bool, follow: bool, rank: int | None, task: int | None
) -> None:
    """Print what the finished tasks of a bag printed, in task order, or what one of them did."""
    if as_json:
        pieces = bag.output_by_task(task, stderr=stderr, follow=follow, rank=rank)
        await (_print_each_piece if follow else _print_each_task)(_decoded(pieces), "stderr" if stderr else "stdout")
        return
    async for chunk in bag.stream_output(task, stderr=stderr, follow=follow, rank=rank):
        sys.stdout.buffer.write(chunk)
        if follow:
            sys.stdout.buffer.flush()


async def _decoded(pieces: AsyncIterator[tuple[int, bytes]]) -> AsyncIterator[tuple[int, str]]:
    """A character may be split between two pieces of one task."""
    decoder, current = codecs.getincrementaldecoder("utf-8")("surrogateescape"), 0
    async for task, chunk in pieces:
        if task != current and (rest := decoder.decode(b"", final=True)):
            yield current, rest
        yield (current := task), decoder.decode(chunk)
    if rest := decoder.decode(b"", final=True):
        yield current, rest


async def _print_each_piece(pieces: AsyncIterator[tuple[int, str]], stream: str) -> None:
    async for task, text in pieces:
        if text:
            print(json.dumps({"task": task, stream: text}), flush=True)


async def _print_each_task(pieces: AsyncIterator[tuple[int, str]], stream: str) -> None:
    """Each line is written piecemeal, since one task's output may not fit in memory."""
    current, line_end = 0, ""
    async for task, text in pieces:
        if task != current:
            sys.stdout.write(f'{line_end}{{"task": {task}, "{stream}": "')
            current, line_end = task, '"}\n'
        sys.stdout.write(json.dumps(text)[1:-1])
    sys.stdout.write(line_end)


@click.command(epilog=examples("bagflow wait sweep && bagflow fetch sweep"))
@on_bag
async def fetch(bag: bagflow.AsyncBag, as_json: bool) -> None:
    """Bring the files of a bag's finished tasks into the current directory.

    In the directory that the bag came from, it makes the changes that have not been made yet, and puts back outputs
    that are missing. Elsewhere it only adds files, though an --output replaces the one that is there. A file whose
    name is taken goes into a folder named for the bag and the task.
    """
    count = 0
    async for task, path in bag.fetch_by_task():
        count += 1
        if as_json:
            tables.print_json([{"task": task, "path": path}])
    say(f"fetched {counted(count, 'file')}")


@click.command(epilog=examples("bagflow report sweep -o sweep.html"))
@on_bag
@click.option("-o", "--output", "path", required=True, metavar="FILE.html", help="Where to write the page.")
async def report(bag: bagflow.AsyncBag, as_json: bool, path: str) -> None:
    """Write one page about a bag, which works offline.

    It shows the overlay, the flow of work between sites, a timeline, utilization, run times and failures.
    """
    await bag.report(path)
    if as_json:
        tables.print_json([{"bag": bag.id, "path": path}])
