"""Reads button presses from a Linux input event device."""

import os
import select
import stat
import struct
import time
from collections.abc import Callable
from pathlib import Path

from mlvcd.errors import CaptureError
from mlvcd.sensors.base import POLL_SECONDS, Sensor

INPUT_EVENT = struct.Struct("llHHi")  # struct input_event: seconds, microseconds, type, code, value
EV_KEY, KEY_PRESSED = 1, 1
DEBOUNCE_SECONDS = 1.0  # suppresses contact bounce and double presses


class Button(Sensor):
    kind, group = "button", "input"

    def __init__(self, path: Path, code: int | None, on_press: Callable[[], object]) -> None:
        """If `code` is None, every key of the device triggers `on_press`."""
        super().__init__(path)
        self._code, self._on_press = code, on_press
        self._last_press_time = -DEBOUNCE_SECONDS

    def _read_device(self) -> None:
        descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if stat.S_IFMT(os.fstat(descriptor).st_mode) not in (stat.S_IFCHR, stat.S_IFIFO):
                raise CaptureError("not an input event device")
            self._set_fault(None)
            while not self._stop.is_set():
                if select.select([descriptor], [], [], POLL_SECONDS)[0]:
                    self._handle_events(os.read(descriptor, 64 * INPUT_EVENT.size))
        finally:
            os.close(descriptor)

    def _handle_events(self, data: bytes) -> None:
        if not data or len(data) % INPUT_EVENT.size:
            raise CaptureError(f"read {len(data)} bytes; expected input events of {INPUT_EVENT.size} bytes")
        for _, _, event_type, code, value in INPUT_EVENT.iter_unpack(data):
            is_press = (event_type, value) == (EV_KEY, KEY_PRESSED) and self._code in (None, code)
            if is_press and time.monotonic() - self._last_press_time >= DEBOUNCE_SECONDS:
                self._last_press_time = time.monotonic()
                self._on_press()
