"""The segments that events lock, and the eviction order."""

import random

import pytest

from mlvcd import UsageError
from mlvcd.evidence.verifier import verify_path
from mlvcd.store.events import locks
from mlvcd.store.events.event import TRIGGER_PRIORITIES
from mlvcd.store.listing import list_store
from support.common import flip_bits
from support.simulated import (
    UTC_2027,
    NoSyncDisk,
    SimulatedClock,
    SimulatedRecorder,
    get_stored_bytes,
    list_counters,
)

SEGMENT_BYTES = 8300  # approximate, with its journal


def list_triggers(root):
    return [listed.event.trigger for listed in list_store(root).events]


def test_lock_covers_its_window_on_every_camera_and_survives_restarts(tmp_path):
    settings = {"cameras": ("front", "rear"), "quota": 300_000, "before": 12, "after": 18}
    recorder = SimulatedRecorder(tmp_path, **settings).record(55)
    event = recorder.lock(label="a/b: caf\u00e9 <?>")
    recorder.record(100).stop()
    SimulatedRecorder(tmp_path, **settings).record(300).stop()
    listing = list_store(tmp_path)
    locked = [(s.camera, s.start - UTC_2027) for s in listing.segments if s.is_locked]
    assert locked == [(camera, start) for start in (40, 50, 60, 70) for camera in ("front", "rear")]
    assert list_counters(tmp_path, locked=False)[0] > 60
    assert [(e.event.label, e.utc) for e in listing.events] == [(event.label, UTC_2027 + 54.5)]

    recorder = SimulatedRecorder(tmp_path, **settings)
    assert recorder.catalog.unlock_events(None) == [event.id]
    recorder.record(50).stop()
    assert list_counters(tmp_path)[0] > 60
    assert verify_path(tmp_path).findings == []


@pytest.mark.parametrize("reboot", [False, True])
def test_event_interrupted_by_a_crash_resumes(tmp_path, reboot):
    recorder = SimulatedRecorder(tmp_path, before=0, after=25).record(15)
    recorder.lock("braking")
    recorder.record(1).crash()
    SimulatedRecorder(tmp_path, None if reboot else recorder.clock, before=0, after=25, hard_stops=0).record(
        60
    ).stop()
    assert list_counters(tmp_path, locked=True) == [2, 3, 4, 5]


def test_lock_after_a_reboot_covers_the_previous_boot(tmp_path):
    SimulatedRecorder(tmp_path).record(100).crash()
    recorder = SimulatedRecorder(tmp_path, SimulatedClock(0), before=25, after=0, hard_stops=0).record(2)
    recorder.lock("button")
    recorder.stop()
    assert list_counters(tmp_path, locked=True) == [9, 10, 11]


def test_segment_of_two_events_stays_locked_until_both_are_unlocked(tmp_path):
    recorder = SimulatedRecorder(tmp_path, before=0, after=10).record(5)
    first = recorder.lock()
    second = recorder.record(10).lock()
    recorder.record(30)
    for event_id, message in (None, "there are 2 events"), (9, "no event 9"):
        with pytest.raises(UsageError, match=message):
            recorder.catalog.unlock_events(event_id)
    recorder.catalog.unlock_events(first.id)
    assert list_counters(tmp_path, locked=True) == [2, 3]
    assert recorder.catalog.unlock_events(None, unlock_all=True) == [second.id]
    recorder.stop()
    assert list_counters(tmp_path, locked=True) == []


@pytest.mark.parametrize("seed", range(5))
def test_lower_priority_never_evicts_higher_priority(tmp_path, seed):
    rng = random.Random(seed)
    recorder = SimulatedRecorder(
        tmp_path, before=0, after=0, quota=200_000, events_quota=4 * SEGMENT_BYTES
    ).record(5)
    events = []
    for _ in range(15):
        events.append(recorder.lock(rng.choice(list(TRIGGER_PRIORITIES))))
        recorder.record(10)
        highest = sorted(events, key=lambda event: (TRIGGER_PRIORITIES[event.trigger], event.id))[
            -len(list_triggers(tmp_path)) :
        ]
        assert [listed.event.id for listed in list_store(tmp_path).events] == sorted(e.id for e in highest)
    recorder.stop()
    assert len(list_triggers(tmp_path)) in (3, 4)


