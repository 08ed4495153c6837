"""Indexes a store's timeline for the page. The size of a view is bounded, whatever the size of the store."""

import math
import statistics
import threading
import time
from contextlib import suppress
from functools import cached_property
from itertools import batched, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from mlvcd.errors import FormatError, MlvcdError
from mlvcd.export.gpx import read_points
from mlvcd.playback.event_span import locate_event
from mlvcd.playback.seeking import SeekableSegment
from mlvcd.playback.timeline import Timeline, TimelineSegment
from mlvcd.web.anchors import format_anchor

MIN_CACHE_TTL_SECONDS = 1.0
MAX_LISTING_DUTY_CYCLE = 0.1  # the fraction of wall time that may be spent listing the store
COLUMN_COUNT = 600  # the horizontal resolution of a view
MAX_JOURNALS_PER_VIEW, MAX_POINTS_PER_VIEW = 120, 1500
MIN_GAP_SECONDS = 1.0  # a shorter gap is not drawn
MEDIAN_WINDOW = 4  # bit rate samples; the median removes the peak of a keyframe
LOCKED, UNDATED = 1, 2  # the bits of `CameraIndex.flags`


class CameraIndex:
    """One camera's segments, sorted by start time, and parallel arrays of their properties."""

    def __init__(self, segments: list[TimelineSegment]) -> None:
        self.in_counter_order = segments
        self.segments = sorted(segments, key=lambda segment: segment.start)
        self.starts, self.ends = np.array([(segment.start, segment.end) for segment in self.segments]).T
        self.max_ends = np.maximum.accumulate(self.ends)  # differs from `ends` where segments overlap
        self.flags = np.array(
            [LOCKED * s.listed.is_locked + UNDATED * (not s.is_dated) for s in self.segments]
        )
        self.durations = self.ends - self.starts
        self.byte_rates = np.array([s.listed.summary.byte_count for s in self.segments]) / self.durations

    @cached_property
    def next_segments(self) -> dict[int, TimelineSegment]:
        return {earlier.listed.counter: later for earlier, later in pairwise(self.in_counter_order)}

    @cached_property
    def previous_segments(self) -> dict[int, TimelineSegment]:
        return {later.listed.counter: earlier for earlier, later in pairwise(self.in_counter_order)}

    def find_slice(self, start: float, stop: float) -> slice:
        return slice(int(self.max_ends.searchsorted(start, "right")), int(self.starts.searchsorted(stop)))

    def find_segment(
        self, timestamp: float, start: float, end: float, dated_only: bool
    ) -> TimelineSegment | None:
        """The segment nearest to `timestamp` among those with footage from `start` to `end`, inclusive."""
        candidates = self.segments[self.find_slice(start, math.nextafter(end, math.inf))]
        return min(
            (s for s in candidates if s.end > start and (s.is_dated or not dated_only)),
            key=lambda s: (max(0, s.start - timestamp, timestamp - s.end), timestamp >= s.end),
            default=None,
        )

    def describe_gap(self, timestamp: float) -> dict[str, Any]:
        """The positions of the nearest footage `before` and `after` a `timestamp` without footage."""

        def describe_position(segment: TimelineSegment, position: float) -> dict[str, Any]:
            return {"at": position, "anchor": format_anchor(segment), "dated": segment.is_dated}

        count = int(self.starts.searchsorted(timestamp, "right"))
        before = self.segments[int(self.ends[:count].argmax())] if count else None
        after = self.segments[count] if count < len(self.segments) else None
        return {
            "before": before and describe_position(before, before.end),
            "after": after and describe_position(after, after.start),
        }

    def find_runs(self, start: float, stop: float) -> list[tuple[float, float, bool, bool]]:
        """Merges segments with equal flags and no visible gap into (start, end, is_locked, is_dated)."""
        visible = self.find_slice(start, stop)
        starts, ends, flags = self.starts[visible], self.max_ends[visible], self.flags[visible]
        has_gap = starts[1:] - ends[:-1] > max(MIN_GAP_SECONDS, (stop - start) / COLUMN_COUNT / 4)
        edges = [0, *(np.flatnonzero(has_gap | (flags[1:] != flags[:-1])) + 1).tolist(), len(starts)]
        return [
            (starts[i], ends[j - 1], bool(flags[i] & LOCKED), not flags[i] & UNDATED)
            for i, j in pairwise(edges)
            if i < j
        ]

    def read_detail(self, start: float, stop: float) -> tuple[list[float], list[tuple[Any, ...]]]:
        """Returns the peak byte rate of each column, and the GPS points. A wide view samples the journals."""
        visible, scale = self.find_slice(start, stop), COLUMN_COUNT / (stop - start)
        stride = math.ceil(len(self.segments[visible]) / MAX_JOURNALS_PER_VIEW) or 1
        segments, columns = self.segments[visible][::stride], np.zeros(COLUMN_COUNT)
        seconds = min(stop - start, sum(segment.end - segment.start for segment in segments))
        interval = math.ceil(seconds / MAX_POINTS_PER_VIEW) or 1
        spans, route = [], []
        for segment in segments:
            with suppress(FormatError, OSError), SeekableSegment(segment) as reader:
                spans += _measure_activity(reader) if stride == 1 else []
                route += [
                    point[1:] for point in read_points(reader, interval) if start <= point.timestamp <= stop
                ]
        if stride > 1:
            starts, ends, rates = self.starts[visible], self.ends[visible], self.byte_rates[visible]
            np.maximum.at(columns, np.clip((starts - start) * scale, 0, COLUMN_COUNT - 1).astype(int), rates)
            is_wide = (ends - starts) * scale > 1
            spans = list(zip(starts[is_wide], ends[is_wide], rates[is_wide], strict=True))
        for span_start, span_end, rate in spans:
            left, right = int((span_start - start) * scale), math.ceil((span_end - start) * scale)
            covered = columns[max(0, left) : max(0, right)]
            np.maximum(covered, rate, out=covered)
        return columns.round().tolist(), route


