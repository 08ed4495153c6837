"""Locks of a range on the timeline, as the page requests them."""

import pytest

from mlvcd import UsageError
from mlvcd.playback.event_span import build_footage_range, locate_event
from mlvcd.playback.timeline import Timeline
from mlvcd.store.events.event import FootageRange
from support.simulated import UTC_2027, SimulatedClock, SimulatedRecorder, list_counters


def build_request(root, start, stop, at):
    """Times are in seconds from UTC_2027. The request passes through its JSON form, as on the socket."""
    selection = Timeline(root).select_time_range(UTC_2027 + start, UTC_2027 + stop)
    return FootageRange.parse(build_footage_range(selection, UTC_2027 + at).to_json())


def get_event_span(root):
    timeline = Timeline(root)
    (listed,) = timeline.listing.events
    return tuple(time - UTC_2027 for time in locate_event(listed.event, timeline.segments))


@pytest.mark.parametrize(("at", "expected_at"), [(19, 19), (3, 18), (27, 23)])
def test_range_lock_keeps_its_exact_range_and_clamps_its_time(tmp_path, at, expected_at):
    recorder = SimulatedRecorder(tmp_path).record(50)
    recorder.catalog.lock_range(build_request(tmp_path, 18, 23, at), None)
    recorder.record(20).stop()
    SimulatedRecorder(tmp_path).record(1).stop()
    assert get_event_span(tmp_path) == (expected_at, 18, 23)
    assert list_counters(tmp_path, locked=True) == [2, 3]


@pytest.mark.parametrize("delay_seconds", [0, 7, 17, 40])
def test_a_range_that_ends_in_the_future_locks_segments_recorded_later(tmp_path, delay_seconds):
    recorder = SimulatedRecorder(tmp_path, cameras=("front", "rear")).record(28)
    request = build_request(tmp_path, 13, 43, 28)
    recorder.record(delay_seconds).catalog.lock_range(request, None)
    recorder.record(60).stop()
    assert list_counters(tmp_path, locked=True) == [3, 4, 5, 6, 7, 8, 9, 10]
    assert get_event_span(tmp_path) == (28, 13, 43)


def test_a_range_from_the_previous_boot_into_the_future_locks_segments_recorded_later(tmp_path):
    SimulatedRecorder(tmp_path).record(20).stop()
    recorder = SimulatedRecorder(tmp_path, SimulatedClock(UTC_2027 + 30)).record(5)
    recorder.catalog.lock_range(build_request(tmp_path, 15, 45, 16), None)
    recorder.record(60).stop()
    assert list_counters(tmp_path, locked=True) == [2, 3, 4]


def test_a_range_in_an_earlier_boot_locks_nothing_of_this_boot(tmp_path):
    SimulatedRecorder(tmp_path).record(20).stop()
    recorder = SimulatedRecorder(tmp_path, SimulatedClock(UTC_2027 + 1000)).record(5)
    recorder.catalog.lock_range(build_request(tmp_path, 15, 500, 16), None)
    recorder.record(30).stop()
    assert list_counters(tmp_path, locked=True) == [2]


def test_a_triggered_event_spans_its_whole_segments(tmp_path):
    recorder = SimulatedRecorder(tmp_path, before=6, after=6).record(25)
    recorder.lock()
    recorder.record(30).stop()
    assert get_event_span(tmp_path) == (24.5, 10, 40)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"first": "1"}, 'needs the numbers "first"'),
        ({"seconds": -1}, '"seconds" must be a number from 0'),
        ({"before": 1}, '"after" must be a number from 0 to 1e\\+10, not None'),
        ({"before": 10**400, "after": 1}, '"before" must be a number'),
    ],
)
def test_invalid_range_is_rejected_with_the_field_name(fields, message):
    with pytest.raises(UsageError, match=message):
        FootageRange.parse({"first": 1, "last": 2, "segment": 1, "seconds": 0} | fields)
