"""Crash recovery: on opening a store, records in the ledger what the previous recorder could not."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, takewhile
from pathlib import Path
from typing import NamedTuple

from mlvcd.store.catalog import SegmentCatalog
from mlvcd.store.disk import Disk
from mlvcd.store.events.event import Event, parse_trigger
from mlvcd.store.events.hard_stops import build_hard_stop
from mlvcd.store.events.locks import find_segments_since
from mlvcd.store.inventory import SegmentInventory
from mlvcd.store.layout import get_segment_name
from mlvcd.store.ledger.entries import BeganEntry
from mlvcd.store.ledger.lock_backup import read_backup
from mlvcd.store.ledger.pages import get_page_salt, list_page_numbers, read_page
from mlvcd.store.ledger.state import LedgerState
from mlvcd.store.log import json_lines
from mlvcd.store.retention.policy import RetentionPolicy
from mlvcd.store.segments.entries import EventEntry, SegmentLink, parse_start_entry
from mlvcd.store.segments.summary import SegmentSummary, compute_link_hash, summarize_segment
from mlvcd.util.clock import Clock
from mlvcd.util.range_set import RangeSet

MAX_UNCLOSED_SEGMENTS = 16  # per camera: the newest segments, whose `ended` entries a crash may have lost


class RecoveryResult(NamedTuple):
    last_counter: int
    links: dict[str, SegmentLink]  # to each camera's last closed segment
    hard_stop: Event | None  # the event that this recovery created
    recovered_event_ids: list[int]  # events that the ledger had lost


def recover_unclosed_segments(
    root: Path, catalog: SegmentCatalog, clock: Clock, disk: Disk
) -> RecoveryResult:
    """Also recovers lost locks, locks a hard stop, and opens the ledger. Call before any writer starts."""
    ledger, locks, inventory, policy = catalog.ledger, catalog.locks, catalog.inventory, catalog.policy
    state, links = ledger.state, dict[str, SegmentLink]()
    last_counter = max(state.last_counter, next(reversed(inventory.sizes), 0))
    tail: list[
        tuple[int, str, SegmentSummary, str]
    ] = []  # the link hash is empty if the ledger has the segment
    for camera, counters in inventory.initial_counters.items():
        for counter in reversed(counters[-MAX_UNCLOSED_SEGMENTS:]):
            is_in_ledger = ledger.is_new or counter <= state.last_closed.get(camera, 0)
            if is_in_ledger and camera in links:
                break
            if path := inventory.find_owned_segment(camera, counter):
                with suppress(OSError):  # an unreadable segment must not prevent recording
                    _sync_segment(path, disk)
                    link_hash = compute_link_hash(
                        path, json_lines.read_file(path.with_suffix(json_lines.JOURNAL_SUFFIX))
                    )
                    links.setdefault(camera, SegmentLink(counter, link_hash))
                    tail.append((counter, camera, summarize_segment(path), "" if is_in_ledger else link_hash))
    recovered_ids = _recover_locks(root, catalog)  # before the ledger is opened and anything is deleted
    if ledger.is_new:
        state.first_counter, state.last_counter = last_counter + 1, last_counter
        for camera, newest in links.items():
            state.retained.add(inventory.initial_counters[camera][0], newest.counter)
            state.last_closed[camera] = newest.counter
    if hard_stop := build_hard_stop(inventory, state, policy.before) if policy.hard_stops else None:
        locks.add_event(hard_stop)
    locks.limit_hard_stops(policy.hard_stops)
    for entry in _find_removed_segments(root, inventory.initial_counters, state.last_counter):
        ledger.record(entry)
    inventory.initial_counters.clear()
    ledger.open()
    for counter, camera, summary, link_hash in sorted(tail):
        if link_hash:
            catalog.notify_closed(camera, counter, summary, link_hash)
    if timed := [item for item in tail if item[2].boot]:
        locks.resume_events(max(timed)[2], clock.boot, clock.get_uptime() + policy.after)
    return RecoveryResult(last_counter, links, hard_stop, recovered_ids)


def _sync_segment(segment: Path, disk: Disk) -> None:
    """A killed recorder leaves its last writes in the page cache, and a link must hash only durable data."""
    for path in filter(Path.is_file, (segment, segment.with_suffix(json_lines.JOURNAL_SUFFIX))):
        with path.open("rb") as file:
            disk.sync(file.fileno())
    disk.sync_directory(segment.parent)


def _find_removed_segments(
    root: Path, counters: Mapping[str, list[int]], newest: int
) -> Iterator[BeganEntry]:
    """Yield an entry for each absent segment that a journal links to and whose counter is above `newest`.

    The recorder deletes only segments that are in its ledger, so such a gap means that the ledger was
    truncated. Without these entries, the gap would later look like the recorder's own deletion.
    """
    for camera, camera_counters in counters.items():
        for counter in filter(newest.__lt__, camera_counters):
            with suppress(OSError):
                path = root / camera / get_segment_name(counter)
                data = json_lines.read_file(path.with_suffix(json_lines.JOURNAL_SUFFIX))
                link = parse_start_entry(data).get_predecessor()
                is_unrecorded = link and newest < link.counter < counter
                if link and is_unrecorded and not path.with_name(get_segment_name(link.counter)).is_file():
                    yield BeganEntry(link.counter, camera)


def _recover_locks(root: Path, catalog: SegmentCatalog) -> list[int]:
    """Restore the events that the ledger lost, from the backup or else the journals. Returns their ids."""
    ledger, locks, inventory, policy = catalog.ledger, catalog.locks, catalog.inventory, catalog.policy
    backup, state = read_backup(root), ledger.state
    lost = {i: event for i, (position, event) in backup.changes.items() if position > ledger.initial_position}
    if not backup.is_intact:
        known = backup.changes.keys() | state.events.keys()
        rebuilt = {e.id: e for e in _rebuild_from_journals(inventory, state, policy) if e.id not in known}
        unlocked = set(_read_unlocked_ids(root)) if rebuilt else set()
        lost |= {event_id: event for event_id, event in rebuilt.items() if event_id not in unlocked}
    present, recovered = RangeSet.of(inventory.sizes if lost else ()), []
    for event_id, event in sorted(lost.items()):
        current = state.events.get(event_id)
        if event is None and current:
            locks.remove_event(event_id, "asked")
        elif event and not (current and current.to_entry() == event.to_entry()):
            locks.save_event(replace(event, segments=event.segments.intersect(present)))
            recovered.append(event_id)
    state.last_event_id = max(state.last_event_id, backup.last_event_id)
    return recovered


def _read_unlocked_ids(root: Path) -> Iterator[int]:
    for number in list_page_numbers(root):
        entries = json_lines.iterate_entries(read_page(root, number), get_page_salt(number), "unlocked")
        yield from (entry["event"] for entry in entries if isinstance(entry.get("event"), int))


def _rebuild_from_journals(
    inventory: SegmentInventory, state: LedgerState, policy: RetentionPolicy
) -> Iterator[Event]:
    """Only segments without an `ended` entry can name an event that the ledger lacks."""
    counters: list[int] = []
    for camera, found in inventory.initial_counters.items():
        for counter in found[bisect_left(found, state.last_closed.get(camera, 0) + 1) :]:
            entries = list(EventEntry.iterate_valid(*inventory.read_journal(camera, counter)))
            if entries and (summary := inventory.read_summary(counter)) and summary.boot:
                counters = counters or sorted(inventory.sizes)
                for entry in entries:
                    with suppress(ValueError):  # an unknown trigger, or a reversed range
                        yield _rebuild_event(entry, inventory, counters, counter, summary, policy)


def _rebuild_event(
    entry: EventEntry,
    inventory: SegmentInventory,
    counters: list[int],
    pivot: int,
    summary: SegmentSummary,
    policy: RetentionPolicy,
) -> Event:
    """The event locks the segments in `entry`, and the policy's window around the entry's frame."""
    boot, uptime = summary.boot or "", summary.get_frame_uptime(entry.frame)
    until, index = uptime + policy.after, bisect_left(counters, pivot)
    later = takewhile(
        lambda s: s.summary.boot is None or (s.summary.boot == boot and s.summary.uptime < until),
        inventory.iterate_summaries(counters[i] for i in range(index + 1, len(counters))),
    )
    earlier = inventory.iterate_summaries(counters[i] for i in range(index, -1, -1))
    window = find_segments_since(earlier, inventory.cameras, boot, uptime - policy.before)
    segments, trigger = RangeSet(entry.segments), parse_trigger(entry.trigger)
    for counter in chain([pivot], window, (counter for counter, _, _ in later)):
        segments.add(counter)
    return Event(entry.event, trigger, entry.label, boot, uptime, summary.clock, pivot, boot, until, segments)
