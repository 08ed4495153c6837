"""`mlvcd run`: the main loop, which handles signals and control commands."""

import asyncio
import logging
import signal
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from mlvcd.config.settings import Config
from mlvcd.control.address import get_user_socket_path
from mlvcd.control.messages import ReloadResponse, StatusResponse
from mlvcd.control.server import Command, ControlServer, bind_control_socket
from mlvcd.errors import MlvcdError, UsageError, describe_error
from mlvcd.service import systemd
from mlvcd.service.application import Application
from mlvcd.service.handlers import CommandHandlers
from mlvcd.service.health import HealthMonitor
from mlvcd.service.status import build_status
from mlvcd.store.layout import check_marker

log = logging.getLogger(__name__)

POLL_SECONDS, STARTUP_POLL_SECONDS = 0.1, 0.005


def run_daemon(
    config: Config, root: Path, create: bool, wait: bool, load_config: Callable[[], Config] | None
) -> None:
    """Record into the store at `root` until a signal arrives or all file sources end. Raises fatal errors.

    With `wait`, a missing store or camera at start-up is not fatal.
    """
    if not (create or wait):
        check_marker(root)
    with systemd.get_inherited_socket() or bind_control_socket(
        config.socket or get_user_socket_path()
    ) as listener:
        app = Application(config, root, create)
        with closing(app.dispatcher.alerts):
            asyncio.run(Supervisor(app, wait, load_config).run(listener))


class Supervisor:
    def __init__(self, app: Application, wait: bool, load_config: Callable[[], Config] | None) -> None:
        self._app, self._should_wait, self._load_config = app, wait, load_config
        self._health = HealthMonitor(app)
        self._start_time = time.monotonic()
        self._is_stopping = False
        self._handlers = CommandHandlers(app)
        self._config_lock = asyncio.Lock()
        self._reload_tasks: set[asyncio.Task[None]] = set()

    async def run(self, listener: socket.socket) -> None:
        app, loop = self._app, asyncio.get_running_loop()
        on_sighup = self._handle_sighup if self._load_config else self.stop
        handlers = {signal.SIGTERM: self.stop, signal.SIGINT: self.stop, signal.SIGHUP: on_sighup}
        for signum, handler in handlers.items():
            if signal.getsignal(signum) != signal.SIG_IGN or handler != self.stop:  # as under nohup
                loop.add_signal_handler(signum, handler)
        socket_path = Path(listener.getsockname())
        await app.apply_config(app.config)
        commands = {"status": Command(self._get_status), "reload": Command(self._reload_config)}
        commands |= self._handlers.commands
        server, cause = (
            asyncio.create_task(ControlServer(listener, commands).serve_forever()),
            "stop requested",
        )
        try:
            await self._wait_for_start()
            log.info("model %s; key %s; control socket %s", app.model, app.key.public_key, socket_path)
            if app.key_fault:
                log.warning("%s", app.key_fault)
            await self._monitor_workers(server, socket_path)
        except BaseException as error:
            cause = describe_error(error)
            raise
        finally:
            self.stop()
            async with self._config_lock:
                await app.stop()
            self._health.report_shutdown(cause)
            self._handlers.close()
            await asyncio.sleep(0.01)  # lets the server send the last responses
            server.cancel()
            with suppress(asyncio.CancelledError):
                await server
        if final_error := app.error or app.store.close_error:
            raise final_error

    def stop(self) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            systemd.send_notification("STOPPING=1")

    async def _wait_for_start(self) -> None:
        """The store opens last, so that a failed start creates nothing."""
        app, store = self._app, self._app.store
        while not (self._should_wait or store.has_opened or self._is_stopping):
            workers = list(app.cameras.values())
            if any(worker.backend for worker in workers):
                app.start_store()
            have_all_failed = all(worker.error and not worker.backend for worker in workers)
            if error := app.error or store.error or (workers[0].error if have_all_failed else None):
                raise error
            await asyncio.sleep(STARTUP_POLL_SECONDS)
        if not self._is_stopping:
            app.start_store()

    async def _monitor_workers(self, server: asyncio.Task[None], socket_path: Path) -> None:
        app = self._app
        while not (self._is_stopping or server.done()):
            if app.error:
                raise app.error
            workers = app.cameras.values()
            if all(worker.is_finished for worker in workers):
                if error := next((worker.error for worker in workers if worker.error), None):
                    raise error
                return
            self._health.check_cameras()
            if self._health.is_ready:  # recording starts before the web process
                await app.update_web_process(app.config.listen_address, socket_path)
            await asyncio.sleep(POLL_SECONDS if self._health.is_ready else STARTUP_POLL_SECONDS)

    async def _get_status(self) -> StatusResponse:
        return build_status(self._app, self._health, self._start_time, self._is_stopping)

    async def _reload_config(self) -> ReloadResponse:
        if self._load_config is None:
            raise UsageError("there is nothing to reload; the recorder was started without --config")
        config = self._load_config()
        # Shielded, because a client's disconnection must not leave the cameras partly reconfigured.
        return ReloadResponse(await asyncio.shield(self._apply_config(config)))

    async def _apply_config(self, config: Config) -> list[str]:
        async with self._config_lock:
            if self._is_stopping:
                raise MlvcdError("the recorder is stopping")
            restarted = await self._app.apply_config(config)
        log.info("reloaded the configuration")
        return restarted

    def _handle_sighup(self) -> None:
        async def reload_config() -> None:
            try:
                await self._reload_config()
            except MlvcdError as error:
                log.error("reload failed; the configuration is unchanged: %s", error)

        if len(self._reload_tasks) < 2:  # a running task may already have read the file
            task = asyncio.create_task(reload_config())
            self._reload_tasks.add(task)
            task.add_done_callback(self._reload_tasks.discard)
