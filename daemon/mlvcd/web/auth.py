"""Access control: token authentication, and protection against cross-site requests and DNS rebinding."""

import ipaddress
import secrets
import socket

from aiohttp import web
from aiohttp.typedefs import Handler

SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


async def add_security_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(SECURITY_HEADERS)


class AuthMiddleware:
    """Uses no cookies, because a browser also sends those in cross-site requests and to other ports."""

    def __init__(self, token: str, host: str) -> None:
        self._token = token.encode()
        hostname = socket.gethostname().lower()
        self._allowed_hosts = {"localhost", host.lower(), hostname, f"{hostname.partition('.')[0]}.local"}

    @web.middleware
    async def authorize_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            host = request.url.host or ""
        except ValueError:
            host = ""
        if not (_is_ip_address(host) or host.lower() in self._allowed_hosts):  # DNS rebinding
            raise web.HTTPForbidden(text="The host name is not allowed; use the server's IP address.\n")
        origin, headers = request.headers.get("Origin"), request.headers
        is_navigation = request.path == "/" and headers.get("Sec-Fetch-Dest") == "document"
        is_cross_site = headers.get("Sec-Fetch-Site") in ("cross-site", "same-site") and not is_navigation
        if is_cross_site or (origin is not None and origin.partition("://")[2] != request.host):
            raise web.HTTPForbidden(text="Cross-site requests are not allowed.\n")
        token = request.query.get("token") or headers.get("Authorization", "").removeprefix("Bearer ")
        if not secrets.compare_digest(token.encode(errors="replace"), self._token):
            text = "The token is missing or invalid; use the full URL from `mlvcd serve` or `mlvcd status`.\n"
            raise web.HTTPUnauthorized(text=text, headers={"WWW-Authenticate": "Bearer"})
        return await handler(request)
