"""Frame timestamps under clock steps, NTP and GPS corrections, and camera drift."""

import json
import os
import random
import subprocess
import time
from contextlib import closing
from datetime import UTC, datetime
from fractions import Fraction
from itertools import pairwise

import pytest

from mlvcd.capture.frame_grid import FrameGrid
from mlvcd.codec.container import Header
from mlvcd.codec.gop import Gop
from mlvcd.evidence.verifier import verify_path
from mlvcd.media.picture import VideoFormat
from mlvcd.store.dated_reader import DatedSegmentReader
from mlvcd.store.layout import create_store
from mlvcd.store.listing import list_store
from mlvcd.store.segments.writer import CodedFrame, SegmentRotation, SegmentWriter, WriterStats
from mlvcd.store.store import Store
from mlvcd.util.clock import Clock
from support.common import MLVCD_COMMAND, SIZE
from support.simulated import (
    DEVICE_KEY,
    UTC_2027,
    YEAR_SECONDS,
    NoSyncDisk,
    SimulatedClock,
    SimulatedRecorder,
)

WEEKS_1024 = 1024 * 7 * 86400


def read_start_times(root):
    """Return the listed start times relative to UTC_2027, and check them against each segment's own."""
    segments = list_store(root).segments
    for segment in segments:
        with DatedSegmentReader(segment.path) as recording:
            assert (recording.start and recording.start.timestamp()) == pytest.approx(segment.start, abs=1e-3)
    return [segment.start and round(segment.start - UTC_2027, 1) for segment in segments]


def set_by_ntp(clock):
    clock.offset, clock.has_ntp = UTC_2027 - 10, True


def set_manually(clock):
    clock.offset = UTC_2027 - 10


def set_by_gps(clock):
    for delay in (0.2, 0.01, 0.15):
        clock.add_gps_sample(UTC_2027 - 10 + clock.now - delay, clock.now)


@pytest.mark.parametrize("set_clock", [set_by_ntp, set_manually, set_by_gps])
@pytest.mark.parametrize("boot_utc", [0, UTC_2027 - 86400])
def test_clock_correction_applies_to_earlier_footage(tmp_path, set_clock, boot_utc):
    session = SimulatedRecorder(tmp_path, SimulatedClock(boot_utc), segment=30).record(45)
    session.lock()
    session.record(50)
    assert read_start_times(tmp_path)[0] == (-86400 if boot_utc else None)
    set_clock(session.clock)
    session.record(30).crash()
    assert read_start_times(tmp_path) == [0, 30, 60, 90, 120]
    assert list_store(tmp_path).events[0].utc == pytest.approx(UTC_2027 + 44.5, abs=0.02)


def test_correction_applies_to_all_runs_of_its_boot_only(tmp_path):
    SimulatedRecorder(tmp_path, SimulatedClock(0)).record(10).stop()
    clock = SimulatedClock(0)
    SimulatedRecorder(tmp_path, clock).record(10).crash()
    clock.now = 30
    set_by_ntp(clock)
    SimulatedRecorder(tmp_path, clock).record(10).stop()
    SimulatedRecorder(tmp_path, SimulatedClock(0)).record(10).stop()
    assert read_start_times(tmp_path) == [None, 0, 20, None]


@pytest.mark.parametrize("step", [10 * YEAR_SECONDS, -10 * YEAR_SECONDS])
@pytest.mark.parametrize("synchronised", [False, True])
def test_implausible_clock_step_does_not_change_earlier_timestamps(tmp_path, step, synchronised):
    session = SimulatedRecorder(tmp_path, SimulatedClock(has_ntp=synchronised)).record(20)
    session.clock.offset += step
    session.clock.has_ntp = False
    session.record(10).stop()
    assert read_start_times(tmp_path)[:2] == [0, 10]


def test_gps_week_rollover_and_single_outlier_are_rejected():
    clock = SimulatedClock(0)
    for second in range(10):
        clock.add_gps_sample(UTC_2027 - WEEKS_1024 + second, second)
    clock.add_gps_sample(UTC_2027 + YEAR_SECONDS, 10)
    assert clock.get_offset().source == "system"
    set_by_gps(clock)
    clock.add_gps_sample(UTC_2027 + YEAR_SECONDS, 11)
    assert clock.get_offset() == (pytest.approx(UTC_2027 - 10, abs=0.02), "gps", True)
    set_by_ntp(clock)
    assert clock.get_offset().source == "ntp"


def record_with_gps(session, seconds, error):
    for _ in range(seconds):
        session.clock.add_gps_sample(UTC_2027 - 10 + session.clock.now + error, session.clock.now)
        session.record(1)