@pytest.mark.parametrize("full", ["quota", "disk"])
def test_recording_continues_and_reports_evictions_when_all_is_locked(tmp_path, full):
    options = {"quota": 150_000} if full == "quota" else {"disk": NoSyncDisk(tmp_path, 150_000)}
    recorder = SimulatedRecorder(tmp_path, before=0, after=10, events_quota=10**9, **options).record(1)
    recorder.lock("button")
    for _ in range(30):
        recorder.lock("braking")
        recorder.record(10)
        assert get_stored_bytes(tmp_path) <= 150_000
    evictions = list(recorder.catalog.evictions)
    recorder.stop()
    assert list_counters(tmp_path)[-1] == 31
    assert list(list_store(tmp_path).events[0].event.segments) == [1, 2]
    assert {eviction.event.trigger for eviction in evictions} == {"braking"}
    assert str(evictions[0]).startswith("evicted ")
    assert verify_path(tmp_path).findings == []


def test_default_events_quota_is_half_and_keeps_segments_near_the_pivot(tmp_path):
    recorder = SimulatedRecorder(tmp_path, quota=200_000, before=3600, after=3600).record(105)
    recorder.lock()
    recorder.record(400)
    locked = [counter for counter in list_counters(tmp_path, locked=True) if counter < 48]
    recorder.stop()
    assert locked[0] + locked[-1] in (21, 22, 23)
    assert 9 <= len(locked) <= 12


def test_continuous_motion_is_one_event(tmp_path):
    recorder = SimulatedRecorder(tmp_path, before=0, after=5).record(5)
    recorder.record(40, lambda: recorder.lock("motion"))
    recorder.record(50).lock("motion")
    recorder.stop()
    assert [list(listed.event.segments) for listed in list_store(tmp_path).events] == [[1, 2, 3, 4, 5], [10]]


def test_the_number_of_events_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "MAX_EVENTS", 3)
    recorder = SimulatedRecorder(tmp_path).record(1)
    for trigger in ("manual", "braking", "button", "braking", "braking"):
        recorder.lock(trigger)
    assert "too many events" in str(recorder.catalog.evictions[0])
    recorder.stop()
    assert list_triggers(tmp_path) == ["manual", "button", "braking"]


def test_bit_error_elsewhere_in_the_ledger_loses_no_lock(tmp_path):
    recorder = SimulatedRecorder(tmp_path, before=0, after=0).record(25)
    recorder.lock()
    recorder.record(20).stop()
    (page,) = tmp_path.glob("ledger.d/*")
    original = page.read_bytes()
    for offset in range(0, original.index(b'{"type":"event"') - 1, 37):
        page.write_bytes(flip_bits(original, offset))
        assert list_counters(tmp_path, locked=True) == [3], offset
    page.write_bytes(flip_bits(original, 20))
    SimulatedRecorder(tmp_path, quota=80_000).record(200).stop()
    assert list_counters(tmp_path, locked=True) == [3]


@pytest.mark.parametrize("failed_index", [0, 1])
def test_a_lock_covers_a_camera_that_has_just_failed(tmp_path, failed_index):
    recorder = SimulatedRecorder(tmp_path, cameras=("front", "rear"), before=12, after=0).record(35)
    recorder.writers.pop(failed_index).close("failed")
    recorder.record(1).lock()
    recorder.stop()
    assert list_counters(tmp_path, locked=True) == [5, 6, 7, 8]


def test_lock_after_a_reboot_skips_a_camera_removed_in_an_earlier_boot(tmp_path):
    SimulatedRecorder(tmp_path, cameras=["old"]).record(20).stop()
    SimulatedRecorder(tmp_path).record(50).stop()
    recorder = SimulatedRecorder(tmp_path, before=25, after=0).record(2)
    recorder.lock()
    recorder.stop()
    assert list_counters(tmp_path, locked=True) == [6, 7, 8]


def test_a_lock_covers_a_segment_that_has_lost_its_journal(tmp_path):
    recorder = SimulatedRecorder(tmp_path, before=22, after=0).record(45)
    (tmp_path / "cam0" / "00000004.journal").unlink()
    recorder.lock()
    recorder.stop()
    assert list_counters(tmp_path, locked=True) == [3, 4, 5]


def test_the_extension_of_a_motion_event_survives_a_power_cut(tmp_path):
    policy = {"before": 0, "after": 5, "hard_stops": 0}
    recorder = SimulatedRecorder(tmp_path, segment=60, **policy).record(1)
    recorder.record(20, lambda: recorder.lock("motion"))
    recorder.record(4).crash()
    SimulatedRecorder(tmp_path, **policy).record(30).stop()
    assert list_counters(tmp_path, locked=True) == [1, 2]


def test_a_motion_event_gets_a_segment_that_began_while_its_extension_was_queued(tmp_path):
    recorder = SimulatedRecorder(tmp_path, before=0, after=5).record(5)
    recorder.lock("motion")
    request = locks.LockRequest("motion", None, recorder.record(4).clock.now)
    recorder.record(2).catalog.lock_window(request)
    recorder.stop()
    assert list_counters(tmp_path, locked=True) == [1, 2]
