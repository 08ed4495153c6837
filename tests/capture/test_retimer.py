"""The retimer, frame rate selection, and the jitter buffer of a live source."""

import math
import random
import threading
from contextlib import contextmanager
from fractions import Fraction
from itertools import accumulate, pairwise

import pytest

from mlvcd import Picture
from mlvcd.capture.frame_rate import select_frame_rate
from mlvcd.capture.jitter_buffer import MAX_HOLD_SECONDS, JitterBuffer, retime_live
from mlvcd.capture.retimer import Retimer, retime_all
from mlvcd.capture.source import CapturedFrame
from mlvcd.errors import CaptureError
from mlvcd.units.size import Size

FPS, FRAME_COUNT, BOOT_SECONDS = 30, 150, 1000


def replace_items(replacements):
    return [replacements.get(index, index) for index in range(FRAME_COUNT)]


def delay_randomly(max_delay, seed=0):
    generator = random.Random(seed)
    return list(accumulate((index + generator.uniform(0, max_delay) for index in range(FRAME_COUNT)), max))


# Timestamps in periods, of frames that were captured one period apart.
ARRIVAL_PATTERNS = {
    "regular": replace_items({}),
    "bursts of 3": [index // 3 * 3 + 2 + index % 3 / 100 for index in range(FRAME_COUNT)],
    "bursts of 5 with equal times": [index // 5 * 5 + 4 for index in range(FRAME_COUNT)],
    "a stall": replace_items({index: 60 - (60 - index) / 100 for index in range(40, 60)}),
    "a stall at the start": replace_items({index: 6 - (6 - index) / 100 for index in range(6)}),
    "uneven pairs": [index + 0.9 * (index % 2 == 0) for index in range(FRAME_COUNT)],
}
TIMESTAMP_PATTERNS = {
    "repeated pairs": [index // 2 * 2 for index in range(FRAME_COUNT)],
    "whole seconds": [index // FPS * FPS for index in range(FRAME_COUNT)],
    "all zero": [0] * FRAME_COUNT,
    "all missing": [None] * FRAME_COUNT,
    "most missing": [None if index % 12 != 5 else index for index in range(FRAME_COUNT)],
    "an outlier ahead": replace_items({50: 3000}),
    "an outlier slightly ahead": replace_items({50: 54.5}),
    "an outlier far ahead": replace_items({50: 1e9}),
    "an outlier behind": replace_items({50: 0}),
    "an outlier first": replace_items({0: 3000}),
    "three outliers ahead": replace_items({index: index + 3000 for index in (50, 51, 52)}),
    "three outliers behind": replace_items({index: index - 45 for index in (50, 51, 52)}),
    "swapped": replace_items({50: 51, 51: 50}),
    "a restart": [index % 40 for index in range(FRAME_COUNT)],
    "a wrap": [(index - 70) % (1 << 33) for index in range(FRAME_COUNT)],
}
PATTERNS = ARRIVAL_PATTERNS | TIMESTAMP_PATTERNS


def to_seconds(positions, fps=FPS):
    return [None if position is None else position / fps for position in positions]


def assign_slots(positions):
    results = retime_all(enumerate(to_seconds(positions)), 1 / FPS)
    return [None if result.seconds is None else round(result.seconds * FPS) for result in results]


def run_live(positions, arrivals):
    """Return each output frame's index, its time in periods, and its delay in seconds."""
    buffer, results, now = JitterBuffer(1 / FPS), [], 0.0
    shared = Picture.filled(Size(2, 2), 0)  # overwritten by each frame, as a driver's buffer is

    def update(capture):
        for seconds, get_picture in buffer.update(capture, now):
            index = int.from_bytes(get_picture().y[0].tobytes())
            results.append(
                (index, (seconds - BOOT_SECONDS) * FPS, now - BOOT_SECONDS - arrivals[index] / FPS)
            )

    for index, arrival in enumerate([*arrivals, math.inf]):
        while (due := now + buffer.get_timeout(now) + 1e-9) < BOOT_SECONDS + arrival / FPS:
            now = due
            update(None)
        if index < len(arrivals):
            now, shared.y[0] = BOOT_SECONDS + arrival / FPS, divmod(index, 256)
            seconds = math.nan if positions[index] is None else BOOT_SECONDS + positions[index] / FPS
            update(CapturedFrame(seconds, lambda: shared))
    return results


@pytest.mark.parametrize("name", PATTERNS)
def test_every_frame_gets_its_true_slot(name):
    assert assign_slots(PATTERNS[name]) == list(range(FRAME_COUNT))


@pytest.mark.parametrize("name", PATTERNS)
def test_correct_declared_rate_is_kept(name):
    assert select_frame_rate(to_seconds(PATTERNS[name]), Fraction(FPS)) == FPS


@pytest.mark.parametrize("name", [*ARRIVAL_PATTERNS, "repeated pairs", "whole seconds"])
def test_low_declared_rate_is_replaced_by_the_true_one(name):
    assert select_frame_rate(to_seconds(PATTERNS[name]), Fraction(10)) == FPS


@pytest.mark.parametrize("seed", range(10))
def test_random_delays_keep_every_frame_and_the_length(seed):
    assert assign_slots(delay_randomly(4, seed))[-1] in range(FRAME_COUNT - 1, FRAME_COUNT + 4)
    assert None not in assign_slots(delay_randomly(4, seed))


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ([0, 1, 2, 900, 901], [0, 1, 2, 900, 901]),
        ([0, 0, 2, 2, 900, 900], [0, 1, 2, 3, 900, 901]),
        ([0, 3, 6, None, 12, 9000, 18, 21, None], list(range(0, 27, 3))),
    ],
)
def test_pauses_and_slow_passages_keep_their_timing(positions, expected):
    assert assign_slots(positions) == expected


@pytest.mark.parametrize("seed", range(20))
def test_mixed_rates_keep_every_frame_and_the_length(seed):
    generator = random.Random(seed)
    rates = generator.choices([1, 5, 10, 12.5, 24, 25, 30, 60], k=4)
    intervals = [1 / rate for rate in rates for _ in range(generator.randint(20, 90))]
    timestamps = [round(seconds, 3) for seconds in accumulate(intervals, initial=0)]
    rate = select_frame_rate(timestamps, Fraction(rates[0]))
    results = [result.seconds for result in retime_all(enumerate(timestamps), float(1 / rate))]
    assert results == pytest.approx(timestamps, abs=1 / max(rates))


@pytest.mark.parametrize("is_live", [False, True])
def test_any_timestamps_give_ascending_times_with_bounded_delay(is_live):
    generator, retimer, results = random.Random(0), Retimer(1 / FPS, max_pending=8), []
    for index in range(5000):
        seconds = index / FPS
        choices = [seconds, None, 0, seconds + generator.gauss(0, 0.2), generator.uniform(-1e4, 1e4)]
        retimer.push(index, generator.choice(choices), seconds if is_live else None)
        results += iter(retimer.pop, None)
        assert len(retimer) < 8
    assert [result.item for result in results] == list(range(len(results)))
    times = [result.seconds for result in results if result.seconds is not None]
    assert min(later - earlier for earlier, later in pairwise(times)) > 0.999 / FPS


@pytest.mark.parametrize("name", PATTERNS)
def test_live_frames_keep_their_pictures_and_their_times(name):
    arrivals = ARRIVAL_PATTERNS.get(name, range(FRAME_COUNT))
    indexes, positions, delays = zip(*run_live(PATTERNS[name], arrivals), strict=True)
    assert indexes == tuple(range(FRAME_COUNT))
    assert positions == pytest.approx(indexes, abs=0.75)
    assert max(delays) < 2 * MAX_HOLD_SECONDS + 0.01


def test_live_burst_is_released_with_minimum_spacing():
    arrivals = ARRIVAL_PATTERNS["a stall"]
    releases = [arrivals[index] + delay * FPS for index, _, delay in run_live(arrivals, arrivals)]
    assert min(third - first for first, third in zip(releases, releases[2:], strict=False)) >= 0.75


@pytest.mark.parametrize("true_fps", [7, 22, 29.97, 30, 30.05, 33, 60])
def test_steady_live_source_has_no_delay_and_true_times(true_fps):
    arrivals = [index * FPS / true_fps for index in range(3000)]
    settled = [result for result in run_live(arrivals, arrivals) if result[0] >= 300]
    assert len(settled) == pytest.approx(2700 * min(1, FPS / true_fps), abs=2)
    assert max(abs(position - arrivals[index]) for index, position, _ in settled) < 1
    assert sorted(delay for *_, delay in settled)[len(settled) * 9 // 10] < 1e-6


def test_live_timestamps_on_another_clock_are_moved_to_the_arrival_clock():
    results = run_live([1e7 + index for index in range(FRAME_COUNT)], delay_randomly(0.5))
    assert [position for _, position, _ in results] == pytest.approx(range(FRAME_COUNT), abs=0.5)


def test_held_frames_are_flushed_before_an_error_is_raised():
    remaining, delivered = [None, CapturedFrame(0, lambda: None)], []

    @contextmanager
    def poll(timeout):
        if not (capture := remaining.pop()):
            raise CaptureError("unplugged")
        yield capture

    with pytest.raises(CaptureError, match="unplugged"):
        delivered.extend(retime_live(poll, 1 / FPS, threading.Event()))
    assert len(delivered) == 1