def _measure_activity(reader: SeekableSegment) -> list[tuple[float, float, float]]:
    """Returns (start, end, bytes per second). The bit rate is a proxy for change in the picture."""
    samples = [
        (first, stop, (stop_offset - offset) / ((stop - first) * reader.period))
        for (first, offset), (stop, stop_offset) in pairwise(
            [*reader.list_seek_points(), (reader.frame_count, reader.bytes)]
        )
        if first < stop
    ]
    windows = (zip(*window, strict=True) for window in batched(samples, MEDIAN_WINDOW, strict=False))
    return [
        (reader.get_timestamp(firsts[0]), reader.get_timestamp(stops[-1]), statistics.median_low(rates))
        for firsts, stops, rates in windows
    ]


class TimelineIndex:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        segments_by_camera: dict[str, list[TimelineSegment]] = {}
        for segment in timeline.segments:
            segments_by_camera.setdefault(segment.listed.camera, []).append(segment)
        self.cameras = {name: CameraIndex(segments_by_camera[name]) for name in sorted(segments_by_camera)}

    def get_camera(self, name: str) -> CameraIndex:
        if name not in self.cameras:
            raise MlvcdError(f"the store has no footage of camera {name[:40]!r}")
        return self.cameras[name]

    def _describe_events(self) -> list[dict[str, Any]]:
        events, by_counter = [], self.timeline.by_counter
        for event, utc in self.timeline.listing.events:
            locked = [by_counter[counter] for counter in event.segments if counter in by_counter]
            if span := locate_event(event, locked):
                cameras = {s.listed.camera for s in locked if s.start < span.stop and s.end > span.start}
                events.append(
                    {
                        "id": event.id,
                        "trigger": event.trigger,
                        "label": event.label,
                        "dated": utc is not None,
                        "at": span.at,
                        "from": span.start,
                        "to": span.stop,
                        "anchor": format_anchor(by_counter.get(event.pivot, locked[0])),
                        "cameras": sorted(cameras),
                    }
                )
        return events

    def describe_store(self) -> dict[str, Any]:
        cameras = self.cameras.values()
        return {
            "cameras": list(self.cameras),
            "from": min((camera.starts[0] for camera in cameras), default=None),
            "to": max((camera.max_ends[-1] for camera in cameras), default=None),
            "newest": self.timeline.segments[-1].end if cameras else None,
            "seconds": max((float(camera.durations.sum()) for camera in cameras), default=0),
            "bytes": sum(segment.summary.byte_count for segment in self.timeline.listing.segments),
            "bytes_per_second": self._estimate_byte_rate(),
            "events": self._describe_events(),
        }

    def _estimate_byte_rate(self) -> float:
        """The sum of the cameras' mean rates in bytes per second, over the store's last 100 segments."""
        recent, rates = self.timeline.segments[-100:], []
        for camera in {segment.listed.camera for segment in recent}:
            summaries = [segment.listed.summary for segment in recent if segment.listed.camera == camera]
            rates.append(sum(s.byte_count for s in summaries) / sum(s.seconds for s in summaries))
        return sum(rates)

    def describe_view(self, start: float, stop: float) -> dict[str, Any]:
        """`before` and `after` are the timestamps of the nearest footage outside the view."""
        slices = [(camera, camera.find_slice(start, stop)) for camera in self.cameras.values()]
        earlier_ends = [camera.max_ends[s.start - 1] for camera, s in slices if s.start]
        later_starts = [camera.starts[s.stop] for camera, s in slices if s.stop < len(camera.starts)]
        return {
            "runs": {name: camera.find_runs(start, stop) for name, camera in self.cameras.items()},
            "before": max(earlier_ends, default=None),
            "after": min(later_starts, default=None),
        }

    def read_detail(self, start: float, stop: float) -> dict[str, Any]:
        """Returns each camera's activity, and the route of the camera with the most GPS points."""
        details = {name: camera.read_detail(start, stop) for name, camera in self.cameras.items()}
        return {
            "activity": {name: activity for name, (activity, _) in details.items()},
            "route": max((route for _, route in details.values()), key=len, default=[]),
        }


class TimelineCache:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._index: TimelineIndex | None = None
        self._expiry_time = 0.0
        self._lock = threading.Lock()

    def get_last(self) -> TimelineIndex:
        """Returns the cached index even if it has expired."""
        return self._index or self.get_index()

    def get_index(self) -> TimelineIndex:
        """Lists the store again if the cached index has expired."""
        with self._lock:
            start_time = time.monotonic()
            if self._index is None or start_time >= self._expiry_time:
                try:
                    self._index = TimelineIndex(Timeline(self.root))
                except MlvcdError, OSError:
                    self._index = None  # the card was removed, and a different one may be inserted
                    raise
                ttl = max(MIN_CACHE_TTL_SECONDS, (time.monotonic() - start_time) / MAX_LISTING_DUTY_CYCLE)
                self._expiry_time = start_time + ttl
            return self._index

    def invalidate_index(self) -> None:
        with self._lock:
            self._expiry_time = 0.0
