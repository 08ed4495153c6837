"""Reads fixes from a GPS receiver on a serial port."""

import select
import termios
import time
from collections.abc import Callable
from pathlib import Path

import serial

from mlvcd.errors import CaptureError
from mlvcd.sensors.base import POLL_SECONDS, Sensor
from mlvcd.sensors.fix_filter import FixFilter
from mlvcd.sensors.nmea import GpsFix, NmeaParser

REPORT_TIMEOUT_SECONDS = 5.0  # receivers report every second
READ_BYTES = 4096
# Reads are batched, so that the thread does not wake for each byte. This also bounds the data rate.
BATCH_SECONDS = 0.01


class GpsReceiver(Sensor):
    kind, group = "GPS", "dialout"

    def __init__(self, path: Path, baud: int, on_fix: Callable[[GpsFix], None]) -> None:
        super().__init__(path)
        self._baud, self._on_fix = baud, on_fix
        self._filter = FixFilter()

    def _deliver_fixes(self, fixes: list[GpsFix]) -> None:
        now = time.monotonic()
        expired = self._filter.flush_expired(now)
        for fix in expired + [fix for raw in fixes for fix in self._filter.add_fix(raw, now)]:
            self._on_fix(fix)

    def _read_device(self) -> None:
        self._deliver_fixes([])  # the filter may hold a fix from before a disconnection
        try:
            port = serial.Serial(str(self.path), self._baud, timeout=0)
        except (ValueError, termios.error, serial.SerialException) as error:
            if getattr(error, "errno", None):
                raise
            raise CaptureError(f"not a serial port that supports {self._baud} baud") from None
        with port:
            parser, start_time, byte_count = NmeaParser(), time.monotonic(), 0
            while not self._stop.wait(BATCH_SECONDS):
                data = self._read_port(port)
                byte_count += len(data)
                self._deliver_fixes(parser.parse_bytes(data))
                if parser.position_count or time.monotonic() - start_time > REPORT_TIMEOUT_SECONDS:
                    self._set_fault(self._diagnose_fault(parser, byte_count))
                    parser.position_count = parser.valid_count = byte_count = 0
                    start_time = time.monotonic()

    def _read_port(self, port: serial.Serial) -> bytes:
        try:
            return port.read(READ_BYTES) if select.select([port], [], [], POLL_SECONDS)[0] else b""
        except serial.SerialException:
            raise CaptureError("device is not connected") from None

    def _diagnose_fault(self, parser: NmeaParser, byte_count: int) -> str | None:
        if parser.position_count:
            return None
        if parser.valid_count:
            return "received no RMC, GGA, GLL or GNS sentences; enable RMC in the receiver"
        if byte_count:
            return f"received data is not NMEA; the baud rate, {self._baud}, is probably wrong"
        raise CaptureError("received no data; check the wiring and the baud rate")  # reopens the port
