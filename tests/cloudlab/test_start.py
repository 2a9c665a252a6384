"""Runs the RSpec's start-up commands in network namespaces that are wired as the RSpec says.

The install, the routes and the agents are real. Stand-ins replace geni-get, sudo and systemctl.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from cloudlab.rspec import REPOSITORY, request
from support.harness import wait_until
from support.isolation import isolated, mount_tmpfs, require

STAND_INS = {
    "sudo": 'exec "$@"',
    "geni-get": """
        case $1 in
            user_urn) echo "urn:publicid:IDN+emulab.net+user+${CREATOR:-root}" ;;
            key) printf -- "$EXPERIMENT_KEY" ;;
        esac""",
    "systemctl": """
        [ "$1" = restart ] || exit 0
        $(sed -n 's/^ExecStart=//p' "$DESTDIR/etc/systemd/system/$2") >"$DESTDIR/agent.log" 2>&1 &""",
}


def pem(body):
    return f"-----BEGIN RSA PRIVATE KEY-----\n{body}\n-----END RSA PRIVATE KEY-----\n"


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


class Experiment:
    def __init__(self, directory, **parameters):
        self.directory = directory
        self.nodes, links = request(**parameters)
        mount_tmpfs("/run")  # for the namespaces' names
        for node in self.nodes:
            ip(f"netns add {node}")
            ip(f"-n {node} link set lo up")
            (directory / node).mkdir()
            (directory / node / "opt").symlink_to(directory)  # one install serves all
        control = {node: f"192.0.2.{number}/24" for number, node in enumerate(self.nodes, 1)}
        for name, addresses in [("control", control), *((name, link.addresses) for name, link in links.items())]:
            self._wire(name, addresses)
        tools = directory / "tools"
        tools.mkdir()
        for name, script in STAND_INS.items():
            (tools / name).write_text(f"#!/bin/sh\n{script}\n")
            (tools / name).chmod(0o755)
        (tools / "python3").symlink_to(Path(sys.executable).resolve())
        self._environment = {
            "PATH": f"{tools}:{os.environ['PATH']}",
            "HOME": str(directory),
            "EXPERIMENT_KEY": pem("first"),
            # There is no package index in here, so pip finds the dependencies already installed.
            "PYTHONPATH": str(self._lend_packages()),
            "PIP_NO_INDEX": "1",
            "PIP_NO_BUILD_ISOLATION": "0",  # which pip reads as "off"
        }

    def _wire(self, name, addresses):
        ip(f"link add {name} up type bridge")
        for number, (node, address) in enumerate(addresses.items()):
            ip(f"link add {name}-{number} up master {name} type veth peer name {name} netns {node}")
            ip(f"-n {node} address add {address} dev {name}")
            ip(f"-n {node} link set {name} up")

    def _lend_packages(self):
        packages = self.directory / "packages"
        packages.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "bagflow" not in entry.name and not entry.name.startswith(("pip", "ipaddress")):
                (packages / entry.name).symlink_to(entry)
        return packages

    def run(self, node, command, status=0, **environment):
        root = self.directory / node
        environment = self._environment | {"DESTDIR": str(root)} | environment
        environment["PATH"] = f"{root}/usr/local/bin:{environment['PATH']}"
        arguments = [shutil.which("ip"), "netns", "exec", node, "bash", "-c", command]
        done = subprocess.run(arguments, cwd=root, env=environment, capture_output=True, text=True)
        assert status in (None, done.returncode), done.stderr
        return done

    def boot(self, node, **keywords):
        return self.run(node, self.nodes[node].command.replace("/local/repository", str(REPOSITORY)), **keywords)

    def ask(self, node, command):
        return [json.loads(line) for line in self.run(node, f"bagflow {command} --json", None).stdout.splitlines()]

    def skip_agents(self):
        (self.directory / "bagflow").mkdir()
        (self.directory / "bagflow" / "installed").touch()

    def key(self, node):
        return self.directory / node / "etc/bagflow/mesh.key"


@isolated(network=True)
def test_the_nodes_form_one_mesh_and_run_a_bag(tmp_path):
    require(shutil.which("systemd-analyze"), "systemd is not installed")
    experiment = Experiment(tmp_path, sites=3, nodes_per_site=2, overlay="centralized")
    for node in reversed(experiment.nodes):  # the one that all others join comes last
        experiment.boot(node)
    wait_until(lambda: len(experiment.ask("site3-node2", "peers")) == 6, "all six agents")

    peers = {peer["name"]: peer for peer in experiment.ask("site2-node2", "peers")}
    assert {name: (peer["address"], peer["labels"]["site"]) for name, peer in peers.items()} == {
        name: (f"10.10.{name[4]}.{name[-1]}:7420", name[:5]) for name in experiment.nodes
    }
    for node in experiment.nodes:
        sockets = experiment.run(node, "ss --tcp --all --numeric --no-header").stdout
        assert "192.0.2." not in sockets
        assert sockets.count("LISTEN") == 1
    # The agents could relay, so the routes need a check of their own.
    assert len(experiment.ask("site2-node2", "peers --connect 10.10.3.2:7420")) == 6

    # A task ends only once tasks have started on every node.
    (tmp_path / "seen").mkdir()
    task = f"cd {tmp_path}/seen; touch $BAGFLOW_AGENT; until [ $(ls | wc -l) = 6 ]; do sleep 0.2; done; echo {{}}"
    count = 4 * sum(peer["slots"] for peer in peers.values())
    done = experiment.run("site3-node2", f"bagflow run --keep-order --range 1-{count} '{task}'")
    assert done.stdout.split() == [str(number) for number in range(1, count + 1)]

    unit = tmp_path / "site1-node1/etc/systemd/system/bagflow.service"
    verdict = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (verdict.returncode, "bagflow" in verdict.stderr) == (0, False), verdict.stderr


@isolated(network=True)
def test_the_key_is_private_and_particular_to_the_experiment(tmp_path):
    experiment = Experiment(tmp_path, sites=2, nodes_per_site=1)
    experiment.skip_agents()
    experiment.boot("site1-node1")
    experiment.boot("site2-node1", EXPERIMENT_KEY=pem("first").replace("\n", "\r\n"))
    first, second = experiment.key("site1-node1"), experiment.key("site2-node1")
    assert first.read_text() == second.read_text()
    assert first.stat().st_mode & 0o777 == 0o600
    # A site of one node has no LAN, and is reached all the same.
    assert "via 10.20.12.2" in experiment.run("site1-node1", "ip route get 10.10.2.1").stdout

    experiment.boot("site2-node1", EXPERIMENT_KEY=pem("second"))
    assert first.read_text() != second.read_text()


@isolated(network=True)
def test_a_node_that_is_not_as_expected_starts_no_agent(tmp_path):
    experiment = Experiment(tmp_path, sites=1, nodes_per_site=2)
    experiment.skip_agents()
    node = "site1-node2"
    for answer in ("", "error: try again later\n"):
        assert "gave no private key" in experiment.boot(node, status=1, EXPERIMENT_KEY=answer).stderr
    assert not experiment.key(node).exists()
    assert "has no account" in experiment.boot(node, status=1, CREATOR="no-such-account").stderr
    ip(f"-n {node} address flush dev site1")
    assert "no interface has the experiment address 10.10.1.2" in experiment.boot(node, status=1).stderr
    assert "usage" in experiment.run(node, f"{REPOSITORY}/cloudlab/start.sh 1 2", status=1).stderr
    assert not (tmp_path / node / "agent.log").exists()
