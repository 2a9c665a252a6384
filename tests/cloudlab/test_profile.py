import ast
import json
from ipaddress import ip_interface

import pytest

from cloudlab.rspec import REPOSITORY, request, run_profile


def test_the_default_is_three_shaped_sites_in_one_cluster():
    nodes, links = request()
    assert list(nodes) == [f"site{site}-node{number}" for site in (1, 2, 3) for number in (1, 2, 3)]
    assert {(node.site, node.hardware) for node in nodes.values()} == {(None, None)}
    assert all(node.image.endswith("UBUNTU24-64-STD") for node in nodes.values())
    assert nodes["site2-node3"].command == "sudo bash /local/repository/cloudlab/start.sh 2 3 3 3 decentralized"
    assert list(links) == ["site1", "site2", "site3", "link12", "link13", "link23"]
    assert list(links["site2"].addresses) == ["site2-node1", "site2-node2", "site2-node3"]
    assert links["site2"].shaping == []
    assert list(links["link13"].addresses) == ["site1-node1", "site3-node1"]
    assert links["link13"].shaping == [("25", "1000000")] * 2
    assert all(link.multiplexed for link in links.values())


def test_each_pair_of_sites_may_have_its_own_delay():
    nodes, links = request(delay_ms="10, 40,0", bandwidth_mbit=100, hardware="d430", overlay="centralized")
    assert [links[name].shaping for name in ("link12", "link13", "link23")] == [
        [(latency, "100000")] * 2 for latency in ("10", "40", None)
    ]
    assert all(node.hardware == "d430" and node.command.endswith(" centralized") for node in nodes.values())


def test_real_clusters_add_no_delay_and_no_link_spans_more_than_two():
    nodes, links = request(setting="clusters", nodes_per_site=2, hardware="xl170,c220g5,c6420")
    assert {(name[:5], node.site, node.hardware) for name, node in nodes.items()} == {
        ("site1", "site1", "xl170"),
        ("site2", "site2", "c220g5"),
        ("site3", "site3", "c6420"),
    }
    for name, link in links.items():
        between_sites = name.startswith("link")
        assert len({nodes[node].site for node in link.addresses}) == 1 + between_sites
        assert link.shaping == [(None, "1000000")] * 2 * between_sites


@pytest.mark.parametrize(("sites", "nodes_per_site", "link_count"), [(1, 1, 0), (1, 2, 1), (2, 1, 1), (9, 250, 45)])
def test_every_link_has_a_subnet_of_its_own(sites, nodes_per_site, link_count):
    nodes, links = request(sites=sites, nodes_per_site=nodes_per_site)
    assert (len(nodes), len(links)) == (sites * nodes_per_site, link_count)
    members = [[ip_interface(address) for address in link.addresses.values()] for link in links.values()]
    assert all(len(set(link)) == len(link) > 1 and len({end.network for end in link}) == 1 for link in members)
    assert len({link[0].network for link in members}) == link_count


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("sites", 10, "from 1 to 9"),
        ("nodes_per_site", 0, "from 1 to 250"),
        ("delay_ms", "1", "from 2 to 1000"),
        ("delay_ms", "25ms", "whole number"),
        ("delay_ms", "10,20", "or 3: one for each pair"),
        ("hardware", "xl170 c220g5", "with commas"),
    ],
)
def test_the_portal_is_told_which_parameter_is_wrong(name, value, message):
    done = run_profile(**{name: value})
    (error,) = json.loads(done.stderr)
    assert done.returncode == 101
    assert error["params"] == [name]
    assert message in error["message"]


def test_the_profile_stands_alone_and_avoids_what_python_2_lacks():
    source = (REPOSITORY / "profile.py").read_text(encoding="ascii")
    parts = list(ast.walk(ast.parse(source)))
    imports = {alias.name.split(".")[0] for part in parts if isinstance(part, ast.Import) for alias in part.names}
    assert imports == {"geni", "itertools", "re"}
    newer = ast.ImportFrom | ast.JoinedStr | ast.NamedExpr | ast.AnnAssign | ast.Starred
    assert not [part for part in parts if isinstance(part, newer) or getattr(part, "annotation", None)]
