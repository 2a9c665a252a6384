"""Answers an option of GNU parallel with its counterpart. The nearest spelling misleads: --cores for --load."""

import contextlib
import os
from collections.abc import Callable

import click

# GNU parallel's other names for options that bagflow has.
_SPELLINGS = {
    "argfile": "arg-file",
    "block-size": "block",
    "blocksize": "block",
    "col-sep": "colsep",
    "dryrun": "dry-run",
    "dr": "dry-run",
    "halt-on-error": "halt",
    "haltonerror": "halt",
    "keeporder": "keep-order",
    "lb": "line-buffer",
    "line-buffered": "line-buffer",
    "linebuffer": "line-buffer",
    "linebuffered": "line-buffer",
    "maxargs": "max-args",
    "max-procs": "jobs",
    "maxlines": "max-lines",
    "maxprocs": "jobs",
    "maxreplaceargs": "max-replace-args",
    "spreadstdin": "pipe",
    "wd": "workdir",
    "work-dir": "workdir",
    "xapply": "link",
}
_HARMLESS = ("--willcite", "--nonotice", "--nn", "--gnu", "--bar", "--eta", "--progress")
_CONFIGURATION_CHARACTERS = 65_536
_MESH = "start agents with `bagflow up ssh HOST...`, and use --connect"
# Long names stand here without their inner hyphens, which GNU parallel lets one leave out.
_ADVICE = {
    "--retries": "use --attempts N",
    "--joblog --jl --resume --resumefailed --retryfailed": "use --name NAME, and `bagflow results NAME` for the log",
    "--results --result --res": "use --name NAME, and then `bagflow output NAME TASK` or `bagflow results --csv NAME`",
    "--sql --sqlmaster --sqlworker --sqlandworker": "use --name NAME, and load `bagflow results --csv NAME`",
    "--files --outputasfiles": "redirect in the command, as in 'sort {} > {#}.out; echo {#}.out'",
    "--bar --eta --progress --totaljobs --total": "leave it out, as progress is always shown on a terminal",
    "--willcite --nonotice --nn --gnu --plain --silent --group --nokeeporder --nok -x --exit": "leave it out",
    "--compress --compressprogram --usecompressprogram --decompressprogram --usedecompressprogram": "leave it out",
    "--tmpdir --tempdir": "set TMPDIR",
    "-v -t --verbose": "see the commands with --dry-run, or start a shell line with 'set -x;'",
    "-p --interactive": "check the commands with --dry-run first, as tasks have no terminal",
    "--tty --opentty -o": "use a shell loop or `xargs -o`, as tasks have no terminal",
    "--tmux --tmuxpane --latestline --ll": "use --line-buffer, or watch with `bagflow top`",
    "-u --ungroup": "use --line-buffer",
    "--tagstring --ctagstring": "use --tag, or label the lines in the command: '... | sed s/^/{#}:/'",
    "--ctag --color --colour --colorfailed --colourfailed --colorfail --colourfail --cf": "use --tag, with no colours",
    "-i": "write {} where the value belongs, or use -I TEXT",
    "--extensionreplace --er --basenamereplace --bnr --dirnamereplace --dnr --basenameextensionreplace --bner "
    "--seqreplace --slotreplace": "write {.}, {/}, {//}, {/.}, {#} or {%}, and double the braces to keep them as text",
    "--rpl --parens": "use a placeholder of --plus, or the shell: 'f={}; echo \"${f/a/b}\"'",
    "--argsep --argfilesep": "write ::: and ::::, and put a value that looks like them in a file",
    "-d --delimiter": "turn the delimiter into NUL, as with tr , '\\0', and use -0",
    "-E -e --eof": "end the input before it, as with sed '/^END$/Q'",
    "-r --norunifempty": "drop the empty lines first, as with `grep .`",
    "--trim": "trim the lines first, as with awk '{$1=$1; print}'; --colsep always trims its values",
    "--skipfirstline": "use --header :, or drop the line with `tail -n +2`",
    "--filter": "filter the values first, or start the command with a test: '[ {1} -lt {2} ] || exit 0; ...'",
    "--shuf": "shuffle the values first, with `shuf`",
    "-l": "use -N, which counts lines, or -L with --pipe",
    "-s --maxchars --showlimits --maxlinelengthallowed": "-X fills a command up to 64,000 bytes; for less, add -n N",
    "--template --tmpl": "write the file in the command, with sed or a here-document",
    "--shellquote --shell_quote": "use bash's printf %q",
    "--processslotvar": "use {%} or $PARALLEL_JOBSLOT",
    "-S --sshlogin --sshloginfile --slf --ssh --sshdelay -M --controlmaster --filterhosts --filterhost": _MESH,
    "--hostgroups --hostgroup --hgrp": "give agents a --label, and use --require",
    "--onall --nonall": "run ssh for each host, as in `bagflow run --tag ssh {} COMMAND ::: HOST...`",
    "--transfer --transferfile --transferfiles --tf --basefile --bf --return --trc --cleanup --rsyncopts": (
        f"leave it out, as files travel by themselves; {_MESH}"
    ),
    "--recordenv": "name each variable with --env",
    "--load --noswap --limit": "use -j to run fewer tasks at once",
    "--memfree --memsuspend": "use --memory SIZE, which reserves that much for each task",
    "--nice": "start the command with `nice -n N`",
    "--termseq": "leave it out; a task gets SIGTERM, and SIGKILL if it stays",
    "--numberofcpus --numberofcores --numberofthreads --numberofsockets": "use `nproc`, or `bagflow peers` for a mesh",
    "--usecpusinsteadofcores --usecoresinsteadofthreads --usesocketsinsteadofthreads": "give the number with -j",
    "--semaphore --semaphorename --id --semaphoretimeout --st --fg --bg --wait": (
        "give all the commands to one `bagflow run -j N`, or use `flock` for a mutex"
    ),
    "--shebang --hashbang --shebangwrap --embed": 'write a shell script that calls: bagflow run COMMAND ::: "$@"',
    "-J --profile": "write the options out, or keep them in a shell alias",
    "-V --version --minversion": "use `bagflow --version`",
    "--shellcompletion": 'use eval "$(_BAGFLOW_COMPLETE=bash_source bagflow)"',
    "-D --debug": "use `bagflow explain BAG`",
    "--pipepart": "use --pipe, with the file as standard input",
    "--roundrobin --round --blocktimeout --bt": "use --pipe without it, which starts a task for each block",
    "--regexp --regex": "give --recstart and --recend as plain text",
    "--removerecsep --rrs": "remove the separator in the command, as with sed",
    "--cat --fifo": "use --pipe, and give the command /dev/stdin as its file",
    "--tee": "save the input in a file, and let each task read it",
    "--shard --bin --groupby": "split the input into files first, as with awk '{print > $1}', and give those as values",
}


