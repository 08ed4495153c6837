"""Lists a store's segments and events with their best known dates. The store may be in use."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from mlvcd.errors import FormatError, UsageError
from mlvcd.store.events.event import Event, list_locked_segments
from mlvcd.store.layout import (
    check_readable,
    get_segment_name,
    is_store,
    list_cameras,
    list_segment_counters,
    normalize_camera_name,
)
from mlvcd.store.ledger.entries import EndedEntry
from mlvcd.store.ledger.pages import get_page_salt, list_page_numbers, read_corrections, read_page, read_state
from mlvcd.store.manifest import read_manifest
from mlvcd.store.segments.summary import SegmentSummary, scan_segment, summarize_segment
from mlvcd.util.clock_offset import ClockOffset, select_correction
from mlvcd.util.range_set import RangeSet


class ListedSegment(NamedTuple):
    counter: int
    camera: str
    path: str
    start: float | None  # UTC
    clock: ClockOffset
    summary: SegmentSummary
    is_locked: bool


class ListedEvent(NamedTuple):
    event: Event
    utc: float | None


class StoreListing(NamedTuple):
    segments: list[ListedSegment]  # oldest first
    events: list[ListedEvent]


def _read_index(root: Path) -> dict[tuple[int, str], SegmentSummary]:
    return {
        (entry.segment, entry.camera): SegmentSummary.from_entry(entry)
        for number in list_page_numbers(root)
        for entry in EndedEntry.iterate_valid(read_page(root, number), get_page_salt(number))
    }


def _iterate_summaries(root: Path) -> Iterator[tuple[int, str, str, SegmentSummary]]:
    """Use the ledger's summary for a segment whose size is unchanged, which avoids opening the file."""
    index = _read_index(root)
    for name in list_cameras(root):
        camera = normalize_camera_name(name)
        directory, counters = os.fspath(root / name), list_segment_counters(root / name)
        for counter in counters:
            path, summary = f"{directory}{os.sep}{get_segment_name(counter)}", index.get((counter, camera))
            try:
                if counter == counters[-1]:  # the newest segment is the most likely to be torn
                    summary = scan_segment(path, from_start=True)
                elif summary is None or summary.byte_count != os.stat(path).st_size:  # noqa: PTH116
                    summary = summarize_segment(path)
            except FileNotFoundError:  # the recorder has just deleted it
                continue
            yield counter, camera, path, summary


def resolve_corrections(
    summaries: Iterable[SegmentSummary], recorded: Mapping[str, ClockOffset]
) -> dict[str | None, ClockOffset | None]:
    """Return each boot's clock correction: from `recorded`, or else the best in the ordered `summaries`."""
    corrections: dict[str | None, ClockOffset | None] = {}
    for summary in summaries:
        corrections[summary.boot] = select_correction(
            corrections.get(summary.boot), summary.clock, summary.end_uptime
        )
    corrections.update(recorded.items())
    corrections[None] = None
    return corrections


def _read_exported_events(root: Path, counters: Iterable[int]) -> list[Event]:
    """Restrict each event to the exported `counters`. A damaged manifest gives no events, and no error."""
    with suppress(FormatError):
        if manifest := read_manifest(root):
            present = RangeSet.of(counters)
            return [replace(e, segments=e.segments.intersect(present)) for e in manifest.events.values()]
    return []


def list_store(root: Path) -> StoreListing:
    if root.is_file() and root.suffix.lower() == ".zip":
        raise UsageError(f"{root} is a zip file; unpack it, and give the directory")
    check_readable(root)
    state, rows = read_state(root), sorted(_iterate_summaries(root), key=itemgetter(0, 1))
    corrections = resolve_corrections(map(itemgetter(3), rows), read_corrections(root, state))
    if is_store(root):
        events = list(state.events.values())
    else:
        events = _read_exported_events(root, map(itemgetter(0), rows))
    locked, segments = set(list_locked_segments(events)), []
    for counter, camera, path, summary in rows:
        clock = summary.clock.apply_correction(corrections[summary.boot], summary.uptime)
        segments.append(
            ListedSegment(
                counter, camera, path, clock.to_utc(summary.uptime), clock, summary, counter in locked
            )
        )
    return StoreListing(
        segments, [ListedEvent(event, event.get_utc(corrections.get(event.boot))) for event in events]
    )
