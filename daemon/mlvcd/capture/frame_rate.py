"""Selects the constant frame rate at which a file keeps all its pictures and its length."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import pairwise
from statistics import fmean, median

from mlvcd.capture.frame_grid import SLOT_TOLERANCE
from mlvcd.capture.retimer import retime_all
from mlvcd.units.limits import MIN_FPS

MAX_SOURCE_FPS = 2000
SPAN_FRAMES = 60  # longer than a burst, and a multiple of the usual burst lengths
# Evenly spaced frames establish a rate only after this long; a shorter run may be a burst.
MIN_RUN_SECONDS, MIN_RUN_INTERVALS = 0.25, 5
EXACT_RUN_TOLERANCE, JITTERY_RUN_TOLERANCE = 0.01, 0.2  # of an interval
TIMESTAMP_RESOLUTION_SECONDS = 0.001
ROUNDING_TOLERANCE = 0.03
MAX_LENGTH_ERROR_SECONDS = 0.1
RATE_FACTORS = (1.002, 1.01, 1.05, 1.2, 1.5, 2, 3, 4)

type Timestamps = Sequence[float | None]


def _measure_mean_rate(timestamps: Timestamps) -> float:
    """Return the mean rate without pauses and outliers, or 0 if it is unknown."""
    length = max(1, min(SPAN_FRAMES, len(timestamps) // 2))
    pairs = zip(timestamps, timestamps[length:], strict=False)
    spans = [last - first for first, last in pairs if first is not None and last is not None and last > first]
    if not spans:
        return 0.0
    typical = median(spans)
    return length / fmean(span for span in spans if typical / 2.1 <= span <= typical * 2.1)


def _measure_run_rates(timestamps: Timestamps, tolerance: float) -> Iterator[float]:
    """The rate of each run of evenly spaced frames."""
    count, seconds = 0, 0.0
    for first, last in pairwise([*timestamps, None]):
        interval = 0.0 if first is None or last is None else last - first
        mean = seconds / count if count else interval
        if interval <= 0 or abs(interval - mean) > tolerance * mean + TIMESTAMP_RESOLUTION_SECONDS:
            if count >= MIN_RUN_INTERVALS and seconds >= MIN_RUN_SECONDS:
                yield count / seconds
            count, seconds = 0, 0.0
        if interval > 0:
            count, seconds = count + 1, seconds + interval


def _measure_rate(timestamps: Timestamps) -> float:
    """The highest sustained rate. A less exact measure counts only if it is clearly higher."""
    rate = max(_measure_run_rates(timestamps, EXACT_RUN_TOLERANCE), default=0.0)
    if (mean_rate := _measure_mean_rate(timestamps)) > (1 + JITTERY_RUN_TOLERANCE / 2) * rate:
        rate = mean_rate
    jittery_rate = max(_measure_run_rates(timestamps, JITTERY_RUN_TOLERANCE), default=0.0)
    return jittery_rate if jittery_rate > (1 + JITTERY_RUN_TOLERANCE) * rate else rate


def _round_rate(rate: float, declared: Fraction) -> Fraction:
    for candidate in (declared, Fraction(round(rate)), Fraction(round(2 * rate), 2)):
        if abs(candidate - rate) <= ROUNDING_TOLERANCE * rate:
            return candidate
    return Fraction(f"{rate:.3g}")


def _simulate_lags(timestamps: Timestamps, rate: Fraction) -> Iterator[float]:
    """How far each frame is moved, in seconds; infinite for one that is lost."""
    for retimed in retime_all(((None, timestamp) for timestamp in timestamps), float(1 / rate)):
        yield float("inf") if retimed.seconds is None else retimed.lag


def _is_sufficient(timestamps: Timestamps, rate: Fraction) -> bool:
    final_lag = 0.0
    for lag in _simulate_lags(timestamps, rate):
        if lag == float("inf"):
            return False
        final_lag = lag or final_lag
    return final_lag <= max(MAX_LENGTH_ERROR_SECONDS, 1.5 / rate)


def select_frame_rate(timestamps: Timestamps, declared: Fraction) -> Fraction:
    """Return `declared` if it fits `timestamps` (seconds, in display order), else the lowest that fits."""
    tolerance = SLOT_TOLERANCE / declared + TIMESTAMP_RESOLUTION_SECONDS
    if all(abs(lag) <= tolerance for lag in _simulate_lags(timestamps, declared)):
        return declared
    measured = _measure_rate(timestamps)
    if not MIN_FPS <= measured <= MAX_SOURCE_FPS:
        return declared
    rounded = _round_rate(measured, declared)
    raised = (Fraction(f"{measured * factor:.4g}") for factor in RATE_FACTORS)
    return next((rate for rate in (rounded, *raised) if _is_sufficient(timestamps, rate)), rounded)
