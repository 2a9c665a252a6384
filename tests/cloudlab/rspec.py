"""What profile.py asks CloudLab for."""

import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

from support.isolation import require

REPOSITORY = Path(__file__).parents[2]


@dataclass
class Node:
    site: str | None
    hardware: str | None
    image: str
    command: str


@dataclass
class Link:
    addresses: dict[str, str]  # of each node on it, with the netmask
    shaping: list[tuple[str | None, str | None]]  # latency and capacity, for each direction
    multiplexed: bool


def run_profile(**parameters):
    require(find_spec("geni"), "geni-lib is not installed")
    options = [f"--{name}={value}" for name, value in parameters.items()]
    script = Path(__file__).with_name("run_profile.py")
    return subprocess.run([sys.executable, "-P", script, *options], capture_output=True, text=True)


def request(**parameters):
    """The nodes and the links, each by name."""
    done = run_profile(**parameters)
    assert done.returncode == 0, done.stderr
    root = ElementTree.fromstring(done.stdout)
    nodes, interfaces = {}, {}
    for node in root.iterfind("{*}node"):
        nodes[node.get("client_id")] = Node(
            _attribute(node, "site", "id"),
            _attribute(node, "hardware_type", "name"),
            _attribute(node, "disk_image", "name"),
            _attribute(node, "execute", "command"),
        )
        for interface in node.iterfind("{*}interface"):
            address = f"{_attribute(interface, 'ip', 'address')}/{_attribute(interface, 'ip', 'netmask')}"
            interfaces[interface.get("client_id")] = node.get("client_id"), address
    links = {
        link.get("client_id"): Link(
            dict(interfaces.pop(reference.get("client_id")) for reference in link.iterfind("{*}interface_ref")),
            [(shaping.get("latency"), shaping.get("capacity")) for shaping in link.iterfind("{*}property")],
            _attribute(link, "link_multiplexing", "enabled") == "true",
        )
        for link in root.iterfind("{*}link")
    }
    assert not interfaces, "every interface is on exactly one link"
    return nodes, links


def _attribute(element, tag, name):
    found = element.find(f".//{{*}}{tag}")
    return None if found is None else found.get(name)
