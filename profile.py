"""A bagflow mesh over several sites: one cluster with shaped links, or several real clusters.

Each site is a LAN. Its first node has a link to the first node of every other site, and routes for the rest.

Instructions:
Wait until the start-up scripts have finished, log in to any node, and try:

    bagflow peers
    bagflow run --range 1-1000 'sleep 0.1; echo {} on $BAGFLOW_AGENT'

`journalctl -u bagflow` shows a node's log. The repository's `docs/cloudlab.md` says more.
"""

# The portal reads this file alone, and may run it under Python 2.7.
# ruff: noqa: UP031

import itertools
import re

import geni.portal as portal
import geni.rspec.igext  # noqa: F401  (gives nodes their Site method)
import geni.rspec.pg as pg

IMAGE = "urn:publicid:IDN+emulab.net+image+emulab-ops//UBUNTU24-64-STD"
NETMASK = "255.255.255.0"
MAX_SITES = 9  # A link's subnet is named by one digit for each of its sites.
MAX_NODES_PER_SITE = 250
MIN_DELAY_MS = 2  # Emulab shapes nothing shorter.
MAX_DELAY_MS = 1000


def define_parameters(context):
    kind = portal.ParameterType
    settings = [("shaped", "One cluster, with shaped links between its sites"), ("clusters", "A real cluster per site")]
    overlays = ["decentralized", "centralized", "random"]
    context.defineParameter("setting", "Where the sites are", kind.STRING, "shaped", settings)
    context.defineParameter("sites", "Sites", kind.INTEGER, 3)
    context.defineParameter("nodes_per_site", "Nodes per site", kind.INTEGER, 3)
    context.defineParameter(
        "hardware",
        "Hardware type",
        kind.STRING,
        "",
        longDescription="Empty for any, one type for all sites, or one for each site: xl170,c220g5,c6420.",
    )
    context.defineParameter("overlay", "Overlay builder", kind.STRING, overlays[0], overlays)
    context.defineParameter(
        "delay_ms",
        "One-way delay between sites, in ms",
        kind.STRING,
        "25",
        longDescription="One number, or one for each pair of sites in the order 1-2,1-3,2-3. Real clusters ignore it.",
    )
    context.defineParameter("bandwidth_mbit", "Bandwidth between two sites, in Mbit/s", kind.INTEGER, 1000)


def refuse(context, name, message):
    context.reportError(portal.ParameterError(message, [name]), immediate=True)


def one_or_each(context, parameters, name, count, what):
    """A parameter's comma-separated items, where a single item stands for all."""
    items = [item.strip() for item in getattr(parameters, name).split(",")]
    if len(items) not in (1, count):
        refuse(context, name, "Give one value, or %d: one for each %s." % (count, what))
    return items * count if len(items) == 1 else items


def check_ranges(context, parameters):
    for name, highest in (("sites", MAX_SITES), ("nodes_per_site", MAX_NODES_PER_SITE), ("bandwidth_mbit", 100000)):
        if not 1 <= getattr(parameters, name) <= highest:
            refuse(context, name, "It must be from 1 to %d." % highest)


def hardware_types(context, parameters):
    types = one_or_each(context, parameters, "hardware", parameters.sites, "site")
    if not all(re.match(r"[-\w.]*$", name) for name in types):
        refuse(context, "hardware", "Separate the hardware types with commas.")
    return types


def delays_ms(context, parameters, link_count):
    if parameters.setting == "clusters":
        return [0] * link_count
    items = one_or_each(context, parameters, "delay_ms", link_count, "pair of sites")
    delays = [int(item) if re.match(r"[0-9]{1,9}$", item) else -1 for item in items]
    if not all(delay == 0 or MIN_DELAY_MS <= delay <= MAX_DELAY_MS for delay in delays):
        refuse(context, "delay_ms", "A delay is 0, or a whole number from %d to %d." % (MIN_DELAY_MS, MAX_DELAY_MS))
    return delays


def attach(link, node, address):
    interface = node.addInterface()
    interface.addAddress(pg.IPv4Address(address, NETMASK))
    link.addInterface(interface)


def share_interface(link):
    """A gateway has more links than most hardware has interfaces."""
    link.link_multiplexing = True
    link.vlan_tagging = True


def add_site(request, parameters, site, hardware):
    """Returns the site's gateway. cloudlab/start.sh follows the same plan of addresses."""
    nodes = []
    for number in range(1, parameters.nodes_per_site + 1):
        node = request.RawPC("site%d-node%d" % (site, number))
        node.disk_image = IMAGE
        if hardware:
            node.hardware_type = hardware
        if parameters.setting == "clusters":
            node.Site("site%d" % site)
        arguments = (site, number, parameters.sites, parameters.nodes_per_site, parameters.overlay)
        node.addService(pg.Execute("bash", "sudo bash /local/repository/cloudlab/start.sh %d %d %d %d %s" % arguments))
        nodes.append(node)
    if len(nodes) > 1:
        lan = request.LAN("site%d" % site)
        lan.best_effort = True
        share_interface(lan)
        for number, node in enumerate(nodes, 1):
            attach(lan, node, "10.10.%d.%d" % (site, number))
    return nodes[0]


def main():
    context = portal.Context()
    define_parameters(context)
    parameters = context.bindParameters()
    check_ranges(context, parameters)
    # A link for each pair, since CloudLab lets one link or LAN span two clusters at most.
    pairs = list(itertools.combinations(range(1, parameters.sites + 1), 2))
    types = hardware_types(context, parameters)
    delays = delays_ms(context, parameters, len(pairs))

    request = context.makeRequestRSpec()
    gateways = {site: add_site(request, parameters, site, hardware) for site, hardware in enumerate(types, 1)}
    for index, (near, far) in enumerate(pairs):
        link = request.Link("link%d%d" % (near, far))
        link.bandwidth = parameters.bandwidth_mbit * 1000
        link.latency = delays[index]
        share_interface(link)
        for site in (near, far):
            attach(link, gateways[site], "10.20.%d%d.%d" % (near, far, site))
    context.printRequestRSpec(request)


if __name__ == "__main__":
    main()
