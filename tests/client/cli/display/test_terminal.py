"""`top` and the progress bar in a real pseudo-terminal, whose screen an emulator keeps."""

import os
import re
import select
import signal
import termios

import pyte
import pytest

from bagflow import Overview
from bagflow.cli.display.dashboard import Dashboard
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.client_pb2 import BAG_STATE_RUNNING, BagStatus, Peer, PeerLink, Share
from support.harness import wait_until

AWAIT_GO = "until [ -e go ]; do sleep 0.05; done"


class Terminal:
    def __init__(self):
        self.ours, self.theirs = os.openpty()
        self.screen = pyte.Screen(80, 24)
        self.received = b""
        self._stream = pyte.ByteStream(self.screen)
        self.resize(80, 24)

    def resize(self, columns, rows):
        termios.tcsetwinsize(self.theirs, (rows, columns))
        self.screen.resize(rows, columns)

    def spawn(self, mesh, *arguments):
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs)
        return mesh.spawn(*arguments, env={"TERM": "xterm", "COLUMNS": "", "LINES": ""}, **ends)

    def text(self):
        while select.select([self.ours], [], [], 0)[0]:
            self.received += (data := os.read(self.ours, 65536))
            self._stream.feed(data)
        return "\n".join(line.rstrip() for line in self.screen.display)

    def wait_for(self, pattern):
        return wait_until(lambda: re.search(pattern, self.text(), re.MULTILINE), pattern)


@pytest.fixture
def terminal():
    terminal = Terminal()
    yield terminal
    print(terminal.text())
    os.close(terminal.ours)
    os.close(terminal.theirs)


def test_top_follows_the_mesh_and_puts_the_terminal_back(mesh, terminal):
    mesh.start("--label", "site=lab")
    far = mesh.start("--label", "site=[red]\u96f2")
    modes = termios.tcgetattr(terminal.theirs)
    top = terminal.spawn(mesh, "top")
    terminal.wait_for("^2 agents, 2 slots: 0 running")
    mesh.submit("--name", "[b]x\x1b]0;t\x07", "--range", "1-3000", "sleep 0.2; : {}")
    mesh.submit("--name", "huge", "--cores", 64, "true", ":::", 1)
    terminal.wait_for(r"^\[b\]x\\x1b\]0;t\\x07 +\d+ +3,000 +[12] +0 +[\d.]+ +\d+m\d\ds +running$")
    terminal.wait_for(r"^huge .* fits nowhere$")
    terminal.wait_for(r"^lab +1 +1/1 +[\d,]+ +\[red\]\u96f2 [\d.]+m?s$")
    assert terminal.screen.title == ""

    terminal.resize(60, 13)
    top.send_signal(signal.SIGWINCH)
    far.stop()
    terminal.wait_for("^1 agent, 1 slot(.|\n)*^a1 +1/1")
    mesh.agent("a1").kill()
    terminal.wait_for("^OUT OF DATE")
    os.write(terminal.ours, b"q")
    terminal.text()
    assert top.wait() == 0
    terminal.text()
    assert terminal.received.rfind(b"\x1b[?1049l") > terminal.received.rfind(b"\x1b[?1049h") >= 0
    assert not terminal.screen.cursor.hidden
    assert termios.tcgetattr(terminal.theirs) == modes
    assert os.get_blocking(terminal.theirs)


def test_top_without_a_terminal_prints_one_snapshot(shared):
    lines = shared.run("top").stdout.splitlines()
    assert lines[0].startswith("3 agents, 6 slots")
    assert [line.split()[0] for line in lines[-4:]] == ["AGENT", "a1", "a2", "a3"]
    (snapshot,) = shared.json("top")
    assert (snapshot.keys(), len(snapshot["peers"])) == ({"bags", "peers", "links"}, 3)


def test_the_progress_bar_and_status_show_the_keepers_eta(shared, terminal):
    """No task has ended, so a rate could tell nothing."""
    bag = shared.submit("--estimate", "1h", "--max-running", 1, f"{AWAIT_GO}; : {{}}", ":::", 1, 2, 3)
    wait = terminal.spawn(shared, "wait", bag)
    terminal.wait_for(r"0/3 \[\d\d:\d\d<(2:5\d:\d\d|3:00:00)")
    assert 10_000 < shared.json("status", bag)[0]["eta_s"] <= 10_800
    (shared.cwd / "go").touch()
    assert wait.wait() == 0


@pytest.mark.parametrize(("columns", "rows"), [(80, 24), (200, 60), (20, 3)])
def test_a_thousand_agents_fit_the_screen(columns, rows):
    peers = [
        Peer(
            agent=AgentInfo(id=n, name=f"{'compute.' * 9}{n:04}", slots=128, labels={"site": f"site-{n % 40}"}),
            running=128,
            queued=20_000,
            links=[PeerLink(peer=(n + step) % 1000, rtt_s=0.03) for step in (-2, -1, 1, 2)],
            storage_trouble="the disk is full" * (n == 777),
        )
        for n in range(1000)
    ]
    bags = [
        BagStatus(
            bag=f"{n:012}", state=BAG_STATE_RUNNING, keeper="k", total=10**7, eta_s=4000, shares=[Share(running=2560)]
        )
        for n in range(50)
    ]
    dashboard = Dashboard(Overview(peers, bags), 0)
    bags[0].succeeded = 1_234_560
    dashboard.update(Overview(peers, bags), 10)
    text = dashboard.render(columns, rows, "ascii").plain
    assert len(lines := text.split("\n")) == rows
    assert max(map(len, lines)) <= columns
    if columns >= 80:
        assert lines[0] == "1,000 agents, 128,000 slots: 128,000 running, 20,000,000 queued, 123,456 tasks/s"
        assert lines[4].split() == ["0" * 12, "1,234,560", "10,000,000", "2,560", "0", "123,456", "1h06m", "running"]
        assert re.search(r"^AGENT.*\ncompute\S*0777 +128/128 +20,000 .* STORAGE", text, re.MULTILINE)
        assert re.fullmatch(r"and 9\d\d more agents", lines[-1])
