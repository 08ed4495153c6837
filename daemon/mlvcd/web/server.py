"""The lifecycle of `mlvcd serve`: binds the port, reports the URL, and serves until it is stopped."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from mlvcd.errors import MlvcdError, UsageError, describe_error
from mlvcd.store.layout import is_write_locked
from mlvcd.units.parsing import ListenAddress
from mlvcd.web.auth import AuthMiddleware, add_security_headers
from mlvcd.web.routes import RouteHandlers

WILDCARD_ADDRESSES = ("0.0.0.0", "::")


def _create_listener(requested: ListenAddress | None) -> socket.socket:
    """If no address is `requested` and the default port is in use, binds an ephemeral port."""
    address = requested or ListenAddress()
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        if requested is None:
            return _create_listener(ListenAddress(port=0))
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host name"
        raise MlvcdError(f"cannot listen on {requested}: {cause}") from None


def _format_url(host: str, port: int, token: str) -> str:
    if host in WILDCARD_ADDRESSES:
        host = f"{socket.gethostname().partition('.')[0]}.local"
    return f"http://{ListenAddress(host, port)}/?token={quote(token, safe='')}"


@web.middleware
async def _convert_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (MlvcdError, OSError) as error:
        text = describe_error(error).encode(errors="replace").decode()
        return web.Response(status=400 if isinstance(error, UsageError) else 409, text=text)


async def _run_application(application: web.Application, listener: socket.socket, is_hosted: bool) -> None:
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.5)
    loop, shutdown_event = asyncio.get_running_loop(), asyncio.Event()

    def request_shutdown(*_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(shutdown_event.set)

    def wait_for_parent_exit() -> None:
        os.read(sys.stdin.fileno(), 1)
        request_shutdown()

    # The command line's handler raises SystemExit, which would be raised inside whichever task is running.
    signal.signal(signal.SIGTERM, request_shutdown)
    if is_hosted:
        threading.Thread(target=wait_for_parent_exit, daemon=True).start()
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        await shutdown_event.wait()
    finally:
        await runner.cleanup()


def run_server(
    root: Path,
    socket_path: Path | None,
    address: ListenAddress | None,
    token: str,
    is_hosted: bool,
    report_url: Callable[[str], None],
) -> None:
    # aiohttp would log the first line of a malformed request, which contains the token.
    logging.getLogger("aiohttp.server").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
    )
    host, is_in_use = (address or ListenAddress()).host, is_hosted or is_write_locked(root)
    with _create_listener(address) as listener, closing(RouteHandlers(root, socket_path, is_in_use)) as api:
        middlewares = AuthMiddleware(token, host).authorize_request, _convert_errors
        application = web.Application(middlewares=middlewares, client_max_size=1024)
        application.on_response_prepare.append(add_security_headers)
        application.add_routes(api.list_routes())
        api.preload_decoders()
        report_url(_format_url(host, listener.getsockname()[1], token))
        asyncio.run(_run_application(application, listener, is_hosted))
