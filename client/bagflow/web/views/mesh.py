"""The whole mesh, and one agent."""

from aiohttp import web

from bagflow.errors import NotFoundError
from bagflow.web.charts.mesh_map import NARROW, WIDE, MeshMap, site_colours
from bagflow.web.views.visit import Visit
from bagflow_common.text import excerpt

_AGENTS_PER_PAGE = 50
_BAGS_SHOWN = 5


async def mesh(visit: Visit) -> web.Response:
    snapshot = await visit.snapshot()
    running, ended = snapshot.overview.ranked_bags()
    text, first = visit.search_text, visit.number("first")
    names = [name for name, site in snapshot.site_of.items() if text.lower() in f"{name}\n{site}".lower()]
    rates = [rate for bag in running if (rate := visit.watch.rates.per_s(bag.bag)) is not None]
    return visit.render(
        "mesh.html",
        maps={"wide": MeshMap(snapshot, WIDE), "narrow": MeshMap(snapshot, NARROW)},
        colours=site_colours(snapshot.sites),
        bags=[*running, *ended][:_BAGS_SHOWN],
        running_bags=len(running),
        rate=sum(rates) if rates else None,
        troubles=[(name, note) for name in snapshot.site_of if (note := snapshot.trouble_of(name))],
        names=names,
        text=text,
        first=first if first < len(names) else 0,
        page_size=_AGENTS_PER_PAGE,
    )


async def agent(visit: Visit) -> web.Response:
    snapshot, name = await visit.snapshot(), visit.request.query.get("name", "")
    if name not in snapshot.peers:
        raise NotFoundError(f"the mesh has no agent {excerpt(name)}; it may have left")
    ends = ((it.rtt_ms, it.b if it.a == name else it.a) for it in snapshot.overview.links if name in (it.a, it.b))
    shares = [(bag, share) for bag in snapshot.bags.values() for share in bag.shares if share.agent == name]
    return visit.render(
        "agent.html",
        peer=snapshot.peers[name],
        colours=site_colours(snapshot.sites),
        links=sorted(ends, key=lambda end: (round(end[0] / 10), end[1])),
        shares=[(snapshot.statuses[bag.bag], share) for bag, share in shares],
    )


async def nothing(visit: Visit) -> web.Response:
    await visit.snapshot()
    raise NotFoundError("there is no page at this address")
