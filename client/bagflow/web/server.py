"""Serves the page."""

import contextlib
import functools
import ipaddress
import logging
import os
import socket
from collections.abc import AsyncIterator
from importlib import resources

from aiohttp import web

from bagflow.connecting.target import MeshTarget
from bagflow.errors import InputError, as_input_error
from bagflow.web.guard import Guard, add_headers
from bagflow.web.views import actions, bags, mesh, tasks
from bagflow.web.views.filters import TEMPLATES
from bagflow.web.views.visit import Site
from bagflow.web.watching.mesh import MeshWatch
from bagflow_common.units import format_address, parse_address

_STATIC_TYPES = {
    "page.css": "text/css",
    "charts.css": "text/css",
    "page.js": "text/javascript",
    "morph.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}
_BAG, _TASK = "/bags/{bag}", r"/bags/{bag}/tasks/{task:[0-9]{1,9}}"
_MAX_BODY_BYTES = 4096

# aiohttp would log each malformed request, with a traceback that may quote the token.
_silent = logging.Logger("bagflow.web", logging.CRITICAL)


@contextlib.asynccontextmanager
async def serving_page(
    connect: str | None = None, *, key_file: str | os.PathLike[str] | None = None, listen: str = "127.0.0.1:0"
) -> AsyncIterator[str]:
    """Serve the live page of a mesh, as `bagflow web` does, and give its address. Raises UnreachableError."""
    target = MeshTarget(connect, key_file=key_file)
    if not target.address:
        raise InputError("there is no mesh to show; give its address, or set BAGFLOW_CONNECT")
    with as_input_error("--listen: "):
        host, port = parse_address(listen, listening=True)
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(_listen(host, port))
        bound, port = ipaddress.ip_address(listener.getsockname()[0]), listener.getsockname()[1]
        stack.push_async_callback(target.close)
        watch = await stack.enter_async_context(MeshWatch(await target.open()))
        guard = Guard(host, bound.is_loopback)
        runner = web.AppRunner(
            _application(Site(guard, target, watch)), access_log=None, logger=_silent, shutdown_timeout=1.0
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener).start()
        if not bound.is_loopback:
            logging.getLogger("bagflow").warning(
                "the page and its token cross the network unencrypted; a port forwarded by `ssh -L` is safer"
            )
        yield f"http://{format_address(socket.gethostname() if bound.is_unspecified else host, port)}{guard.url()}"


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError, TypeError) as error:
        cause = (getattr(error, "strerror", None) or "that is no host name").partition(" (while")[0]
        raise InputError(f"cannot listen on {format_address(host, port)}: {cause}") from None


def _application(site: Site) -> web.Application:
    app = web.Application(middlewares=[site.guard.middleware()], client_max_size=_MAX_BODY_BYTES)
    app.on_response_prepare.append(add_headers)
    for name in TEMPLATES.list_templates():  # compiling one takes longer than any view
        TEMPLATES.get_template(name)
    for name, content_type in _STATIC_TYPES.items():
        content = resources.files("bagflow.web").joinpath("static", name).read_bytes()
        app.router.add_get(f"/static/{name}", functools.partial(_static, content, content_type))
    for path, view in {
        "/": mesh.mesh,
        "/agent": mesh.agent,
        "/bags": bags.bags,
        _BAG: bags.bag,
        _TASK: tasks.task,
        _TASK + "/{stream:stdout|stderr}": tasks.whole_output,
        _TASK + "/files/{file:[0-9]{1,9}}": tasks.file,
        "/{other:.*}": mesh.nothing,
    }.items():
        app.router.add_get(path, site.handler(view), allow_head=False)
    for path in (_BAG + "/{action:cancel|retry|forget}", _TASK + "/{action:cancel}"):
        app.router.add_post(path, site.handler(actions.act))
    return app


async def _static(content: bytes, content_type: str, request: web.Request) -> web.Response:
    """A browser may keep it, since the token in its address changes with each start."""
    headers = {"Cache-Control": "private, max-age=86400"}
    return web.Response(body=content, content_type=content_type, charset="utf-8", headers=headers)
