"""Anchors, which bind a timestamp that the page holds to the segment that it came from.

Timestamps on the timeline change: those of undated footage when retention deletes a segment of the same boot,
and those of any footage when its clock is corrected. The page therefore sends each timestamp back with its
anchor, an opaque string that holds a segment's counter and the start time that the segment had then.
"""

from typing import NamedTuple

from mlvcd.errors import MlvcdError, UsageError
from mlvcd.playback.timeline import Timeline, TimelineSegment

UPTIME_TOLERANCE_SECONDS = 0.1
MAX_POSITION_SECONDS = 1e11


class TimelinePosition(NamedTuple):
    timestamp: float
    anchor_segment: TimelineSegment | None = None


def format_anchor(segment: TimelineSegment) -> str:
    listed = segment.listed
    return f"{listed.counter}:{listed.summary.uptime}:{segment.start}:{segment.is_dated:d}"


def resolve_position(timeline: Timeline, timestamp: float, anchor: str | None) -> TimelinePosition:
    """Returns the current position of the footage that had `timestamp` when `anchor` was created."""
    if anchor is None:
        return TimelinePosition(timestamp)
    try:
        counter, uptime, start, was_dated = map(float, anchor.split(":"))
        segment = timeline.by_counter.get(int(counter))
    except ValueError, OverflowError:
        raise UsageError(f"the anchor {anchor[:40]!r} is malformed") from None
    # The uptime detects a different card that has a segment with the same counter.
    if (
        segment
        and abs(start) < MAX_POSITION_SECONDS
        and abs(segment.listed.summary.uptime - uptime) < UPTIME_TOLERANCE_SECONDS
    ):
        return TimelinePosition(timestamp + (segment.start - start), segment)
    if not was_dated:
        raise MlvcdError(f"segment {int(counter)} is no longer in the store; select the footage again")
    return TimelinePosition(timestamp)
