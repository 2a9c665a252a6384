"""The `bagflow` command. Only the subcommand that is asked for is imported."""

import gc
import os
import sys

# A command's module under bagflow.cli, which has a click command of the same name, and its summary.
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
    "report": ("report", "Write a bag's charts as one HTML page."),
    "peers": ("mesh", "List the agents of a mesh."),
    "overlay": ("mesh", "List the links between the agents."),
    "top": ("top", "Watch bags, sites and agents live."),
    "agent": ("agent", "Make this machine part of a mesh."),
    "key": ("agent", "Make the secret key of a mesh."),
    "up": ("up", "Start agents here, over SSH, in Slurm or on Ray."),
    "down": ("up", "Stop the agents that `up` started."),
    "burst": ("burst", "Add and release agents as the backlog changes."),
    "doctor": ("doctor", "Check this machine and a mesh, and say what to mend."),
    "sim": ("sim", "Simulate a mesh in virtual time."),
}

_HELP = """\
Usage: bagflow COMMAND [OPTIONS] [ARGS]...

  Run a bag of independent tasks on whatever machines you have.

Commands:
{commands}

Options:
  --version   Show the version and exit.
  -h, --help  Show this message and exit. `bagflow COMMAND --help` says more.

Examples:
  bagflow run gzip -k {{}} ::: *.fastq      on this machine, with no set-up
  bagflow agent --listen 0.0.0.0:7420     on the first machine of a mesh
  bagflow agent --join lab1:7420          on each of the others
  bagflow run --connect lab1:7420 --range 1-1000 ./trial {{}}"""


def help_text() -> str:
    return _HELP.format(commands="\n".join(f"  {name:9}{summary}" for name, (_, summary) in COMMANDS.items()))


def main() -> None:
    if sys.argv[1:] in (["--help"], ["-h"]):
        print(help_text())  # importing click would take longer than all the rest
        return
    for stream, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, stream) is None:  # it was closed, and its number must not go to some pipe or socket
            setattr(sys, stream, open(os.devnull, mode))  # noqa: SIM115
    from bagflow.localmesh.spawning import Spawner

    try:
        if _needs_temporary_agent(sys.argv[1:]):
            Spawner.start_early()
        from bagflow.cli.group import bagflow

        bagflow(prog_name="bagflow")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        if Spawner.early:
            Spawner.early.close()
        gc.freeze()  # the process is ending, and collecting what the imports made would only delay that


def _needs_temporary_agent(arguments: list[str]) -> bool:
    """A guess, before the options are parsed. A wrong one costs only time."""
    options = {argument.partition("=")[0] for argument in arguments}
    is_local = "--local" in options or not os.environ.get("BAGFLOW_CONNECT")
    return arguments[:1] == ["run"] and is_local and not options & {"--connect", "--name", "--dry-run", "--help", "-h"}
