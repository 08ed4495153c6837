"""Assigns each frame of any source its own slot on a constant-rate timeline.

| Timestamps | Treatment |
|---|---|
| on time | the next slot, without delay |
| late | a gap, less the slots that the following frames need; so a burst fills the gap before it |
| early | the next slot, up to a maximum lag |
| missing, repeated, or outliers that the following frames contradict | interpolated |
| a jump that the following frames confirm | a pause if forward and at most an hour, otherwise a splice |

It does no I/O and reads no clock.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from mlvcd.capture.frame_grid import SLOT_TOLERANCE

MAX_PAUSE_SECONDS = 3600
MAX_LAG_SECONDS = 1.0
# The lookahead window.
LOOKAHEAD_SECONDS, MIN_LOOKAHEAD_FRAMES, MAX_LOOKAHEAD_FRAMES = 1.0, 5, 64
MAX_CONSECUTIVE_OUTLIERS = 3  # without lookahead; one more is a splice
# For live sources: how far a frame's time may be before and after its arrival.
MAX_LATENCY_SECONDS, MAX_LEAD_SECONDS = 5.0, 0.25
CATCH_UP_SECONDS = 2.0  # of uninterrupted lag, after which a live source counts as faster than its rate
STEADY_TOLERANCE = 0.1  # periods


@dataclass(slots=True)
class _PendingFrame[T]:
    item: T
    timestamp: float | None
    arrival: float | None


class Retimed[T](NamedTuple):
    item: T
    seconds: float | None  # None for a surplus frame, for which there is no slot
    lag: float = 0.0  # seconds from its timestamp to its slot; 0 if it was interpolated


type _IndexedTimestamps = list[tuple[int, float]]  # of the pending frames that have a timestamp


def _take_ascending(known: _IndexedTimestamps) -> _IndexedTimestamps:
    """Up to the first step back, beyond which timestamps cannot be compared."""
    steps = enumerate(pairwise(known), 1)
    return known[: next((count for count, (first, last) in steps if last[1] < first[1]), None)]


class Retimer[T]:
    """Frames leave in input order, and at most `max_pending` of them are buffered.

    Without arrival times, output timestamps start at zero. With them, the output is on the arrival clock
    and stays within `MAX_LATENCY_SECONDS` of it, whichever clock the input timestamps are on.
    """

    def __init__(self, period: float, max_pending: int = MAX_LOOKAHEAD_FRAMES) -> None:
        self._period, self._max_pending = period, max_pending
        self._max_lag_slots = max(2.0, MAX_LAG_SECONDS / period)
        self._catch_up_slots = max(8.0, CATCH_UP_SECONDS / period)
        self._pending: deque[_PendingFrame[T]] = deque()
        self._last_pushed: tuple[float | None, float | None] = None, None  # timestamp and arrival
        self._start = 0.0  # the result for slot 0
        self._origin: float | None = None  # the timestamp of slot 0
        self._next_slot = 0
        self._last_timestamp, self._last_interval = -math.inf, math.nan  # of accepted timestamps
        self._recent_gaps = 0, 0  # empty slots before each of the last two frames
        self._outlier_count = self._early_count = 0  # consecutive
        self._catch_up_end_slot = 0.0

    def __len__(self) -> int:
        return len(self._pending)

    def push(self, item: T, timestamp: float | None, arrival: float | None = None) -> None:
        last_timestamp, last_arrival = self._last_pushed
        if timestamp is not None and timestamp != last_timestamp:
            self._last_pushed = timestamp, arrival
        elif arrival is None or last_arrival is None or last_timestamp is None:
            timestamp = arrival
        else:
            timestamp = last_timestamp + arrival - last_arrival
        self._pending.append(_PendingFrame(item, timestamp, arrival))

    def pop(self, force: bool = False) -> Retimed[T] | None:
        """Return the oldest frame, or None if it needs more lookahead and `force` is not set."""
        if not self._pending:
            return None
        head = self._pending[0]
        if head.timestamp is not None and self._origin is not None and self._is_continuous(head):
            lateness = self._get_lateness(head.timestamp, 0)
            if lateness <= SLOT_TOLERANCE:
                return self._accept_head(head.timestamp, 0)
            if head.arrival is not None and self._is_steady(
                self._last_interval, head.timestamp - self._last_timestamp
            ):
                return self._accept_head(head.timestamp, round(lateness))
        return self._pop_with_lookahead(force or self._is_lookahead_complete())

    def _pop_with_lookahead(self, is_final: bool) -> Retimed[T] | None:
        head = self._pending[0]
        if not is_final and head.arrival is None:  # only a live source gains from an early decision
            return None
        known = [(i, frame.timestamp) for i, frame in enumerate(self._pending) if frame.timestamp is not None]
        if head.timestamp is None:
            return self._interpolate_head(known)
        timestamp, following = head.timestamp, known[1:]
        is_continuous = self._origin is not None and self._is_continuous(head)
        if self._origin is not None and self._is_outlier(timestamp, is_continuous, following):
            self._outlier_count += 1
            return self._interpolate_head(following)
        intervals = [later - earlier for (_, earlier), (_, later) in pairwise(known[:3])]
        is_steady = len(intervals) == 2 and self._is_steady(*intervals)
        is_gap_filled = is_continuous and not self._count_empty_slots(known)
        if not (is_final or is_steady or is_gap_filled):
            return None
        if not is_continuous:
            is_confirmed = len(following) > 1 or self._outlier_count >= MAX_CONSECUTIVE_OUTLIERS
            if self._origin is not None and not is_confirmed:
                self._outlier_count += 1
                return self._interpolate_head([])
            self._set_origin(timestamp, head.arrival, known)
        return self._accept_head(timestamp, self._count_empty_slots(known))

    def _is_lookahead_complete(self) -> bool:
        count, first, last = len(self._pending), self._pending[0].timestamp, self._pending[-1].timestamp
        if count >= self._max_pending:
            return True
        first = self._last_timestamp if first is None else first
        return count >= MIN_LOOKAHEAD_FRAMES and last is not None and last - first > LOOKAHEAD_SECONDS

    def _is_steady(self, interval: float, next_interval: float) -> bool:
        """Whether two intervals are those of a source that is not catching up."""
        tolerance = STEADY_TOLERANCE * self._period
        return abs(next_interval - interval) <= tolerance and interval >= self._period - tolerance

    def _is_continuous(self, frame: _PendingFrame[T]) -> bool:
        if frame.timestamp is None or not 0 <= frame.timestamp - self._last_timestamp <= MAX_PAUSE_SECONDS:
            return False
        seconds = self._start + frame.timestamp - (self._origin or 0)
        return frame.arrival is None or -MAX_LEAD_SECONDS <= frame.arrival - seconds <= MAX_LATENCY_SECONDS

    def _is_outlier(self, timestamp: float, is_continuous: bool, following: _IndexedTimestamps) -> bool:
        """Whether a later frame returns to the timeline that the oldest frame has left."""
        if is_continuous:
            return any(self._last_timestamp < later < timestamp for _, later in following)
        return any(
            later - self._last_timestamp >= (index + 1 - SLOT_TOLERANCE) * self._period
            and self._is_continuous(self._pending[index])
            for index, later in following
        )

    def _get_lateness(self, timestamp: float, index: int) -> float:
        """In periods, of the pending frame at `index`, if no slot before it stays empty."""
        return (timestamp - (self._origin or 0)) / self._period - self._next_slot - index

    def _count_empty_slots(self, known: _IndexedTimestamps) -> int:
        lateness = min(self._get_lateness(later, index) for index, later in _take_ascending(known))
        return round(lateness) if lateness > SLOT_TOLERANCE else 0

    def _set_origin(self, timestamp: float, arrival: float | None, known: _IndexedTimestamps) -> None:
        """Tie the timestamps to the slots, at the first frame and at each splice."""
        earliest = min(later - index * self._period for index, later in _take_ascending(known))
        if arrival is None:
            self._origin = earliest - (self._next_slot + min(self._recent_gaps)) * self._period
            return
        clock_offset = arrival - timestamp
        if self._origin is None:
            if -MAX_LEAD_SECONDS <= clock_offset <= MAX_LATENCY_SECONDS:  # both are on one clock
                clock_offset = 0.0
            self._start = earliest + clock_offset
        self._origin = self._start - clock_offset

    def _accept_head(self, timestamp: float, gap: int) -> Retimed[T]:
        lag_slots = gap - self._get_lateness(timestamp, 0)
        self._last_timestamp, self._last_interval = timestamp, timestamp - self._last_timestamp
        self._outlier_count = 0
        self._early_count = self._early_count + 1 if lag_slots > SLOT_TOLERANCE else 0
        is_surplus = lag_slots > self._max_lag_slots
        if self._early_count and self._pending[0].arrival is not None:
            is_surplus |= (
                self._early_count > self._catch_up_slots or self._next_slot < self._catch_up_end_slot
            )
        if is_surplus:
            self._catch_up_end_slot = self._next_slot + self._catch_up_slots
            return Retimed(self._pending.popleft().item, None)
        return self._assign_slot(gap, lag_slots * self._period)

    def _interpolate_head(self, known: _IndexedTimestamps) -> Retimed[T]:
        """Split the gap before the next timestamp evenly, up to the size of the previous frame's gap."""
        usable = [(index, later) for index, later in known if self._is_continuous(self._pending[index])]
        if not usable:
            return self._assign_slot(min(self._recent_gaps))
        gap = self._count_empty_slots(usable) // (usable[0][0] + 1)
        return self._assign_slot(min(gap, self._recent_gaps[-1]))

    def _assign_slot(self, gap: int, lag: float = 0.0) -> Retimed[T]:
        slot = self._next_slot + gap
        self._next_slot, self._recent_gaps = slot + 1, (self._recent_gaps[-1], gap)
        return Retimed(self._pending.popleft().item, self._start + slot * self._period, lag)


def retime_all[T](
    frames: Iterable[tuple[T, float | None]], period: float, max_pending: int = MAX_LOOKAHEAD_FRAMES
) -> Iterator[Retimed[T]]:
    """For a source that is not live. `frames` pairs each item with its timestamp."""
    retimer: Retimer[T] = Retimer(period, max_pending)
    for item, timestamp in frames:
        retimer.push(item, timestamp)
        while retimed := retimer.pop():
            yield retimed
    while retimed := retimer.pop(force=True):
        yield retimed
