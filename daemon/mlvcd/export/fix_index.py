"""Looks up the GPS fix that applies to a frame, for exports and for the web page."""

from bisect import bisect_right

from mlvcd.export.gpx import RoutePoint, read_points
from mlvcd.playback.seeking import SeekableSegment

SPEED_UNITS = {"km/h": 3.6, "mph": 3600 / 1609.344}
MAX_FIX_AGE_SECONDS = 3


def format_speed(metres_per_second: float, unit: str) -> str:
    return f"{metres_per_second * SPEED_UNITS[unit]:.0f} {unit}"


class FixIndex:
    def __init__(self, segment: SeekableSegment) -> None:
        self._segment = segment
        self._points = list(read_points(segment))

    def continue_from(self, previous: FixIndex) -> None:
        """The last fix of the `previous` segment applies until this one has its own."""
        self._points[:0] = [point._replace(frame=-1) for point in previous._points[-1:]]

    def get_fix(self, frame: int) -> RoutePoint | None:
        """The last fix at or before `frame`, unless it is older than `MAX_FIX_AGE_SECONDS`."""
        count = bisect_right(self._points, frame, key=lambda point: point.frame)
        if not count:
            return None
        fix = self._points[count - 1]
        return fix if 0 <= self._segment.get_timestamp(frame) - fix.timestamp <= MAX_FIX_AGE_SECONDS else None
