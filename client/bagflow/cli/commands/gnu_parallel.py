"""Answers an option of GNU parallel with its counterpart. The nearest spelling misleads: --cores for --jobs."""

import click

_ADVICE = {
    "--jobs -P --max-procs": "use -j N, or --max-running N on a mesh",
    "-a --arg-file": "put :::: FILE after the command",
    "--retries": "use --attempts N",
    "--joblog --resume --resume-failed --retry-failed": "use --name NAME, and `bagflow results NAME` for the log",
    "--results": "use --name NAME, and then `bagflow output NAME TASK`",
    "--bar --eta --progress": "leave it out, as progress is always shown on a terminal",
    "--will-cite --no-notice --gnu": "leave it out",
    "-q --quote": "leave it out, as several words are never given to a shell",
    "-I --replace": "write {} where the value belongs",
    "-S --sshlogin --sshloginfile --slf": "start agents with `bagflow up ssh`, and use --connect",
    "--transfer --transferfile --basefile --return --trc": "leave it out, as files travel by themselves",
    "--wd": "use --workdir PATH",
    "--pipe --pipepart --halt --halt-on-error --delay --load --memfree --shuf --plus": "bagflow has nothing like it",
    "-n -N -X -m --max-args": "bagflow gives each task one value of each source",
    "-u --ungroup --line-buffer --lb": "bagflow prints a task's output when it ends; see `bagflow output --follow`",
}


class BagCommand(click.Command):
    """A command that tells users of GNU parallel what to write in place of its options."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            for options, advice in _ADVICE.items():
                if error.option_name in options.split():
                    raise click.UsageError(f"{error.option_name} is GNU parallel's option; {advice}.", ctx) from None
            raise
