"""Detects hard braking and sudden stops in filtered GPS fixes."""

from collections import deque
from typing import NamedTuple

from mlvcd.sensors.fix_filter import TimedFix, measure_distance, measure_interval

GRAVITY = 9.81
MIN_SPEED, STANDSTILL_SPEED = 3.5, 0.5  # m/s
WINDOW_SECONDS = 0.85  # the shortest over which the deceleration is measured
# A stop ends within the window, so its deceleration is higher than the window's mean.
STOP_THRESHOLD_FACTOR = 0.8
REARM_THRESHOLD_FACTOR = 0.5

# An outage is a longer interval between fixes. An impact can cause one, by tearing off the antenna.
MIN_OUTAGE_SECONDS, MAX_OUTAGE_SECONDS = 2.5, 60
MIN_OUTAGE_SPEED, MIN_STOPPING_METRES = 8.0, 5.0
SHORT_OUTAGE_SECONDS = 10  # a stop within so short an outage is an event, whatever the distance


class BrakingEvent(NamedTuple):
    arrival: float  # uptime of the nearest fix
    label: str


class _SpeedSample(NamedTuple):
    seconds: float  # on a timeline without the steps of the receiver's clock
    speed: float
    timed_fix: TimedFix


class BrakingDetector:
    """Reports each episode once, and rearms when the deceleration falls below the rearm threshold."""

    def __init__(self) -> None:
        self._samples: deque[_SpeedSample] = deque(maxlen=128)
        self._is_armed = True

    def add_fix(self, current: TimedFix, threshold: float) -> BrakingEvent | None:
        """`threshold` is in g; 0 disables detection."""
        samples, speed = self._samples, current.fix.speed
        if speed is None or not threshold:
            return None
        last = samples[-1] if samples else None
        seconds = last.seconds + measure_interval(last.timed_fix, current) if last else 0
        sample = _SpeedSample(seconds, speed, current)
        if last and sample.seconds - last.seconds > MIN_OUTAGE_SECONDS:
            self._samples, self._is_armed = deque([sample], samples.maxlen), True
            return _detect_in_outage(last, sample, threshold)
        samples.append(sample)
        start = next((s for s in reversed(samples) if sample.seconds - s.seconds >= WINDOW_SECONDS), None)
        if start is None:
            return None
        decel = (start.speed - speed) / (sample.seconds - start.seconds) / GRAVITY
        self._is_armed |= decel < REARM_THRESHOLD_FACTOR * threshold
        threshold *= STOP_THRESHOLD_FACTOR if speed < STANDSTILL_SPEED else 1
        if not (self._is_armed and start.speed >= MIN_SPEED and decel >= threshold):
            return None
        self._is_armed = False
        return BrakingEvent(current.arrival, f"{decel:.2f} g")


def _detect_in_outage(before: _SpeedSample, after: _SpeedSample, threshold: float) -> BrakingEvent | None:
    """The time of the braking is unknown, but the distance bounds its deceleration from below."""
    seconds = after.seconds - before.seconds
    if before.speed < MIN_OUTAGE_SPEED or seconds > MAX_OUTAGE_SECONDS:
        return None
    has_stopped = after.speed < STANDSTILL_SPEED
    decel = (before.speed - after.speed) / seconds / GRAVITY
    if has_stopped:
        metres = max(MIN_STOPPING_METRES, measure_distance(before.timed_fix.fix, after.timed_fix.fix))
        decel = max(decel, before.speed**2 / (2 * metres) / GRAVITY)
    if decel >= threshold or (has_stopped and seconds <= SHORT_OUTAGE_SECONDS):
        return BrakingEvent(before.timed_fix.arrival, f"{decel:.2f} g, without a fix for {seconds:.0f} s")
    return None
