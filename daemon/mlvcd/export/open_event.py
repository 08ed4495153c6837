"""Handles events whose footage is still being recorded, or ends early."""

import time
from collections.abc import Callable

from mlvcd.playback.timeline import Timeline
from mlvcd.store.events.event import Event
from mlvcd.store.layout import is_write_locked
from mlvcd.units.formatting import format_duration

POLL_SECONDS = 0.5
STALL_POLL_COUNT = 20  # polls without a new frame, after which the recorder counts as stalled
# The ledger adds a segment to an event shortly after that segment begins.
LEDGER_LAG_SECONDS = 2.0
MIN_MISSING_SECONDS = 0.01


def get_missing_seconds(timeline: Timeline, event: Event) -> float:
    """Return the time from the end of the event's footage to the end of the event."""
    same_boot = [s.listed for s in timeline.segments if s.listed.summary.boot == event.end_boot]
    locked_ends = (listed.summary.end_uptime for listed in same_boot if listed.counter in event.segments)
    newest_end = max((listed.summary.end_uptime for listed in same_boot), default=event.end_uptime)
    missing = event.end_uptime - max(locked_ends, default=newest_end)
    return missing if missing > MIN_MISSING_SECONDS else 0.0


def _is_being_recorded(timeline: Timeline, event: Event) -> bool:
    if not (timeline.segments and get_missing_seconds(timeline, event) and is_write_locked(timeline.root)):
        return False
    newest = timeline.segments[-1].listed.summary
    return newest.boot == event.end_boot and newest.end_uptime < event.end_uptime + LEDGER_LAG_SECONDS


def wait_for_event_end(timeline: Timeline, number: int, notify: Callable[[str], object]) -> Timeline:
    """Return the timeline once the recorder has finished event `number`, or has stopped or stalled."""
    idle_polls, has_notified = 0, False
    while idle_polls < STALL_POLL_COUNT and _is_being_recorded(timeline, event := timeline.get_event(number)):
        if not has_notified:
            notify(f"waiting {format_duration(get_missing_seconds(timeline, event))} for the end of {event}")
            has_notified = True
        time.sleep(POLL_SECONDS)
        previous, timeline = timeline, Timeline(timeline.root)
        idle_polls = idle_polls + 1 if timeline.segments[-8:] == previous.segments[-8:] else 0
    return timeline


def describe_missing_end(timeline: Timeline, event: Event) -> list[str]:
    """Return one note if the footage ends before `event` does, and otherwise none."""
    if seconds := get_missing_seconds(timeline, event):
        return [f"the last {format_duration(seconds)} of {event} are missing: its footage ends early"]
    return []
