"""Reads GPS positions from journals, and writes them as a GPX track."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from mlvcd.errors import FormatError, MlvcdError
from mlvcd.playback.seeking import SeekableSegment
from mlvcd.playback.timeline import Selection
from mlvcd.store.segments.entries import GpsEntry
from mlvcd.units.formatting import format_utc

MAX_GAP_SECONDS = 10  # a longer gap starts a new track segment
GPX_NS = "http://www.topografix.com/GPX/1/1"
GARMIN_NS = "http://www.garmin.com/xmlschemas/TrackPointExtension/v2"  # GPX itself has no speed


class RoutePoint(NamedTuple):
    frame: int
    timestamp: float
    latitude: float
    longitude: float
    speed: float | None


def read_points(segment: SeekableSegment, step: int = 1) -> Iterator[RoutePoint]:
    for fix in GpsEntry.iterate_valid(segment.journal, segment.packed_header, step):
        if abs(fix.latitude) <= 90 and abs(fix.longitude) <= 180 and 0 <= (fix.speed or 0) < 1000:
            # A fix that `FixFilter` delayed is stored at a later frame than that of its arrival.
            frame = max(0, fix.frame - round((fix.delay or 0) / segment.period))
            yield RoutePoint(frame, segment.get_timestamp(frame), fix.latitude, fix.longitude, fix.speed)


def _read_track(selection: Selection) -> Iterator[tuple[RoutePoint, bool, bool]]:
    """Yield each point, whether its time is UTC, and whether it starts a track segment."""
    last: RoutePoint | None = None
    for entry in selection.segments:
        with suppress(FormatError, FileNotFoundError), SeekableSegment(entry) as segment:
            for point in read_points(segment):
                if selection.start <= point.timestamp < selection.stop:
                    is_continuous = last and 0 <= point.timestamp - last.timestamp <= MAX_GAP_SECONDS
                    yield point, entry.is_dated, not is_continuous
                    last = point


def write_gpx(path: Path, selection: Selection) -> int:
    """Return the number of points written."""
    gpx = Element("gpx", {"version": "1.1", "creator": "mlvcd", "xmlns": GPX_NS, "xmlns:gpxtpx": GARMIN_NS})
    track, count = SubElement(gpx, "trk"), 0
    SubElement(track, "name").text = selection.cameras[0]
    for point, is_dated, is_first in _read_track(selection):
        track_segment = SubElement(track, "trkseg") if is_first else track[-1]
        longitude = -180 if round(point.longitude, 7) == 180 else point.longitude  # the schema excludes 180
        element = SubElement(track_segment, "trkpt", lat=f"{point.latitude:.7f}", lon=f"{longitude:.7f}")
        if is_dated:
            SubElement(element, "time").text = str(format_utc(point.timestamp)).replace("+00:00", "Z")
        if point.speed is not None:
            extension = SubElement(SubElement(element, "extensions"), "gpxtpx:TrackPointExtension")
            SubElement(extension, "gpxtpx:speed").text = f"{point.speed:.2f}"
        count += 1
    if not count:
        raise MlvcdError("this footage has no positions; the recorder had no GPS fix")
    indent(gpx)
    ElementTree(gpx).write(path, "utf-8", xml_declaration=True)
    return count
