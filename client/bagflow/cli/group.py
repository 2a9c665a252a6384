"""Finds the subcommand, and turns its errors into messages and exit statuses."""

import importlib
import os
import signal
import sys
from typing import TYPE_CHECKING, Any

import click

from bagflow.cli import COMMANDS, help_text
from bagflow.errors import Error, InputError, NotFoundError, UnreachableError
from bagflow.text import discard_output, say
from bagflow_common.errors import BadInput

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_UNREACHABLE = 3


def _complete_file(ctx: click.Context, incomplete: str) -> "list[CompletionItem]":
    from click.shell_completion import CompletionItem

    return [CompletionItem(incomplete, type="file")]


class _LazyGroup(click.Group):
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

    def get_help(self, ctx: click.Context) -> str:
        return help_text()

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


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="bagflow", message="%(prog)s %(version)s")
def bagflow() -> None:
    pass
