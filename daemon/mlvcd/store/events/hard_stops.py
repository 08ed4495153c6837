"""Locks the footage before an unclean shutdown: a crash can cut the power before any trigger fires."""

from collections.abc import Iterable
from itertools import chain, takewhile

from mlvcd.store.events.event import Event
from mlvcd.store.events.locks import find_segments_since
from mlvcd.store.inventory import SegmentInventory, StoredSegment
from mlvcd.store.ledger.state import LedgerState
from mlvcd.store.segments.entries import EndEntry, GpsEntry
from mlvcd.util.range_set import RangeSet

HARD_STOP_SECONDS = 60  # of footage before the end, unless `events.before` is longer
SAME_STOP_SECONDS = 5  # a camera that stopped this much earlier than the last one failed separately
SPEED_WINDOW_SECONDS = 5  # before the last fix, which may already show the impact
MIN_MOVING_SPEED = 2.0  # m/s; the speed of a parked receiver drifts below this


def build_hard_stop(inventory: SegmentInventory, state: LedgerState, before: float) -> Event | None:
    """The event for the last recording, if that ended uncleanly and has no event yet."""
    newest_first = inventory.iterate_summaries(reversed(inventory.sizes))
    newest = next((s for s in newest_first if s.summary.frame_count and s.summary.boot), None)
    if newest is None or newest.counter <= state.last_hard_stop:
        return None
    boot, seconds = newest.summary.boot or "", max(HARD_STOP_SECONDS, before)
    # The newest segment of each camera. Counters follow start times, so the newest need not end last.
    last_segments = [
        segment
        for camera, counters in inventory.initial_counters.items()
        for segment in inventory.iterate_summaries(counters[-2:])
        if segment.camera == camera and segment.summary.boot == boot and segment.summary.frame_count
    ]
    final = {segment.camera: segment for segment in (*last_segments, newest)}.values()
    end = max(segment.summary.end_uptime for segment in final)
    if all(
        _has_stopped_cleanly(inventory, s) for s in final if end - s.summary.end_uptime <= SAME_STOP_SECONDS
    ):
        return None
    # Earlier boots have their own events, so the window ends at the start of this one.
    same_boot = takewhile(lambda segment: segment.summary.boot in (boot, None), chain([newest], newest_first))
    segments = RangeSet.of(
        find_segments_since(same_boot, {segment.camera for segment in final}, boot, end - seconds)
    )
    for counter in takewhile(lambda counter: counter >= newest.counter, reversed(inventory.sizes)):
        segments.add(counter)  # a newer segment may hold frames although its journal is torn
    event_time = boot, end, newest.summary.clock, newest.counter
    is_moving = _was_vehicle_moving(inventory, segments)
    return Event(
        state.last_event_id + 1, "hard-stop", None, *event_time, "", 0.0, segments, is_moving=is_moving
    )


def _has_stopped_cleanly(inventory: SegmentInventory, segment: StoredSegment) -> bool:
    """After the reason `rotated` or `failed`, the recorder meant to write another segment."""
    end = EndEntry.find_last(*inventory.read_journal(segment.camera, segment.counter))
    return end is not None and end.reason == "stopped"


def _was_vehicle_moving(inventory: SegmentInventory, counters: Iterable[int]) -> bool:
    fixes: list[tuple[float, float]] = []  # uptime and speed
    for counter, camera, summary in inventory.iterate_summaries(counters):
        for entry in GpsEntry.iterate_valid(*inventory.read_journal(camera, counter)):
            if entry.speed is not None:
                fixes.append((summary.get_frame_uptime(entry.frame), entry.speed))
    since = max(fixes, default=(0, 0))[0] - SPEED_WINDOW_SECONDS
    return any(speed > MIN_MOVING_SPEED for uptime, speed in fixes if uptime >= since)
