"""`bagflow wait`, `cancel`, `retry` and `forget`."""

import sys
from typing import TYPE_CHECKING

import click

from bagflow.cli.common import examples, json_option, mesh_options, with_bag
from bagflow.cli.display.tables import print_json
from bagflow.connecting.target import MeshTarget
from bagflow.text import say

if TYPE_CHECKING:
    from bagflow.api.bag import AsyncBag


@click.command(epilog=examples("bagflow wait sweep && bagflow output sweep"))
@mesh_options
@json_option
@click.argument("bag")
def wait(connect: str | None, key_file: str | None, as_json: bool, bag: str) -> None:
    """Wait until a bag has ended, and exit with 0 if every task succeeded. Ctrl-C leaves the bag running.

    In the directory that the bag came from, the tasks' files arrive as the tasks finish.
    """
    sys.exit(with_bag(MeshTarget(connect, key_file=key_file), bag, lambda bag: _wait(bag, as_json)))


async def _wait(bag: "AsyncBag", as_json: bool) -> int:
    from bagflow.cli.display.console import Console
    from bagflow.cli.display.failures import report_ending
    from bagflow.cli.display.obstacles import showing_progress
    from bagflow.explaining.failures import Failures
    from bagflow.records import status_of

    remote, console, failures = bag._remote, Console(), Failures()
    async with showing_progress(remote, console):
        ending = await bag._await_end(console.progress)
    for note in ending.notes:
        console.say(note)
    if ending.status.failed or ending.status.lost:
        await failures.read(remote)
    if as_json:
        print_json([status_of(ending.status, remote.spec.name)])
    exit_status = await report_ending(failures, remote, ending.status, console.say)
    if ending.trouble:
        raise ending.trouble
    return exit_status


@click.command(epilog=examples("bagflow cancel sweep", "bagflow cancel sweep 17"))
@mesh_options
@json_option
@click.argument("bag")
@click.argument("task", type=int, required=False)
def cancel(connect: str | None, key_file: str | None, as_json: bool, bag: str, task: int | None) -> None:
    """Stop a bag, or one of its tasks. The results so far are kept."""

    async def stop(bag: "AsyncBag") -> None:
        status = await bag.cancel(task)
        if as_json:
            print_json([status])
        else:
            say(f"bag {bag.id} is {status.state}, with {status.cancelled:,} of {status.total:,} tasks cancelled")

    with_bag(MeshTarget(connect, key_file=key_file), bag, stop)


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
    target = MeshTarget(connect, key_file=key_file)

    async def rerun(bag: "AsyncBag") -> int:
        status = await bag.retry(timeout=timeout, memory=memory)
        if not target.address:
            return await _wait(bag, as_json)
        if as_json:
            print_json([status])
        else:
            say(f"bag {bag.id} has {status.pending:,} of {status.total:,} tasks to run")
        return 0

    sys.exit(with_bag(target, bag, rerun))


@click.command(epilog=examples("bagflow forget sweep"))
@mesh_options
@json_option
@click.argument("bag")
def forget(connect: str | None, key_file: str | None, as_json: bool, bag: str) -> None:
    """Stop a bag and delete it, with its results, output and files.

    A name stands for every bag that has it, so the next bag of that name reuses nothing.
    """

    async def delete(bag: "AsyncBag") -> None:
        await bag.forget()
        if as_json:
            print_json({"bag": each.id, "name": bag.name} for each in (*bag._earlier, bag._remote))

    with_bag(MeshTarget(connect, key_file=key_file), bag, delete)
