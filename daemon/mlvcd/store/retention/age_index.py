"""Finds the segments that are older than `max_age`, by a confirmed clock or by uptime only."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from mlvcd.store.inventory import SegmentInventory
from mlvcd.store.ledger.state import LedgerState
from mlvcd.store.segments.summary import SegmentSummary
from mlvcd.util.clock import Clock

MAX_READS_PER_CALL = 100


class _EndBound(NamedTuple):
    """Upper bounds of a segment's end time."""

    uptime: float  # on the clock of the running boot, so negative for most segments of earlier boots
    utc: float  # infinite if neither this segment nor a later one has a confirmed date


class AgeIndex:
    def __init__(self, inventory: SegmentInventory, state: LedgerState, clock: Clock) -> None:
        self._inventory, self._state, self._clock = inventory, state, clock
        self._opened_uptime = clock.get_uptime()
        self._summaries: dict[int, SegmentSummary | None] = {}
        self._bounds: dict[int, _EndBound] = {}
        self._bound_scan = self._scan_bounds()

    def discard_segment(self, counter: int) -> None:
        self._summaries.pop(counter, None)
        self._bounds.pop(counter, None)

    def find_expired(self, counters: Iterable[int], max_age: float, max_count: int) -> tuple[list[int], bool]:
        """The expired prefix of `counters`, and whether another call is needed to finish.

        Counters are in chronological order, so an expired segment proves that all before it are expired.
        """
        uptime, clock_offset = self._clock.get_uptime(), self._clock.get_offset()
        now_utc = clock_offset.to_utc(uptime) if clock_offset.is_confirmed else None
        scanned: list[int] = []
        expired_count = read_count = 0
        for counter in counters:
            if expired_count >= max_count or read_count >= MAX_READS_PER_CALL:
                return scanned[: min(expired_count, max_count)], True
            if counter not in self._summaries:
                self._summaries[counter], read_count = self._inventory.read_summary(counter), read_count + 1
            age = self._get_exact_age(self._summaries[counter], uptime, now_utc)
            if age is None and counter not in self._bounds and self._advance_bound_scan():
                return scanned[:expired_count], True
            if age is None and (bound := self._bounds.get(counter)):
                age = max(uptime - bound.uptime, (now_utc or 0) - bound.utc)
            if age is not None and age <= max_age:
                break
            scanned.append(counter)
            expired_count = expired_count if age is None else len(scanned)
        return scanned[: min(expired_count, max_count)], expired_count > max_count

    def _get_exact_age(
        self, summary: SegmentSummary | None, uptime: float, now_utc: float | None
    ) -> float | None:
        if summary and summary.boot == self._clock.boot:
            return uptime - summary.end_uptime
        end_utc = self._get_confirmed_end(summary) if summary else math.inf
        return now_utc - end_utc if now_utc and now_utc >= end_utc else None

    def _get_confirmed_end(self, summary: SegmentSummary) -> float:
        clock_offset = summary.clock.apply_correction(
            self._state.get_correction(summary.boot), summary.uptime
        )
        return (clock_offset.is_confirmed and clock_offset.to_utc(summary.end_uptime)) or math.inf

    def _advance_bound_scan(self) -> bool:
        """Returns False once the scan is complete."""
        bounds = dict(islice(self._bound_scan, MAX_READS_PER_CALL))
        self._bounds |= bounds
        return bool(bounds)

    def _scan_bounds(self) -> Iterator[tuple[int, _EndBound]]:
        """Newest first. As an upper bound, each boot is assumed to end at the next boot's first frame.

        Uptime before a boot's first segment does not count, since the card may have been in another recorder.
        """
        boot, offset = self._clock.boot, 0.0  # `offset` converts uptimes of `boot` to the running boot
        earliest_start, bound = self._opened_uptime, _EndBound(self._clock.get_uptime(), math.inf)
        for counter in list(reversed(self._inventory.sizes)):
            summary = self._inventory.read_summary(counter)
            if summary and summary.boot:
                if summary.boot != boot:
                    boot, offset = summary.boot, earliest_start - summary.end_uptime
                earliest_start = min(earliest_start, summary.uptime + offset)
                bound = _EndBound(
                    summary.end_uptime + offset, min(bound.utc, self._get_confirmed_end(summary))
                )
            yield counter, bound
