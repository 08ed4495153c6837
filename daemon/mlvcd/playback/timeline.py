"""Orders a store's segments on one time axis, and selects footage from it."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from mlvcd.errors import MlvcdError, UsageError
from mlvcd.playback.event_span import locate_event
from mlvcd.store.events.event import Event, describe_missing_event
from mlvcd.store.listing import ListedSegment, StoreListing, list_store

UNDATED_GAP_SECONDS = 1.0


class TimelineSegment(NamedTuple):
    listed: ListedSegment
    start: float  # UTC; undated footage gets a synthetic timestamp between its dated neighbours

    @property
    def end(self) -> float:
        return self.start + self.listed.summary.seconds

    @property
    def is_dated(self) -> bool:
        return self.listed.start is not None


@dataclass(frozen=True)
class Selection:
    """The frames of `segments` from `start` up to `stop`, in recording order."""

    segments: list[TimelineSegment]
    start: float = float("-inf")
    stop: float = float("inf")

    @property
    def cameras(self) -> list[str]:
        return sorted({segment.listed.camera for segment in self.segments})

    def select_camera(self, camera: str) -> Selection:
        return Selection([s for s in self.segments if s.listed.camera == camera], self.start, self.stop)


def _assign_timestamps(segments: list[ListedSegment]) -> list[TimelineSegment]:
    """An undated boot follows the preceding footage. Leading undated boots end before the first date."""
    result: list[TimelineSegment] = []
    end, is_leading = 0.0, True
    # A segment without a journal has no boot id, and forms its own group.
    for _, group in groupby(segments, lambda s: s.start is None and (s.summary.boot or s.counter)):
        run = list(group)
        if is_leading and run[0].start is not None:
            shift = run[0].start - end - UNDATED_GAP_SECONDS
            result, is_leading = [TimelineSegment(s.listed, s.start + shift) for s in result], False
        origin = end + UNDATED_GAP_SECONDS - min(s.summary.uptime for s in run)
        positioned = [
            TimelineSegment(s, origin + s.summary.uptime if s.start is None else s.start) for s in run
        ]
        end = max(s.end for s in positioned[-8:])
        result += positioned
    return result


def format_local_time(utc: float) -> str:
    return f"{datetime.fromtimestamp(utc).astimezone():%Y-%m-%d %H:%M:%S %z}"


class Timeline:
    def __init__(self, root: Path, listing: StoreListing | None = None) -> None:
        self.root = root
        self.listing = listing or list_store(root)
        self.segments = _assign_timestamps([s for s in self.listing.segments if s.summary.frame_count])
        self.dated = [segment for segment in self.segments if segment.is_dated]
        self.by_counter = {segment.listed.counter: segment for segment in self.segments}

    def _build_selection(
        self, segments: Iterable[TimelineSegment], criterion: str, *bounds: float
    ) -> Selection:
        if not (selected := list(segments)):
            problem = f"has no footage {criterion}" if self.segments else "is empty"
            raise MlvcdError(f"{self.root} {problem}")
        return Selection(selected, *bounds)

    def select_all(self) -> Selection:
        return self._build_selection(self.segments, "")

    def select_time_range(self, start: float, stop: float, include_undated: bool = False) -> Selection:
        candidates = self.segments if include_undated else self.dated
        segments = (s for s in candidates if s.start < stop and s.end > start)
        hint = "; none of it is dated, so choose by --segments or --event"
        if self.dated:
            first, last = map(format_local_time, (self.dated[0].start, self.dated[-1].end))
            hint = f"; it has some from {first} to {last}"
        return self._build_selection(segments, f"at that time{hint}", start, stop)

    def select_counters(self, first: int, last: int) -> Selection:
        segments = (segment for segment in self.segments if first <= segment.listed.counter <= last)
        return self._build_selection(segments, "with those numbers; `mlvcd list` shows them")

    def get_event(self, number: int) -> Event:
        event = next((listed.event for listed in self.listing.events if listed.event.id == number), None)
        if event is None:
            raise UsageError(describe_missing_event(number))
        return event

    def select_event(self, number: int) -> Selection:
        """Select the event's exact range if it has one, or else its whole segments."""
        event = self.get_event(number)
        locked = [segment for segment in self.segments if segment.listed.counter in event.segments]
        if event.clip and (span := locate_event(event, locked)):
            overlapping = [s for s in locked if s.start < span.stop and s.end > span.start]
            if overlapping and span.start < span.stop:
                return Selection(overlapping, span.start, span.stop)
        return self._build_selection(locked, f"of {event}")
