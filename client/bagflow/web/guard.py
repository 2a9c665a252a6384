"""Who may use the page, and what a browser may do with it.

The token is in every address and never in a cookie, since a browser would send a cookie to every port of the host,
and so to the servers of other users. It follows that a request from another site's page carries no authority.
"""

import hmac
import ipaddress
import secrets
import socket
from urllib.parse import quote, urlencode

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Server": "bagflow",
}


class Guard:
    """Makes the page's addresses, and refuses requests that did not come from one."""

    def __init__(self, listen_host: str, is_loopback: bool) -> None:
        self.token = secrets.token_urlsafe(24)
        self._is_loopback = is_loopback
        self._names = {"localhost", listen_host.lower()}
        if not is_loopback:
            self._names |= {socket.gethostname().lower(), socket.getfqdn().lower()}

    def url(self, *segments: object, **query: object) -> str:
        """Parameters that are empty are left out."""
        path = "/".join(quote(str(segment), safe="") for segment in segments)
        return f"/{path}?{urlencode({name: value for name, value in query.items() if value} | {'token': self.token})}"

    def middleware(self) -> Middleware:
        @web.middleware
        async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
            if refusal := self._refusal(request):
                raise web.HTTPForbidden(text=refusal + "\n")
            return await handler(request)

        return check

    def _refusal(self, request: web.Request) -> str:
        if not self._is_own_host(request.headers.get("Host", "")):
            return "This page is not served under that host name. Use the one that `bagflow web` printed, or localhost."
        if not hmac.compare_digest(request.query.get("token", "").encode(errors="replace"), self.token.encode()):
            return "This page needs its token. Open the whole address that `bagflow web` printed when it last started."
        if _is_from_another_site(request):
            return "Another site's page cannot use this one."
        return ""

    def _is_own_host(self, header: str) -> bool:
        """Another name may be one that a stranger has pointed here. The port is free, as SSH may forward any."""
        host = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
        try:
            return ipaddress.ip_address(host).is_loopback or not self._is_loopback
        except ValueError:
            return host.lower() in self._names


def _is_from_another_site(request: web.Request) -> bool:
    """Following a link is allowed, since it changes nothing and shows the other site nothing."""
    headers = request.headers
    if request.method == "GET" and headers.get("Sec-Fetch-Dest") == "document":
        return False
    if "Origin" in headers and headers["Origin"].partition("://")[2] != headers["Host"]:
        return True
    return headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
