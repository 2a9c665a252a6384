"""`bagflow doctor`."""

import sys

import click

from bagflow.cli.common import examples, json_option, mesh_options
from bagflow.cli.display import tables
from bagflow.cli.group import EXIT_FAILED, EXIT_UNREACHABLE
from bagflow.text import harmless


@click.command(epilog=examples("bagflow doctor", "bagflow doctor --connect lab1:7420"))
@mesh_options
@json_option
def doctor(connect: str | None, key_file: str | None, as_json: bool) -> None:
    """Check the key, disks and limits here, and a mesh's reach and versions. Say what to do about each problem."""
    from bagflow.deploy import commands

    findings, is_unreachable = commands.doctor(connect, key_file)
    if as_json:
        tables.print_json(findings)
    for finding in () if as_json else findings:
        print(f"{finding.state:9}{finding.check:10}{harmless(finding.detail)}")
        if finding.advice:
            print(f"{'':19}To do: {harmless(finding.advice)}")
    if any(finding.state == "problem" for finding in findings):
        sys.exit(EXIT_UNREACHABLE if is_unreachable else EXIT_FAILED)
