"""Parses the query parameters of a request into times, positions and footage."""

import math
from collections.abc import Mapping
from contextlib import suppress

from mlvcd.errors import UsageError
from mlvcd.playback.timeline import Selection, TimelineSegment
from mlvcd.web.anchors import MAX_POSITION_SECONDS, TimelinePosition, resolve_position
from mlvcd.web.timeline_index import MIN_GAP_SECONDS, CameraIndex, TimelineIndex

type Query = Mapping[str, str]


def _parse_seconds(query: Query, name: str) -> float:
    with suppress(KeyError, ValueError):
        if math.isfinite(value := float(query[name])) and abs(value) < MAX_POSITION_SECONDS:
            return value
    raise UsageError(f"{name} must be a number of seconds, not {query.get(name, '')[:40]!r}")


def _check_range(start: float, stop: float) -> tuple[float, float]:
    if stop - start < 0.001:
        raise UsageError(f"to ({stop:.3f}) must be at least 1 ms after from ({start:.3f})")
    return start, stop


def parse_view_range(query: Query) -> tuple[float, float]:
    return _check_range(_parse_seconds(query, "from"), _parse_seconds(query, "to"))


def parse_position(query: Query, name: str, index: TimelineIndex) -> TimelinePosition:
    return resolve_position(index.timeline, _parse_seconds(query, name), query.get(f"{name}_anchor"))


def select_clip(query: Query, index: TimelineIndex) -> Selection:
    start, stop = _check_range(*(parse_position(query, name, index).timestamp for name in ("from", "to")))
    return index.timeline.select_time_range(start, stop, include_undated=True)


def find_footage(query: Query, index: TimelineIndex) -> tuple[CameraIndex, TimelineSegment | None, float]:
    """Finds the segment at `at`, or the nearest one up to `before` seconds earlier or `after` seconds later.

    `pinned` selects the anchor's segment, because segments overlap in time after the clock steps back.
    """
    camera = index.get_camera(query.get("camera", ""))
    timestamp, anchor_segment = parse_position(query, "at", index)
    if anchor_segment and anchor_segment.listed.camera == query["camera"] and "pinned" in query:
        return camera, anchor_segment, timestamp
    earliest = timestamp - (_parse_seconds(query, "before") if "before" in query else 0)
    # A time that is truncated to whole seconds, as the page shows it, can precede the first frame.
    latest = timestamp + (_parse_seconds(query, "after") if "after" in query else MIN_GAP_SECONDS)
    return camera, camera.find_segment(timestamp, earliest, latest, "dated" in query), timestamp