@pytest.mark.parametrize("error", [3, -2, 18])
@pytest.mark.parametrize("end", ["stop", "crash"])
def test_gps_leap_second_correction_applies_to_earlier_footage(tmp_path, error, end):
    session = SimulatedRecorder(tmp_path, SimulatedClock(0), segment=30)
    record_with_gps(session, 45, error)
    session.lock()
    record_with_gps(session, 70, 0)
    getattr(session, end)()
    assert read_start_times(tmp_path) == [0, 30, 60, 90]
    assert verify_path(tmp_path, [DEVICE_KEY.public_key]).failures == []
    listing = list_store(tmp_path)
    assert listing.events[0].utc == pytest.approx(UTC_2027 + 44.5, abs=0.02)
    with DatedSegmentReader(listing.segments[1].path) as recording:
        times = [recording.time_of(n).timestamp() for n in range(listing.segments[1].summary.frame_count)]
    assert times == pytest.approx([UTC_2027 + 30 + n / 2 for n in range(60)], abs=1e-3)


def test_provisional_gps_time_outranks_the_system_clock_after_a_restart(tmp_path):
    clock = SimulatedClock(UTC_2027 - 86400)
    session = SimulatedRecorder(tmp_path, clock)
    record_with_gps(session, 10, 0)
    session.stop()
    restarted = SimulatedClock(UTC_2027 - 86400)
    restarted.boot, restarted.now = clock.boot, 30
    SimulatedRecorder(tmp_path, restarted).record(10).stop()
    assert read_start_times(tmp_path) == [0, 20]


def test_late_step_back_of_gps_time_is_slewed():
    clock, times = SimulatedClock(0), []
    for clock.now in range(4000, 11_000):
        clock.add_gps_sample(UTC_2027 + clock.now + 3 * (clock.now < 4010), clock.now)
        times.append(clock.now + clock.get_offset().seconds)
    assert min(later - earlier for earlier, later in pairwise(times)) > 0.999
    assert clock.get_offset() == (pytest.approx(UTC_2027, abs=0.05), "gps", False)


def test_real_clock_matches_system_time():
    clock = Clock()
    before = time.time()
    utc = clock.get_offset().to_utc(clock.convert_monotonic(time.monotonic()))
    assert before - 0.01 < utc < time.time() + 0.01


@pytest.mark.parametrize(
    ("change", "hours"),
    [
        ((2027, 3, 28, 1), ["00 +0100", "01 +0100", "03 +0200", "04 +0200"]),
        ((2027, 10, 31, 1), ["01 +0200", "02 +0200", "02 +0100", "03 +0100"]),
    ],
)
def test_dst_transition_loses_no_segment(tmp_path, change, hours):
    clock = SimulatedClock(datetime(*change, tzinfo=UTC).timestamp() - 7200)
    SimulatedRecorder(tmp_path, clock, fps=Fraction(1, 60), segment=3600).record(4 * 3600).stop()
    berlin = {**os.environ, "TZ": "CET-1CEST,M3.5.0,M10.5.0/3"}
    lines = subprocess.check_output([*MLVCD_COMMAND, "list", tmp_path], env=berlin, text=True).splitlines()
    assert [f"{line.split()[2][:2]} {line.split()[3]}" for line in lines[:-1]] == hours
    listed = json.loads(subprocess.check_output([*MLVCD_COMMAND, "list", tmp_path, "--json"], env=berlin))[
        "segments"
    ]
    times = [datetime.fromisoformat(segment["start"]) for segment in listed]
    assert [(later - earlier).total_seconds() for earlier, later in pairwise(times)] == [3600] * 3


@pytest.mark.parametrize(
    ("true_fps", "drift", "segments"), [(30 * 1.0002, 0, 1000), (30 / 1.0002, 100e-6, 1000), (22, 0, 100)]
)
def test_timestamp_error_is_below_one_period_at_any_camera_rate(tmp_path, true_fps, drift, segments):
    """The camera declares 30 fps. `drift` is the rate at which the wall clock diverges from uptime."""
    create_store(tmp_path)
    generator, clock, fps = random.Random(0), SimulatedClock(has_ntp=True), Fraction(30)
    grid, rotation, last, expected = FrameGrid(fps), SegmentRotation(1, fps), -1, {}
    with closing(Store(tmp_path, ["cam0"], DEVICE_KEY, None, clock, NoSyncDisk())) as store:
        writer = SegmentWriter(store, Header(VideoFormat(SIZE, fps), 1, 30, Gop(), 0), WriterStats("cam0"))
        for number in range(int(segments * true_fps)):
            clock.now = 10 + number / true_fps + generator.uniform(0, 0.004)
            clock.offset += drift / true_fps
            if (index := grid.assign_index(clock.now)) is not None:
                if opens_segment := rotation.is_due(index, index - last - 1, 0):
                    rotation.start_segment(index, 0)
                coded = CodedFrame(
                    index - last - 1, fps if opens_segment else None, grid.get_timestamp(index), 30, 1, b"x"
                )
                record = writer.write(coded)
                expected.setdefault(writer.stats.path, {})[record], last = clock.now + clock.offset, index
        writer.close("stopped")
    assert expected
    for path, times in expected.items():
        with DatedSegmentReader(path) as recording:
            assert max(abs(recording.time_of(n).timestamp() - utc) for n, utc in times.items()) < 1 / 30
    listed = list_store(tmp_path).segments
    assert sum(segment.summary.seconds for segment in listed) == pytest.approx(segments, abs=0.1)
    assert max(abs(b.start - a.start - a.summary.seconds) for a, b in pairwise(listed)) < 0.001
