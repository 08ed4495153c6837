"""Outlier rejection for GPS fixes, ahead of the journal, the clock and the braking detector.

A fix that is consistent with the previous one passes at once. Any other is held and compared with both
neighbours: an outlying position is dropped, and an outlying speed or time is replaced. There is no I/O.
"""

import math
from statistics import median
from typing import NamedTuple

from mlvcd.sensors.nmea import GpsFix

EARTH_RADIUS_METRES = 6_371_000
MAX_HOLD_SECONDS = 2.5
MAX_ARRIVAL_JITTER_SECONDS = 1.5
MIN_INTERVAL_SECONDS = 0.01
POSITION_TOLERANCE_METRES = 25
POSITION_NOISE_METRES = 0.6  # from one fix to the next
# In m/s, and m/s^2.
SPEED_TOLERANCE, MAX_UNKNOWN_SPEED = 1.5, 340.0
NORMAL_ACCELERATION, MAX_ACCELERATION = 2.5, 12.0


class TimedFix(NamedTuple):
    fix: GpsFix
    arrival: float  # seconds, on a clock that never steps


def measure_distance(first: GpsFix, second: GpsFix) -> float:
    """Return the great-circle distance in metres."""
    latitudes = math.radians(first.latitude), math.radians(second.latitude)
    longitude_term = math.sin(math.radians(second.longitude - first.longitude) / 2) ** 2
    haversine = math.sin((latitudes[1] - latitudes[0]) / 2) ** 2
    haversine += math.cos(latitudes[0]) * math.cos(latitudes[1]) * longitude_term
    return 2 * EARTH_RADIUS_METRES * math.asin(min(1.0, math.sqrt(haversine)))


def _has_consistent_time(first: TimedFix, second: TimedFix) -> bool:
    interval = second.fix.utc - first.fix.utc
    return interval > 0 and abs(interval - (second.arrival - first.arrival)) <= MAX_ARRIVAL_JITTER_SECONDS


def measure_interval(first: TimedFix, second: TimedFix) -> float:
    """Return seconds between the fixes: by the receiver's clock, or by arrival if that clock has stepped."""
    if _has_consistent_time(first, second):
        return second.fix.utc - first.fix.utc
    return max(MIN_INTERVAL_SECONDS, second.arrival - first.arrival)


def _measure_ground_speed(first: TimedFix, second: TimedFix) -> float:
    return measure_distance(first.fix, second.fix) / measure_interval(first, second)


def _is_reachable(first: TimedFix, second: TimedFix) -> bool:
    interval, speeds = measure_interval(first, second), (first.fix.speed, second.fix.speed)
    speed = max((speed for speed in speeds if speed is not None), default=MAX_UNKNOWN_SPEED)
    max_distance = (speed + NORMAL_ACCELERATION * interval) * interval + POSITION_TOLERANCE_METRES
    return measure_distance(first.fix, second.fix) <= max_distance


def _get_speed(previous: TimedFix | None, current: TimedFix) -> float | None:
    """Return the reported speed, or else the speed derived from the positions."""
    if current.fix.speed is None and previous and measure_interval(previous, current) <= MAX_HOLD_SECONDS:
        return _measure_ground_speed(previous, current)
    return current.fix.speed


def _filter_speed(
    previous_speed: float, speed: float, previous: TimedFix | None, held: TimedFix, following: TimedFix
) -> float:
    """Return the speed of `held`, limited to the change from `previous_speed` that is confirmed."""
    next_speed = following.fix.speed
    if next_speed is not None and abs(next_speed - previous_speed) <= SPEED_TOLERANCE:
        return median([previous_speed, speed, next_speed])
    estimate = _measure_ground_speed(held, following)
    tolerance = max(SPEED_TOLERANCE, POSITION_NOISE_METRES / measure_interval(held, following))
    if next_speed is not None and not (estimate and _is_reachable(held, following)):
        estimate, tolerance = next_speed, SPEED_TOLERANCE
    elif previous and held.fix.speed is not None:  # a true speed lies between the means before and after it
        estimate = median([_measure_ground_speed(previous, held), speed, estimate])
    if abs(estimate - speed) <= tolerance:
        return speed
    if abs(estimate - previous_speed) <= tolerance:
        return previous_speed
    return median([previous_speed, speed, estimate])


