"""Turns lock requests into events, by finding the segments that each covers."""

from collections.abc import Iterator
from itertools import chain

from mlvcd.errors import UsageError
from mlvcd.store.events.event import Event, FootageRange
from mlvcd.store.events.locks import LockRequest, LockTable, find_segments_since
from mlvcd.store.inventory import SegmentInventory, StoredSegment
from mlvcd.store.ledger.state import LedgerState
from mlvcd.store.retention.policy import RetentionPolicy
from mlvcd.units.limits import MAX_WINDOW_SECONDS
from mlvcd.util.clock import Clock
from mlvcd.util.range_set import RangeSet


class LockResolver:
    """The caller holds the catalog's mutex. Each method returns the event, and whether it is new."""

    def __init__(
        self, locks: LockTable, inventory: SegmentInventory, state: LedgerState, clock: Clock
    ) -> None:
        self._locks, self._inventory, self._state = locks, inventory, state
        self._clock, self._open_segments = clock, inventory.open_segments

    def lock_window(self, request: LockRequest, policy: RetentionPolicy) -> tuple[Event, bool]:
        clock, state = self._clock, self._state
        boot, until = request.boot or clock.boot, request.uptime + policy.after
        is_motion = request.trigger == "motion"
        if is_motion and (event := self._locks.extend_motion_event(boot, request.uptime, policy.after)):
            for (
                counter,
                segment,
            ) in self._open_segments.items():  # may have opened while the request was queued
                self._locks.extend_events(counter, clock.boot, segment.uptime)
            return self._locks.events.get(event.id, event), False
        # A camera that has just failed is not recording, and its last footage matters most.
        cameras = {
            camera for camera, counter in state.last_closed.items() if counter in self._inventory.sizes
        }
        since = request.uptime - policy.before
        closed = find_segments_since(self._iterate_closed(boot, until), cameras, boot, since)
        opened = (c for c, s in self._open_segments.items() if boot == clock.boot and s.uptime <= until)
        segments = RangeSet.of(chain(closed, opened))
        pivot = max(segments, default=state.last_counter)
        times = boot, request.uptime, request.clock or clock.get_offset(), pivot, boot, until
        event = Event(state.last_event_id + 1, request.trigger, request.label, *times, segments)
        if request.boot and (duplicate := self._locks.find_duplicate(event)):
            return duplicate, False
        self._locks.add_event(event)
        return event, True

    def _iterate_closed(self, boot: str, until: float) -> Iterator[StoredSegment]:
        """Closed segments that began by the uptime `until` of `boot`, newest first."""
        counters = (c for c in reversed(self._inventory.sizes) if c not in self._open_segments)
        for counter, camera, summary in self._inventory.iterate_summaries(counters):
            if summary.uptime <= until if summary.boot == boot else summary.boot != self._clock.boot:
                yield StoredSegment(counter, camera, summary)

    def lock_range(
        self, footage: FootageRange, label: str | None, policy: RetentionPolicy
    ) -> tuple[Event, bool]:
        """Segments that are recorded later join the event, if they begin before the end of its clip."""
        first, last, pivot, seconds, clip = footage
        counters = [counter for counter in self._inventory.sizes if first <= counter <= last]
        if pivot not in counters or (summary := self._inventory.read_summary(pivot)) is None:
            raise UsageError(f"there is no segment {pivot} from {first} to {last}")
        event_id = self._state.last_event_id + 1
        event = Event.from_footage(event_id, label, RangeSet.of(counters), pivot, summary, seconds)
        event.clip = clip
        duplicate = self._locks.find_duplicate(event)
        if duplicate and not event.segments.subtract(duplicate.segments):
            return duplicate, False
        newest = self._inventory.read_summary(counters[-1])
        if clip and newest and newest.boot == self._clock.boot:
            # An event in an earlier boot precedes uptime 0 by an unknown duration.
            bound = min(clip.after, newest.end_uptime + policy.after)
            self._extend_event(event, event.uptime + clip.after if event.boot == newest.boot else bound)
        self._locks.add_event(event)
        return event, True

    def _extend_event(self, event: Event, until: float) -> None:
        """Add the segments that began since the client listed the store, and accept later ones."""
        event.end_boot = self._clock.boot
        event.end_uptime = min(until, self._clock.get_uptime() + MAX_WINDOW_SECONDS)
        last = event.segments.get_ranges()[-1][1]
        for counter in (counter for counter in self._inventory.sizes if counter > last):
            segment = self._open_segments.get(counter) or self._inventory.read_summary(counter)
            if segment and segment.uptime >= event.end_uptime:
                break
            event.segments.add(counter)
