"""`bagflow wait`, `cancel`, `retry` and `forget`."""

from __future__ import annotations

import sys

import click

import bagflow
from bagflow.cli.common import EXIT_FAILED, examples, json_option, mesh_options, on_bag, with_client
from bagflow.cli.display.console import ProgressConsole, say
from bagflow.cli.display.failures import has_succeeded, report_failures
from bagflow.cli.display.tables import print_json


@click.command(epilog=examples("bagflow wait sweep && bagflow output sweep"))
@mesh_options
@json_option
@click.argument("bag")
def wait(connect: str | None, key_file: str | None, as_json: bool, bag: str) -> None:
    """Wait until a bag has ended, and exit with 0 if every task succeeded. Ctrl-C leaves the bag running.

    In the directory that the bag came from, the tasks' files arrive as the tasks finish.
    """
    console = ProgressConsole()

    async def await_end(client: bagflow.AsyncClient) -> int:
        return await _wait(await client.bag(bag), as_json, console)

    sys.exit(with_client(bagflow.AsyncClient(connect, key_file=key_file), await_end, console.say))


async def _wait(bag: bagflow.AsyncBag, as_json: bool, console: ProgressConsole) -> int:
    file_error = None
    try:
        status = await bag.wait(on_progress=console.progress)
    except bagflow.StorageError as error:  # how the bag ended is still worth telling
        status, file_error = await bag.status(), error
        if status.state == "running":
            raise
    finally:
        console.erase_bar()
    if as_json:
        print_json([status])
    if not has_succeeded(status):
        report_failures(await bag.explain(), console.say)
    if file_error:
        raise file_error
    return 0 if has_succeeded(status) else EXIT_FAILED


@click.command(epilog=examples("bagflow cancel sweep", "bagflow cancel sweep 17"))
@on_bag
@click.argument("task", type=int, required=False)
async def cancel(bag: bagflow.AsyncBag, as_json: bool, task: int | None) -> None:
    """Stop a bag, or one of its tasks. The results so far are kept."""
    status = await bag.cancel(task)
    if as_json:
        print_json([status])
    else:
        say(f"bag {bag.id} is {status.state}, with {status.cancelled:,} of {status.total:,} tasks cancelled")


@click.command(epilog=examples("bagflow retry sweep", "bagflow retry --timeout 2h --memory 16G sweep"))
@mesh_options
@json_option
@click.option("--timeout", metavar="DURATION", help="A new time limit for each task.")
@click.option("--memory", metavar="SIZE", help="A new amount of memory to reserve for each task.")
@click.argument("bag")
def retry(
    connect: str | None, key_file: str | None, as_json: bool, timeout: str | None, memory: str | None, bag: str
) -> None:
    """Run again the tasks of a bag that failed, were lost or were cancelled.

    On a mesh it returns at once. With no mesh it runs them here, and waits as `bagflow wait` does.
    """
    console = ProgressConsole()

    async def rerun(client: bagflow.AsyncClient) -> int:
        status = await (found := await client.bag(bag)).retry(timeout=timeout, memory=memory)
        if not client.address:
            return await _wait(found, as_json, console)
        if as_json:
            print_json([status])
        else:
            say(f"bag {status.bag} has {status.pending:,} of {status.total:,} tasks to run")
        return 0

    sys.exit(with_client(bagflow.AsyncClient(connect, key_file=key_file), rerun, console.say))


@click.command(epilog=examples("bagflow forget sweep"))
@mesh_options
@json_option
@click.argument("bag")
def forget(connect: str | None, key_file: str | None, as_json: bool, bag: str) -> None:
    """Stop a bag and delete it, with its results, output and files.

    A name stands for every bag that has it and for the calls that an Executor saved under it, so nothing is
    reused afterwards.
    """
    forgotten = with_client(bagflow.AsyncClient(connect, key_file=key_file), lambda client: client.forget(bag))
    if as_json:
        print_json({"bag": bag_id, "name": name} for bag_id, name in forgotten)