class FixFilter:
    def __init__(self) -> None:
        self._accepted: TimedFix | None = None
        self._held: TimedFix | None = None
        self._acceleration = 0.0  # up to the accepted fix

    def add_fix(self, fix: GpsFix, now: float) -> list[GpsFix]:
        """Return the fixes that are now accepted, in order, each with its `delay`."""
        current, latest = TimedFix(fix, now), self._held or self._accepted
        if latest and fix.utc == latest.fix.utc:  # the same epoch from another talker, or a frozen receiver
            return []
        accepted = []
        held, self._held = self._held, None
        if held and (filtered := self._filter_fix(held, current)):
            accepted.append(self._accept_fix(filtered, now))
        if self._is_expected(current):
            accepted.append(self._accept_fix(current, now))
        else:
            self._held = current
        return accepted

    def flush_expired(self, now: float) -> list[GpsFix]:
        """Release a held fix that has timed out. Its speed is kept, as a collision may end the fixes."""
        held = self._held
        if held is None or now - held.arrival < MAX_HOLD_SECONDS:
            return []
        self._held = None
        is_outlier = self._accepted and not _is_reachable(self._accepted, held)
        return [] if is_outlier else [self._accept_fix(held, now)]

    def _measure_acceleration(self, current: TimedFix) -> float:
        previous, speed = self._accepted, _get_speed(self._accepted, current)
        if previous is None or previous.fix.speed is None or speed is None:
            return 0.0
        return (speed - previous.fix.speed) / measure_interval(previous, current)

    def _is_expected(self, current: TimedFix) -> bool:
        previous = self._accepted
        if not (previous and _has_consistent_time(previous, current) and _is_reachable(previous, current)):
            return False
        if measure_interval(previous, current) > MAX_HOLD_SECONDS:  # the first fix after an outage
            return False
        acceleration = self._measure_acceleration(current)
        if abs(acceleration) <= NORMAL_ACCELERATION:
            return True
        # A confirmed hard deceleration may continue.
        is_sustained = abs(acceleration - self._acceleration) <= NORMAL_ACCELERATION < abs(self._acceleration)
        return is_sustained and abs(acceleration) <= MAX_ACCELERATION

    def _filter_fix(self, held: TimedFix, following: TimedFix) -> TimedFix | None:
        previous = self._accepted
        is_recent = previous is not None and measure_interval(previous, held) <= MAX_HOLD_SECONDS
        is_anchored = previous is not None and is_recent and _is_reachable(previous, held)
        if not (is_anchored or _is_reachable(held, following)):
            return None
        if previous is None:
            return held
        fix = held.fix
        if not _has_consistent_time(previous, held) and _has_consistent_time(previous, following):
            fix = fix._replace(utc=previous.fix.utc + held.arrival - previous.arrival)
        # A jump that the next fix confirms is a position correction, so no speed is derived from it.
        speed = _get_speed(previous, held) if is_anchored else fix.speed
        if speed is None:
            speed = following.fix.speed
        elif previous.fix.speed is not None:
            anchor = previous if is_anchored else None
            speed = _filter_speed(previous.fix.speed, speed, anchor, held, following)
        return TimedFix(fix._replace(speed=speed), held.arrival)

    def _accept_fix(self, current: TimedFix, now: float) -> GpsFix:
        previous, self._acceleration = self._accepted, self._measure_acceleration(current)
        speed = _get_speed(previous if previous and _is_reachable(previous, current) else None, current)
        self._accepted = TimedFix(current.fix._replace(speed=speed), current.arrival)
        return self._accepted.fix._replace(delay=now - current.arrival)
