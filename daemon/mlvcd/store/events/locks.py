"""The table of locked segments: creating, extending, evicting and removing events."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from mlvcd.errors import UsageError
from mlvcd.store.events.event import MAX_EVENTS, Event, Trigger, describe_missing_event, list_locked_segments
from mlvcd.store.ledger.entries import UnlockedEntry
from mlvcd.store.ledger.writer import LedgerWriter
from mlvcd.store.log.json_lines import Entry
from mlvcd.store.segments.summary import SegmentSummary
from mlvcd.units.limits import MAX_SEGMENT_DURATION_SECONDS
from mlvcd.util.clock_offset import ClockOffset

MAX_MOTION_SECONDS = 600  # then a new event begins, so that the older part can be evicted first
# Each extension of a motion event is a ledger write, so it adds this fraction of `after` as a margin.
MOTION_EXTENSION_MARGIN = 0.1
SHORT_BOOT_SECONDS = 120
# A segment can exceed its nominal length by a run of drop records and a frame period.
MAX_SEGMENT_SPAN_SECONDS = MAX_SEGMENT_DURATION_SECONDS + 200


class LockRequest(NamedTuple):
    trigger: Trigger
    label: str | None
    uptime: float
    # Set only for a request that an earlier process accepted, perhaps in another boot.
    boot: str | None = None
    clock: ClockOffset | None = None


def find_segments_since(
    newest_first: Iterable[tuple[int, str, SegmentSummary]], cameras: Collection[str], boot: str, since: float
) -> Iterator[int]:
    """Yield the counters of the segments that end after the uptime `since` of `boot`.

    The time between boots is unknown, so each boot is assumed to end when the next one begins.
    """
    remaining = set(cameras)  # cameras that may have another segment in the window
    undated: set[str] = set()
    for counter, camera, segment in newest_first:
        if segment.boot is None:  # it has no journal and so no uptime; include one for each camera
            if segment.frame_count and camera in remaining and camera not in undated:
                undated.add(camera)
                yield counter
            continue
        if segment.boot != boot:
            if since >= 0:
                return
            boot, since = segment.boot, since + segment.end_uptime
        if segment.end_uptime > since:
            yield counter
        if segment.uptime <= since:
            remaining.discard(camera)
        if not remaining or segment.uptime < since - MAX_SEGMENT_SPAN_SECONDS:
            return


class LockTable:
    """Changes go to the ledger, and are durable once it is committed."""

    def __init__(self, ledger: LedgerWriter, on_eviction: Callable[[Event, str], None]) -> None:
        self.revision = 0
        self._ledger = ledger
        self._on_eviction = on_eviction
        self._eviction_order: dict[int, None] | None = None

    @property
    def events(self) -> dict[int, Event]:
        return self._ledger.state.events

    @property
    def segments(self) -> dict[int, None]:
        """The locked counters, in eviction order."""
        if self._eviction_order is None:
            self._eviction_order = dict.fromkeys(list_locked_segments(self.events.values()))
        return self._eviction_order

    def _record_change(self, entry: Entry | UnlockedEntry) -> None:
        self._eviction_order = None
        self.revision += 1
        self._ledger.record(entry)

    def save_event(self, event: Event) -> None:
        self._record_change(event.to_entry())

    def add_event(self, event: Event) -> None:
        self.save_event(event)
        if len(self.events) > MAX_EVENTS:
            lowest = min(self.events.values(), key=lambda event: event.priority)
            self.remove_event(lowest.id, "count")
            self._on_eviction(lowest, "count")

    def limit_hard_stops(self, max_count: int) -> None:
        """Keep the newest `max_count` hard stops in each group: moving, stationary, and short boots.

        Stationary stops are routine in a car that cuts the power, so their eviction is not reported. Short
        boots are a separate group because a crash can leave the board in a boot loop.
        """
        counts: Counter[tuple[bool, bool]] = Counter()
        for event in sorted(self.events.values(), key=lambda event: event.id, reverse=True):
            if event.trigger == "hard-stop":
                group = event.is_moving, not event.is_moving and event.uptime < SHORT_BOOT_SECONDS
                counts[group] += 1
                if counts[group] > max_count:
                    self.remove_event(event.id, "count")
                    if event.is_moving:
                        self._on_eviction(event, "count")

    def find_duplicate(self, event: Event) -> Event | None:
        """An event from the same request, which was repeated because its result was unknown."""

        def get_identity(event: Event) -> tuple[object, ...]:
            return event.trigger, event.label, event.boot, event.uptime, event.clip

        return next((e for e in self.events.values() if get_identity(e) == get_identity(event)), None)

    def extend_motion_event(self, boot: str, uptime: float, after: float) -> Event | None:
        """Extend the active motion event, if any, to at least `after` seconds past `uptime`."""
        for event in reversed(self.events.values()):
            if event.trigger == "motion":
                if event.boot != boot or uptime > min(event.end_uptime, event.uptime + MAX_MOTION_SECONDS):
                    break
                if uptime + after > event.end_uptime:
                    until = uptime + after * (1 + MOTION_EXTENSION_MARGIN)
                    self._ledger.record(
                        replace(event, end_uptime=until).to_entry()
                    )  # the segments stay the same
                return self.events[event.id]
        return None

    def extend_events(self, counter: int, boot: str, uptime: float) -> None:
        for event in list(self.events.values()):
            if event.end_boot == boot and uptime < event.end_uptime:
                if counter not in event.segments:
                    event.segments.add(counter)
                    self.save_event(event)
            elif not event.segments:
                self.remove_event(event.id, "empty")

    def resume_events(self, last: SegmentSummary, boot: str, until: float) -> None:
        """Continue in `boot`, up to the uptime `until`, the events that were open when `last` ended.

        Their clips are dropped, since a clip would exclude the footage of this boot.
        """
        for event in list(self.events.values()):
            if boot != last.boot == event.end_boot and event.end_uptime > last.end_uptime:
                self.save_event(replace(event, end_boot=boot, end_uptime=until, clip=None))

    def remove_event(self, event_id: int, reason: str) -> None:
        if event_id not in self.events:
            raise UsageError(describe_missing_event(event_id))
        self._record_change(UnlockedEntry(event_id, reason))

    def evict_segment(self, counter: int, reason: str) -> None:
        """Remove a segment from every event, and remove the events that become empty."""
        order = self.segments
        del order[counter]
        for event in [event for event in self.events.values() if counter in event.segments]:
            event.segments.discard(counter)
            if event.segments:
                self.save_event(event)
            else:
                self.remove_event(event.id, reason)
            self._on_eviction(event, reason)
        self._eviction_order = order  # the order of the other segments is unchanged
