"""Runs the user's command for each alert: in order, one at a time, in a separate thread."""

import logging
import os
import queue
import signal
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from mlvcd.errors import describe_error

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
MAX_QUEUED_ALERTS = 64
_SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_", "LISTEN_")

type AlertKind = Literal[
    "started", "stopped", "resumed", "degraded", "restored",
    "event", "gave-up", "lock-failed", "locks-rebuilt",
]  # fmt: skip


class AlertRunner:
    def __init__(self) -> None:
        self.command: Sequence[str] = ()
        self.fault: str | None = None
        self._queue: queue.SimpleQueue[dict[str, str] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._process_queue, name="alerts", daemon=True)
        self._thread.start()

    def send_alert(self, kind: AlertKind, message: str, **variables: object) -> None:
        """`variables` are passed in the environment, so a label can never become part of the command."""
        if not self.command:
            return
        if self._queue.qsize() >= MAX_QUEUED_ALERTS:
            with suppress(queue.Empty):  # discard the oldest: the newest alerts give the current state
                self._queue.get_nowait()
        variables = {"alert": kind, "message": message, **variables}
        self._queue.put({f"MLVCD_{k.upper()}": "" if v is None else str(v) for k, v in variables.items()})

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(TIMEOUT_SECONDS)

    def _process_queue(self) -> None:
        while variables := self._queue.get():
            cause = self._run_command(self.command, variables) if self.command else None
            fault = cause and f"the alert command failed: {cause}"
            if fault and fault != self.fault:
                log.warning("%s", fault)
            self.fault = fault

    def _run_command(self, command: Sequence[str], variables: dict[str, str]) -> str | None:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_SYSTEMD_VARIABLES)}
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, env=inherited | variables, start_new_session=True
            )
        except (OSError, ValueError) as error:
            return describe_error(error)
        try:
            return f"exit status {status}" if (status := process.wait(TIMEOUT_SECONDS)) else None
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return f"it was killed after {TIMEOUT_SECONDS} s"
