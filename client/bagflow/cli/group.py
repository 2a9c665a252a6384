"""Finds the subcommand, and turns its errors into messages and exit statuses."""

import importlib
import os
import signal
import sys
from typing import TYPE_CHECKING, Any

import click

from bagflow import Error, InputError, NotFoundError, UnreachableError
from bagflow.cli.common import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_UNREACHABLE, examples
from bagflow.cli.display.console import discard_output, say
from bagflow_common.errors import BadInput

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# Each command's module, which has a click command of the same name, and its summary.
COMMANDS = {
    "run": ("run", "Run a bag of tasks, print their output and wait."),
    "submit": ("run", "Hand a bag to a mesh and print its id."),
    "wait": ("steer", "Wait for a bag, with progress."),
    "status": ("look", "Show bags and their counts."),
    "results": ("look", "Show a row for each finished task."),
    "output": ("look", "Print what the tasks printed."),
    "fetch": ("look", "Bring the tasks' files here."),
    "explain": ("explain", "Say why tasks wait or failed, and where one ran."),
    "cancel": ("steer", "Stop a bag or one of its tasks."),
    "retry": ("steer", "Run again what did not succeed."),
    "forget": ("steer", "Delete a bag and free its storage."),
    "report": ("look", "Write a bag's charts as one HTML page."),
    "peers": ("mesh", "List the agents of a mesh."),
    "overlay": ("mesh", "List the links between the agents."),
    "top": ("top", "Watch bags, sites and agents live."),
    "web": ("web", "Show the mesh, its bags and their tasks live in a browser."),
    "agent": ("agent", "Make this machine part of a mesh."),
    "key": ("agent", "Make the secret key of a mesh."),
    "up": ("deploy", "Start agents here, over SSH, in Slurm or on Ray."),
    "down": ("deploy", "Stop the agents that `up` started."),
    "burst": ("deploy", "Add and release agents as the backlog changes."),
    "doctor": ("deploy", "Check this machine and a mesh, and say what to mend."),
    "sim": ("sim", "Simulate a mesh in virtual time."),
}


def _complete_file(ctx: click.Context, incomplete: str) -> "list[CompletionItem]":
    from click.shell_completion import CompletionItem

    return [CompletionItem(incomplete, type="file")]


class _LazyGroup(click.Group):
    """Imports only the subcommand that is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"bagflow.cli.commands.{COMMANDS[cmd_name][0]}"), cmd_name
        )
        for parameter in command.params:
            # Once a command has completion, the shell offers file names only where it is told to.
            if any(word in (parameter.metavar or "") for word in ("FILE", "PATH", "DIR", "COMMAND")):
                parameter.shell_complete = _complete_file  # type: ignore[method-assign]
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except (InputError, NotFoundError, BadInput) as error:
            say(str(error))
            sys.exit(EXIT_BAD_INPUT)
        except UnreachableError as error:
            say(str(error))
            sys.exit(EXIT_UNREACHABLE)
        except Error as error:
            say(str(error))
            sys.exit(EXIT_FAILED)
        except OSError as error:
            discard_output()  # or Python would fail again, and noisily, when it flushes at exit
            if isinstance(error, BrokenPipeError):
                sys.exit(128 + signal.SIGPIPE)
            say(f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else error.strerror or str(error))
            sys.exit(EXIT_FAILED)


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=examples(
        "bagflow run gzip -k {} ::: *.fastq      on this machine, with no set-up",
        "bagflow agent --listen 0.0.0.0:7420     on the first machine of a mesh",
        "bagflow agent --join lab1:7420          on each of the others",
        "bagflow run --connect lab1:7420 --range 1-1000 ./trial {}",
    ),
)
@click.version_option(package_name="bagflow", message="%(prog)s %(version)s")
def bagflow() -> None:
    """Run a bag of independent tasks on whatever machines you have. `bagflow COMMAND --help` says more."""
