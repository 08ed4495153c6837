"""Converts between a range on the timeline and the event that locks it."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from mlvcd.store.events.event import Clip, Event, FootageRange

if TYPE_CHECKING:
    from mlvcd.playback.timeline import Selection, TimelineSegment


class EventSpan(NamedTuple):
    """Timestamps on the timeline. `stop` is in the future while a locked range is being recorded."""

    at: float
    start: float
    stop: float


def build_footage_range(selection: Selection, at: float) -> FootageRange:
    """Build the request that locks `selection`, whose bounds must be finite. `at` is clamped to it."""
    at = min(max(at, selection.start), selection.stop)
    pivot = min(selection.segments, key=lambda segment: max(segment.start - at, at - segment.end))
    at = min(max(at, pivot.start), pivot.end)
    counters = [segment.listed.counter for segment in selection.segments]
    clip = Clip(max(0.0, at - selection.start), max(0.0, selection.stop - at))
    return FootageRange(min(counters), max(counters), pivot.listed.counter, at - pivot.start, clip)


def locate_event(event: Event, segments: Iterable[TimelineSegment]) -> EventSpan | None:
    """Return the event's clip, or else the extent of its segments; None if none is in `segments`."""
    locked = [segment for segment in segments if segment.listed.counter in event.segments]
    if not locked:
        return None
    start, stop = min(segment.start for segment in locked), max(segment.end for segment in locked)
    same_boot = [segment for segment in locked if (segment.listed.summary.boot or "") == event.boot]
    if not same_boot:
        return EventSpan(start, start, stop)
    pivot = min(same_boot, key=lambda segment: abs(segment.listed.counter - event.pivot))
    at = pivot.start + event.uptime - pivot.listed.summary.uptime
    if event.clip:
        return EventSpan(at, at - event.clip.before, at + event.clip.after)
    return EventSpan(at, start, stop)
