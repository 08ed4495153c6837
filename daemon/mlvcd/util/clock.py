"""Reads the system's clocks, and selects the source of UTC."""

import ctypes
import secrets
import time
from collections import deque
from pathlib import Path

from mlvcd.util.clock_offset import ClockOffset, is_plausible_utc

BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")
UNSYNCHRONIZED_ERROR_US = 16_000_000  # timex.maxerror until NTP has synchronized the clock
MAX_GPS_SAMPLES, MIN_GPS_SAMPLES = 64, 3
GPS_AGREEMENT_SECONDS, GPS_STEP_SECONDS = 1.0, 0.05
# After a cold start, a receiver is seconds off until it gets the leap second count, sent every 12.5 minutes.
# Up to this uptime GPS time is provisional, so that a correction also dates the footage before it.
GPS_PROVISIONAL_SECONDS = 3600
# After that, a backward step is slewed, so that UTC stays monotonic. The rate is under one frame per minute.
GPS_SLEW_RATE, MAX_GPS_SLEW_SECONDS = 500e-6, 30

_libc = ctypes.CDLL(None)


class _Timex(ctypes.Structure):
    _fields_ = (
        ("modes", ctypes.c_uint),  # 0 only reads
        ("offset", ctypes.c_long),
        ("frequency", ctypes.c_long),
        ("maxerror", ctypes.c_long),
        ("rest", ctypes.c_byte * 256),
    )


def _measure_offset(clock: int, other: int) -> float:
    # A pause between the two readings can only make the difference smaller.
    return max(time.clock_gettime(clock) - time.clock_gettime(other) for _ in range(2))


class Clock:
    """Prefers NTP, then GPS, then the unsynchronized system clock. It never sets the system clock."""

    def __init__(self) -> None:
        # Uptimes can be compared only within one boot.
        self.boot = BOOT_ID_PATH.read_text().strip() if BOOT_ID_PATH.exists() else secrets.token_hex(16)
        self._gps_offsets: deque[float] = deque(maxlen=MAX_GPS_SAMPLES)
        self._gps_offset: float | None = None
        self._gps_uptime = 0.0  # of the last sample

    def get_uptime(self) -> float:
        """Return seconds since boot, including suspend."""
        return time.clock_gettime(time.CLOCK_BOOTTIME)

    def convert_monotonic(self, monotonic: float) -> float:
        """Convert a CLOCK_MONOTONIC timestamp, which excludes suspend, to uptime."""
        return monotonic + max(0.0, _measure_offset(time.CLOCK_BOOTTIME, time.CLOCK_MONOTONIC))

    def get_system_offset(self) -> float:
        return max(time.time() - self.get_uptime() for _ in range(2))

    def is_synchronized(self) -> bool:
        timex = _Timex()
        return bool(_libc.adjtimex(ctypes.byref(timex)) >= 0 and timex.maxerror < UNSYNCHRONIZED_ERROR_US)

    def get_offset(self) -> ClockOffset:
        # Read in this order, so that an offset from before NTP's step is never attributed to NTP.
        is_synced, offset = self.is_synchronized(), self.get_system_offset()
        if is_synced and is_plausible_utc(offset + self.get_uptime()):
            return ClockOffset(offset, "ntp")
        if self._gps_offset is None:
            return ClockOffset(offset)
        return ClockOffset(self._gps_offset, "gps", self.get_uptime() < GPS_PROVISIONAL_SECONDS)

    def add_gps_sample(self, utc: float, uptime: float) -> None:
        """Update the offset once several samples agree. Samples arrive late, so the largest is used."""
        if not is_plausible_utc(utc):
            return
        offsets = self._gps_offsets
        if offsets and abs(utc - uptime - offsets[-1]) > GPS_AGREEMENT_SECONDS:
            offsets.clear()
        offsets.append(utc - uptime)
        elapsed, self._gps_uptime = uptime - self._gps_uptime, uptime
        current, target = self._gps_offset, max(offsets)
        if len(offsets) < MIN_GPS_SAMPLES or (current and abs(target - current) < GPS_STEP_SECONDS):
            return
        if current and uptime >= GPS_PROVISIONAL_SECONDS and current - target <= MAX_GPS_SLEW_SECONDS:
            target = max(target, current - GPS_SLEW_RATE * elapsed)
        self._gps_offset = target
