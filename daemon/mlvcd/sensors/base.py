"""Base class for a device that is read in its own thread and reopened after every failure."""

import errno
import logging
import os
import threading
from pathlib import Path

from mlvcd.errors import CaptureError

log = logging.getLogger(__name__)

POLL_SECONDS, RETRY_SECONDS = 0.2, 1.0


class Sensor:
    kind: str
    group: str  # the Unix group that usually owns the device node

    def __init__(self, path: Path) -> None:
        self.path = path
        self.fault: str | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name=self.kind, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _read_device(self) -> None:
        """Open the device, and read it until `_stop` is set."""
        raise NotImplementedError

    def _run(self) -> None:
        while not self._stop.is_set():
            try:
                self._read_device()
            except (OSError, CaptureError) as error:
                self._set_fault(self._describe_error(error))
                self._stop.wait(RETRY_SECONDS)

    def _describe_error(self, error: OSError | CaptureError) -> str:
        error_code = error.errno if isinstance(error, OSError) else None
        if error_code in (errno.EACCES, errno.EPERM):
            return f"permission denied; the user must be in the device's group, usually {self.group}"
        if error_code in (errno.ENOENT, errno.ENODEV, errno.EIO) or not self.path.exists():
            return "device is not connected"
        return os.strerror(error_code) if error_code else str(error)

    def _set_fault(self, cause: str | None) -> None:
        fault = cause and f"{self.kind} {self.path}: {cause}"
        if fault != self.fault:
            self.fault = fault
            level = logging.WARNING if fault else logging.INFO
            log.log(level, "%s", fault or f"{self.kind} {self.path} has recovered")
