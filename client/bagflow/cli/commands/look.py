"""`bagflow status`, `results`, `output` and `fetch`."""

import codecs
import json
import sys
from typing import TYPE_CHECKING

import click

from bagflow.cli.common import examples, json_option, mesh_options, one_format, with_bag, with_client
from bagflow.cli.display import tables
from bagflow.connecting.target import MeshTarget
from bagflow.text import say

if TYPE_CHECKING:
    from bagflow.api.bag import AsyncBag
    from bagflow.api.client import AsyncClient


@click.command(epilog=examples("bagflow status", "bagflow status --json sweep | jq .pending"))
@mesh_options
@json_option
@click.argument("bag", required=False)
def status(connect: str | None, key_file: str | None, as_json: bool, bag: str | None) -> None:
    """Show every bag and its counts, or one, by its id or name.

    With no mesh, these are the named bags that `bagflow run` has kept on this machine.
    """

    async def show(client: "AsyncClient") -> None:
        bags = await client.status() if bag is None else [await (await client.bag(bag)).status()]
        if as_json:
            tables.print_json(bags)
        else:
            tables.Table(tables.STATUS_HEADER).print(map(tables.status_row, bags))

    with_client(MeshTarget(connect, key_file=key_file), show)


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
@click.argument("bag")
def results(connect: str | None, key_file: str | None, as_json: bool, as_csv: bool, trace: bool, bag: str) -> None:
    """Show a row for each finished task of a bag, in task order."""
    one_format(json=as_json, csv=as_csv, trace=trace)

    async def show(bag: "AsyncBag") -> None:
        table = tables.Table(tables.RESULT_HEADER)
        async for page in bag._result_pages():
            if as_json:
                tables.print_json(page)
            else:
                table.print(map(tables.result_row, page))

    with_bag(MeshTarget(connect, key_file=key_file), bag, _print_trace if trace else _print_csv if as_csv else show)


async def _print_csv(bag: "AsyncBag") -> None:
    from bagflow.records import Result

    _, _, *fields = names = Result.__slots__
    columns = [
        f"values.{name}" if name in names or name.isdigit() else name for name in bag._remote.spec.command.columns
    ]
    tables.print_csv([["task", *columns, *fields]])
    async for page in bag._result_pages():
        tables.print_csv(
            [result.task, *result.values.values(), *(getattr(result, field) for field in fields)] for result in page
        )


async def _print_trace(bag: "AsyncBag") -> None:
    origin_s = (await bag._remote.status()).created_unix_s
    tables.print_csv([["task", "agent", "started", "finished", "recorded"]])
    async for page in bag._remote.pages(with_output=False):
        for row in page:
            result = row.result
            if result.HasField("started_unix_s") and not result.reused:
                moments_s = result.started_unix_s, result.started_unix_s + result.seconds, row.recorded_unix_s
                tables.print_csv([[result.task, result.agent, *(f"{at_s - origin_s:.6f}" for at_s in moments_s)]])


@click.command(epilog=examples("bagflow output sweep > all.txt", "bagflow output --stderr --follow sweep 17"))
@mesh_options
@json_option
@click.option("--stderr", is_flag=True, help="Print their standard error instead.")
@click.option("-f", "--follow", is_flag=True, help="Wait for unfinished tasks, and print while they run.")
@click.option("--rank", type=int, metavar="N", help="Of tasks with ranks, print only this rank's output.")
@click.argument("bag")
@click.argument("task", type=int, required=False)
def output(
    connect: str | None,
    key_file: str | None,
    as_json: bool,
    stderr: bool,
    follow: bool,
    rank: int | None,
    bag: str,
    task: int | None,
) -> None:
    """Print what the finished tasks of a bag printed, in task order, or what one of them did."""
    stream = "stderr" if stderr else "stdout"

    async def show(bag: "AsyncBag") -> None:
        async for chunk in bag.stream_output(task, stderr=stderr, follow=follow, rank=rank):
            sys.stdout.buffer.write(chunk)
            if follow:
                sys.stdout.buffer.flush()

    async def follow_json(bag: "AsyncBag") -> None:
        bag._check_rank(rank, follow)
        decoder, current = codecs.getincrementaldecoder("utf-8")("surrogateescape"), 0

        def emit(text: str) -> None:
            if text:
                print(json.dumps({"task": current, stream: text}), flush=True)

        async for number, chunk in bag._follow(task, stderr):
            if number != current:
                emit(decoder.decode(b"", final=True))
                current = number
            emit(decoder.decode(chunk))
        emit(decoder.decode(b"", final=True))

    async def show_json(bag: "AsyncBag") -> None:
        from bagflow.records import streams_of

        bag._check_rank(rank, follow)
        async for page in bag._output_pages(task):
            for row in page:
                # Written piecemeal, since one task's output may not fit in memory.
                sys.stdout.write(f'{{"task": {row.result.task}, "{stream}": "')
                decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
                for data in streams_of(row.result, stderr, rank):
                    async for chunk in bag._remote.session.chunks(bag.id, data):
                        sys.stdout.write(json.dumps(decoder.decode(chunk))[1:-1])
                sys.stdout.write(json.dumps(decoder.decode(b"", final=True))[1:] + "}\n")

    with_bag(MeshTarget(connect, key_file=key_file), bag, (follow_json if follow else show_json) if as_json else show)


@click.command(epilog=examples("bagflow wait sweep && bagflow fetch sweep"))
@mesh_options
@json_option
@click.argument("bag")
def fetch(connect: str | None, key_file: str | None, as_json: bool, bag: str) -> None:
    """Bring the files of a bag's finished tasks into the current directory.

    In the directory that the bag came from, it makes the changes that have not been made yet, and puts back outputs
    that are missing. Elsewhere it only adds files, though an --output replaces the one that is there. A file whose
    name is taken goes into a folder named for the bag and the task.
    """

    async def bring(bag: "AsyncBag") -> None:
        count = 0
        async for task, path in bag._fetch("."):
            count += 1
            if as_json:
                tables.print_json([{"task": task, "path": path}])
        say(f"fetched {count:,} file{'s' * (count != 1)}")

    with_bag(MeshTarget(connect, key_file=key_file), bag, bring)
