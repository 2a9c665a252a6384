"""Types the tutorial's commands into shells on four machines, which share a network but no home directory."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

from support.harness import wait_until
from support.isolation import isolated, mount_tmpfs, with_hidden
from support.machines import ip

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
ADDRESSES = {name: f"10.9.0.{number}" for number, name in enumerate(["laptop", "lab1", "lab2", "lab3"], 1)}
# These machines run no sshd. The stand-in reads the other machine's home through a process there.
SCP = """#!/bin/sh
exec cp "$1" "/proc/$(cat /run/"${2%%:*}".pid)/root$HOME/${2#*:}" "$3"
"""
# The page says that these differ from run to run: ids and the choice of machines.
VARYING = re.compile(r"\b([0-9a-f]{12}|(?<=on )lab\d)\b")


def steps():
    """Each command of the page, with its machine and the text below it."""
    for file, language, block in re.findall(r"(?:`([\w.]+)`:\n\n)?```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        if language == "console":
            for step in re.split(r"^(?=\w+\$ )", block, flags=re.MULTILINE)[1:]:
                yield re.fullmatch(r"(\w+)\$ (.*?)\n(.*)", step, re.DOTALL).groups()
        else:
            assert file, f"the page does not say where to save this:\n{block}"
            yield "laptop", f"cat > {file} <<'END'\n{block}END", ""


def matches(shown, printed):
    """As in doctest, `...` stands for any text, and the amount of white space does not count."""
    shown, printed = (VARYING.sub("?", text) for text in (shown, printed))
    return doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)


class Terminal:
    """A shell on a new machine."""

    def __init__(self, name, folder):
        ip(f"netns add {name}")
        ip(f"link add {name} master lan up type veth peer name eth0 netns {name}")
        for line in (f"address add {ADDRESSES[name]}/24 dev eth0", "link set eth0 up", "link set lo up"):
            ip(f"-n {name} {line}")
        self._screen, self._status = folder / f"{name}.screen", folder / f"{name}.status"
        home = folder / "home"
        home.mkdir(exist_ok=True)
        path = os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])
        with self._screen.open("a") as screen:
            self._shell = subprocess.Popen(
                ["ip", "netns", "exec", name, "unshare", "--uts", *with_hidden(home, ["bash"], size="1g")],
                stdin=subprocess.PIPE,
                stdout=screen,
                stderr=screen,
                env={"HOME": str(home), "PATH": path, "LANG": "C.UTF-8"},
                text=True,
            )
        Path(f"/run/{name}.pid").write_text(str(self._shell.pid))
        assert self.type(f"hostname {name} && cd") == 0, self.printed()

    def type(self, command):
        """Returns its exit status."""
        self._screen.write_text("")
        self._status.write_text("")
        print(f"{{ {command}\n}} < /dev/null; echo $? > {self._status}", file=self._shell.stdin, flush=True)
        return int(wait_until(self._status.read_text, command))

    def printed(self):
        return self._screen.read_text()


@isolated(network=True)
def test_the_commands_print_what_the_page_shows(tmp_path):
    mount_tmpfs("/run")
    (tmp_path / "hosts").write_text("".join(f"{address} {name}\n" for name, address in ADDRESSES.items()))
    subprocess.run(["mount", "--bind", tmp_path / "hosts", "/etc/hosts"], check=True)
    (tmp_path / "scp").write_text(SCP)
    (tmp_path / "scp").chmod(0o755)
    ip("link add lan up type bridge")
    terminals = {name: Terminal(name, tmp_path) for name in ADDRESSES}

    for machine, command, shown in steps():
        terminal = terminals[machine]
        status = terminal.type(command)
        if command.endswith("&"):
            wait_until(terminal.printed, command)
        assert matches(shown, terminal.printed()), f"{machine}$ {command}\n{terminal.printed()}"
        assert status == (1 if "failed" in shown else 0), command
        if "--join" in command:
            # A person takes longer to type the next command than an agent takes to join.
            terminal.type("until grep -q 'joined the mesh' agent.log; do sleep 0.05; done")
    for machine in ("lab2", "lab3"):
        assert terminals[machine].type("wait $!") == 0
        assert terminals[machine].type("test ! -e primes") == 0
