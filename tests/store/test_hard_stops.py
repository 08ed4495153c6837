"""The footage before an unclean shutdown is locked as a hard-stop event."""

import pytest

from mlvcd.evidence.verifier import verify_path
from mlvcd.store.listing import list_store
from mlvcd.store.segments.entries import GpsEntry
from support.simulated import DEVICE_KEY, SimulatedClock, SimulatedRecorder, list_counters

SEGMENT_BYTES = 8300  # approximate, with its journal


def list_hard_stops(root):
    return [listed.event for listed in list_store(root).events if listed.event.trigger == "hard-stop"]


def record_drive(recorder: SimulatedRecorder, speeds) -> SimulatedRecorder:
    """One second for each speed, in m/s."""
    for speed in speeds:
        recorder.writers[0].stats.pending_entries.append(
            GpsEntry(latitude=48, longitude=11, speed=speed, frame=0)
        )
        recorder.record(1)
    return recorder


@pytest.mark.parametrize("reboot", [False, True])
def test_last_minute_of_every_camera_is_locked(tmp_path, reboot):
    settings = {"cameras": ("front", "rear"), "quota": 300_000}
    recorder = SimulatedRecorder(tmp_path, **settings).record(95)
    recorder.crash()
    SimulatedRecorder(tmp_path, None if reboot else recorder.clock, **settings).record(200).stop()
    assert list_counters(tmp_path, locked=True) == list(range(7, 21))
    assert list_counters(tmp_path, locked=False)[0] > 21
    assert verify_path(tmp_path, [DEVICE_KEY.public_key]).failures == []


@pytest.mark.parametrize(("reason", "expected_count"), [("stopped", 0), ("rotated", 1), ("failed", 1)])
def test_a_power_cut_after_a_segment_was_closed_counts_unless_the_recorder_stopped(
    tmp_path, reason, expected_count
):
    recorder = SimulatedRecorder(tmp_path).record(5)
    recorder.writers[0].close(reason)
    recorder.drain_maintenance()
    recorder.crash()
    SimulatedRecorder(tmp_path).stop()
    assert len(list_hard_stops(tmp_path)) == expected_count


def test_a_camera_that_failed_long_before_a_clean_stop_is_no_hard_stop(tmp_path):
    recorder = SimulatedRecorder(tmp_path, cameras=("front", "rear")).record(21)
    recorder.writers.pop().close("failed")
    recorder.record(8).stop()
    SimulatedRecorder(tmp_path).stop()
    assert list_hard_stops(tmp_path) == []


def test_a_newest_segment_whose_journal_is_torn_is_locked_too(tmp_path):
    SimulatedRecorder(tmp_path).record(11).crash()
    (tmp_path / "cam0" / "00000002.journal").write_bytes(bytes(100))
    SimulatedRecorder(tmp_path).stop()
    assert list_counters(tmp_path, locked=True) == [1, 2]


def test_one_hard_stop_makes_one_event_even_after_it_is_unlocked(tmp_path):
    SimulatedRecorder(tmp_path).record(5).crash()
    SimulatedRecorder(tmp_path).crash()
    recorder = SimulatedRecorder(tmp_path)
    assert recorder.catalog.unlock_events(None) == [1]
    recorder.stop()
    SimulatedRecorder(tmp_path).stop()
    assert list_hard_stops(tmp_path) == []


@pytest.mark.parametrize(
    ("speeds", "expected"),
    [([20, 20, 20], True), ([20, 20, 0, 0], True), ([20, 9, *[0.3] * 7], False), ([None, None], False)],
)
def test_the_vehicle_was_moving_if_its_last_fixes_show_speed(tmp_path, speeds, expected):
    record_drive(SimulatedRecorder(tmp_path), speeds).crash()
    SimulatedRecorder(tmp_path).stop()
    assert [event.is_moving for event in list_hard_stops(tmp_path)] == [expected]


def test_routine_power_cuts_are_bounded_silently_and_never_replace_a_crash(tmp_path):
    record_drive(SimulatedRecorder(tmp_path), [25] * 3).crash()
    for _ in range(14):
        recorder = record_drive(SimulatedRecorder(tmp_path), [0] * 2)
        assert list(recorder.catalog.evictions) == []
        recorder.crash()
    SimulatedRecorder(tmp_path).stop()
    assert list_counters(tmp_path, locked=True) == [1, *range(6, 16)]


def test_moving_stops_do_not_evict_a_stationary_stop_and_evictions_are_reported(tmp_path):
    for speed in (25, 25, 0, 25):
        record_drive(SimulatedRecorder(tmp_path, hard_stops=2), [speed] * 2).crash()
    recorder = SimulatedRecorder(tmp_path, hard_stops=2)
    assert [eviction.event.id for eviction in recorder.catalog.evictions] == [1]
    recorder.stop()
    assert list_counters(tmp_path, locked=True) == [2, 3, 4]


def test_eviction_keeps_manual_locks_then_moving_stops_then_the_newest_stop(tmp_path):
    policy = {"before": 0, "after": 0, "events_quota": int(3.9 * SEGMENT_BYTES)}
    recorder = SimulatedRecorder(tmp_path, **policy).record(10)
    recorder.lock()
    recorder.stop()
    for speed in (25, 0, 0, 0):
        record_drive(SimulatedRecorder(tmp_path, **policy), [speed] * 10).crash()
    SimulatedRecorder(tmp_path, **policy).record(1).stop()
    assert list_counters(tmp_path, locked=True) == [1, 2, 5]


def test_crashes_never_evict_a_manual_lock(tmp_path):
    policy = {"before": 0, "after": 0, "quota": 70_000}
    recorder = SimulatedRecorder(tmp_path, **policy).record(10)
    recorder.lock()
    recorder.stop()
    for _ in range(12):
        record_drive(SimulatedRecorder(tmp_path, **policy), [25] * 10).crash()
    assert list_counters(tmp_path, locked=True)[0] == 1


def test_a_hard_stop_does_not_keep_footage_beyond_max_age(tmp_path):
    SimulatedRecorder(tmp_path).record(20).crash()
    recorder = SimulatedRecorder(tmp_path, SimulatedClock(0), max_age=100).record(115)
    assert list(recorder.catalog.evictions) == []
    recorder.stop()
    assert list_counters(tmp_path)[0] == 3
    assert list_hard_stops(tmp_path) == []


def test_a_limit_of_zero_makes_no_event(tmp_path):
    SimulatedRecorder(tmp_path).record(5).crash()
    SimulatedRecorder(tmp_path, hard_stops=0).stop()
    assert list_store(tmp_path).events == []


def test_a_boot_loop_does_not_replace_the_drive_before_it(tmp_path):
    clock = SimulatedClock()
    clock.now = 600
    SimulatedRecorder(tmp_path, clock).record(3).crash()
    for _ in range(5):
        SimulatedRecorder(tmp_path, hard_stops=2).record(1).crash()
    SimulatedRecorder(tmp_path, hard_stops=2).stop()
    assert list_counters(tmp_path, locked=True) == [1, 5, 6]
