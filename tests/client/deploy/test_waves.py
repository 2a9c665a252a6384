"""Which agents may stop together."""

from bagflow.deploy.launches import LaunchRecord
from bagflow.deploy.waves import safe_to_stop
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.client_pb2 import BagStatus, Peer, PeerLink


def wave(links, holders, going="abc"):
    """Agents are letters, and `s` stays. The first holder is the keeper."""
    peers = [
        Peer(
            agent=AgentInfo(id=ord(name), name=f"h-{name}"),
            links=[PeerLink(peer=ord(link.replace(name, ""))) for link in links.split() if name in link],
        )
        for name in sorted(set(links) - {" "})
    ]
    bag = BagStatus(keeper=f"h-{holders[0]}", copies=[f"h-{name}" for name in holders[1:]])
    launches = [LaunchRecord("ssh", "", "m", "", id=name) for name in going]
    return "".join(launch.id for launch in safe_to_stop(launches, [bag], peers, "h-s".__eq__))


def test_a_bag_keeps_a_holder():
    assert wave("sa sb sc", "abc") == "bc"
    assert wave("sa sb sc", "abs") == "bca"


def test_a_copy_that_has_left_is_no_holder():
    assert wave("sa sb sc", "ax") == "bc"
    assert wave("sa sb sc", "x") == ""


def test_the_last_holder_keeps_its_way_to_the_agents_that_stay():
    assert wave("sa ab sc", "b") == "c"
    assert wave("sa ab sc", "ba") == "cb"
