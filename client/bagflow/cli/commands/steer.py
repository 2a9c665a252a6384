"""`bagflow wait`, `cancel`, `retry` and `forget`."""

from __future__ import annotations

import sys
from typing import Any

import click

import bagflow
from bagflow.cli.common import EXIT_FAILED, examples, json_option, mesh_options, with_client
from bagflow.cli.display.console import ProgressConsole, say
from bagflow.cli.display.failures import has_succeeded, report_failures
from bagflow.cli.display.tables import print_json
from bagflow_common.text import counted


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
        return await _wait(await client.bag(bag, only_looks=True), as_json, console)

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
@mesh_options
@json_option
@click.argument("bag")
@click.argument("task", type=int, required=False)
def cancel(connect: str | None, key_file: str | None, as_json: bool, bag: str, task: int | None) -> None:
    """Stop a bag, or one of its tasks. The results so far are kept."""

    async def stop(client: bagflow.AsyncClient) -> bagflow.Status:
        return await (await client.bag(bag)).cancel(task)

    status = with_client(bagflow.AsyncClient(connect, key_file=key_file), stop)
    if as_json:
        print_json([status])
    else:
        skipped = f" and {status.skipped:,} skipped" if status.skipped else ""
        cancelled = f"{status.cancelled:,} of {counted(status.total, 'task')} cancelled"
        say(f"bag {status.bag} is {status.state}, with {cancelled}{skipped}")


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
            say(f"bag {status.bag} has {status.pending:,} of {counted(status.total, 'task')} to run")
        return 0

    sys.exit(with_client(bagflow.AsyncClient(connect, key_file=key_file), rerun, console.say))


@click.command(epilog=examples("bagflow forget sweep last 3fa9", "bagflow forget --older-than 7d"))
@mesh_options
@json_option
@click.option("--finished", is_flag=True, help="All your bags that have ended, unless a later step needs them.")
@click.option("--older-than", metavar="DURATION", help="Only those of them that ended so long ago, such as 7d.")
@click.option("--all-users", is_flag=True, help="With those two, also bags of other users and from other machines.")
@click.argument("bags", nargs=-1, metavar="[BAG]...")
def forget(connect: str | None, key_file: str | None, as_json: bool, bags: tuple[str, ...], **choice: Any) -> None:
    """Stop bags and delete them, with their results, output and files.

    A name stands for every bag that has it and for the calls that an Executor saved under it, so nothing is
    reused afterwards.
    """
    if not (bags or choice["finished"] or choice["older_than"] is not None):
        raise click.UsageError("Name at least one BAG, or give --finished or --older-than.")
    client = bagflow.AsyncClient(connect, key_file=key_file)
    forgotten = with_client(client, lambda client: client.forget(bags, **choice))
    if as_json:
        print_json({"bag": bag_id, "name": name} for bag_id, name in forgotten)
    elif not bags:
        say(f"forgot {counted(len(forgotten), 'bag')}")
