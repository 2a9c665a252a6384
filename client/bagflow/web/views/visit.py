"""What every view has to work with, and how it becomes a response."""

import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler
from markupsafe import escape

from bagflow.api.naming import LAST, exactly, loosely, may_start_an_id
from bagflow.connecting.target import MeshTarget
from bagflow.errors import Error, InputError, NotFoundError
from bagflow.web.guard import Guard
from bagflow.web.views.filters import TEMPLATES
from bagflow.web.watching.bag import BagWatch
from bagflow.web.watching.mesh import MeshWatch, Snapshot
from bagflow.web.watching.reading import Patience
from bagflow_common.text import excerpt

# What takes longer is filled in by the page's next update.
_OPEN_WITHIN_S, _UPDATE_WITHIN_S = 0.4, 1.5
_MAX_NUMBER = 2**32 - 1
_SEARCH_CHARACTERS = 200


def http_status(error: Error) -> int:
    return 404 if isinstance(error, NotFoundError) else 400 if isinstance(error, InputError) else 503


@dataclass(frozen=True, slots=True)
class Site:
    """What lasts as long as the server."""

    guard: Guard
    target: MeshTarget
    watch: MeshWatch

    def handler(self, view: Callable[["Visit"], Awaitable[web.StreamResponse]]) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            visit = Visit(self, request)
            try:
                return await view(visit)
            except Error as error:
                status = http_status(error)
                return visit.render("error.html", status=status, is_missing=status == 404, message=str(error))
            except (web.HTTPException, ConnectionError):
                raise
            except Exception as error:
                logging.getLogger("bagflow").exception("the page %s failed: %r", excerpt(request.path), error)
                raise

        return handle


class Visit:
    """One request."""

    def __init__(self, site: Site, request: web.Request) -> None:
        self.site, self.request, self.watch = site, request, site.watch
        is_update = "Bagflow-Update" in request.headers
        self.patience = Patience(time.monotonic() + (_UPDATE_WITHIN_S if is_update else _OPEN_WITHIN_S), not is_update)

    @property
    def search_text(self) -> str:
        return self.request.query.get("q", "").strip()[:_SEARCH_CHARACTERS]

    def number(self, name: str) -> int:
        """A parameter of the address. One that is missing or no number is 0."""
        text = self.request.query.get(name, "")
        return min(int(text[:12]), _MAX_NUMBER) if text.isascii() and text.isdigit() else 0

    async def snapshot(self) -> Snapshot:
        await self.watch.snapshot.get(self.patience)
        return self.watch.latest

    async def bag(self) -> BagWatch:
        """The bag in the address. A name, `last` or the start of an id leads to the address with the whole id."""
        text = self.request.match_info["bag"]
        if text not in self.watch.latest.bags:
            self.watch.snapshot.expire()
            bags = list((await self.snapshot()).bags.values())
            meant = exactly(text, bags)
            if not meant and (text == LAST or may_start_an_id(text)):
                meant = loosely(text, bags, is_on_mesh=True, only_looks=True)
            if not meant or (meant[-1].bag != text and self.request.method != "GET"):
                raise NotFoundError(f"the mesh has no bag {excerpt(text)}; it may have been forgotten")
            if meant[-1].bag != text:
                rest = self.request.rel_url.parts[3:]
                query = {name: value for name, value in self.request.query.items() if name in ("q", "state", "first")}
                raise web.HTTPFound(self.site.guard.url("bags", meant[-1].bag, *rest, **query))
        return self.watch.bag(text)

    def render(self, template: str, *, status: int = 200, is_stale: bool = False, **context: object) -> web.Response:
        guard = self.site.guard
        page = TEMPLATES.get_template(template).render(
            url=lambda *segments, **query: escape(guard.url(*segments, **query)),
            token=guard.token,
            mesh=self.watch.latest,
            rates=self.watch.rates,
            trouble=self.watch.trouble,
            is_stale=is_stale or self.watch.snapshot.is_stale,
            **context,
        )
        return web.Response(text=page, status=status, content_type="text/html")