def spelling(name: str) -> str:
    return _SPELLINGS.get(name, name)


def warn_of_defaults(warn: Callable[[str], None]) -> None:
    """GNU parallel reads options from $PARALLEL and from its configuration files."""
    if _has_options(os.environ.get("PARALLEL", "")):
        warn("bagflow does not read the options in $PARALLEL; give them on the command line, or unset it")
    for path in _configuration_files():
        with contextlib.suppress(OSError):
            if os.path.isfile(path):
                with open(path, errors="replace") as file:
                    if _has_options(file.read(_CONFIGURATION_CHARACTERS)):
                        warn(f"bagflow does not read GNU parallel's options in {path}; give them on the command line")


def _configuration_files() -> list[str]:
    """The user's own. Those of the system are not the user's to change, and so would warn forever."""
    home, own, xdg = os.path.expanduser("~"), os.environ.get("PARALLEL_HOME"), os.environ.get("XDG_CONFIG_HOME")
    directories = dict.fromkeys([own, xdg and os.path.join(xdg, "parallel"), os.path.join(home, ".parallel")])
    return [*(os.path.join(each, "config") for each in directories if each), os.path.join(home, ".parallelrc")]


def _has_options(text: str) -> bool:
    """Whether it has any that change what a run does. Other programs use $PARALLEL for a number."""
    words = (word for line in text.splitlines() if not line.lstrip().startswith("#") for word in line.split())
    given = [word for word in words if _unhyphenated(word) not in _HARMLESS]
    return bool(given) and given[0].startswith("-")


def _unhyphenated(option: str) -> str:
    return option[:2] + option[2:].replace("-", "")


class BagCommand(click.Command):
    """A command that tells users of GNU parallel what to write in place of its options."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            name = _unhyphenated(error.option_name)
            for options, advice in _ADVICE.items():
                if name in options.split():
                    raise click.UsageError(f"{error.option_name} is GNU parallel's option; {advice}.", ctx) from None
            raise
