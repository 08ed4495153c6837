"""How the web server resolves a timeline position to a segment, a GPS fix and a time range."""

import random
import shutil
import socket
from contextlib import closing, suppress

import pytest

from mlvcd import MlvcdError, UsageError
from mlvcd.control.client import RecorderTimeoutError, send_command
from mlvcd.playback.timeline import Timeline
from mlvcd.store.layout import create_store
from mlvcd.store.retention.policy import RetentionPolicy
from mlvcd.store.segments.entries import GpsEntry
from mlvcd.store.store import Store
from mlvcd.web.anchors import format_anchor, resolve_position
from mlvcd.web.timeline_index import TimelineIndex
from support.common import wait_until
from support.footage import T0, read_mp4, record_numbered_frames
from support.simulated import DEVICE_KEY, NoSyncDisk, SimulatedClock, list_counters
from support.web_client import WebClient

SPEEDS_BY_FRAME = {3: 65 / 3.6, 12: 40 / 3.6, 17: 0.0, 24: 12.5 / 3.6}


@pytest.fixture(scope="module")
def undated_store(tmp_path_factory, model):
    """Three segments of 20 frames at 10 fps, with four fixes."""

    def add_fix(number, track):
        if number in SPEEDS_BY_FRAME:
            position = {"latitude": 48, "longitude": 11, "course": 0}
            track.pending_entries.append(GpsEntry(**position, speed=SPEEDS_BY_FRAME[number], frame=0))

    root = tmp_path_factory.mktemp("undated")
    create_store(root)
    with closing(
        Store(root, ["front"], DEVICE_KEY, RetentionPolicy(), SimulatedClock(0), NoSyncDisk())
    ) as store:
        store.save_decoder(model)
        record_numbered_frames(store, model, range(60), on_frame=add_fix)
    return root


def test_frame_speeds_match_the_exported_captions(start_server, undated_store, mlvcd):
    client, frames = WebClient(start_server(undated_store)), []
    position = {"at": client.call_api("overview")["from"]}
    while position:
        header, *parts = client.read_frame_parts(camera="front", **position)
        frames, position = frames + parts, header["next"]
    speeds = [frame["fix"] and frame["fix"]["speed"]["km/h"] for frame in frames]
    assert speeds[:24] == [None] * 3 + ["65 km/h"] * 9 + ["40 km/h"] * 5 + ["0 km/h"] * 7
    assert speeds[56:] == [None] * 4
    assert mlvcd(f"export {undated_store} a.mp4 --segments 1-3 --gps")[0] == 0
    cues = read_mp4("a.mp4")[1]
    for number, speed in enumerate(speeds):
        text = [text for seconds, text in cues if seconds <= number / 10 + 0.01][-1]
        assert (text.partition("\n")[2].partition("  ")[0] or None) == speed, number


def test_lock_resolves_anchors_after_retention_shifts_undated_footage(start_server, undated_store, tmp_path):
    root = shutil.copytree(undated_store, tmp_path / "card")
    client = WebClient(start_server(root))
    overview = client.call_api("overview")
    timestamp = overview["from"] + 2.5
    anchor = client.read_frame_parts(camera="front", at=timestamp)[0]["anchor"]
    (root / "front" / "00000001.mlvc").unlink()
    wait_until(lambda: client.call_api("overview")["to"] < overview["to"])
    anchors = {f"{name}_anchor": anchor for name in ("from", "to", "at")}
    client.call_api("lock", "POST", from_=timestamp, to=timestamp + 1, at=timestamp, **anchors)
    assert list_counters(root, locked=True) == [2]


def test_anchor_to_deleted_undated_segment_is_rejected(undated_store, trips):
    anchor = format_anchor(Timeline(undated_store).segments[-1]).replace("3:", "7:", 1)
    for root in (undated_store, trips):  # `trips` has a different segment 7
        with pytest.raises(MlvcdError, match="segment 7 is no longer in the store"):
            resolve_position(Timeline(root), 5, anchor)


def test_fuzzed_anchors_are_resolved_or_rejected(trips):
    timeline, rng, resolved_count = Timeline(trips), random.Random(0), 0
    fields = ["", "1", "10", "-1", "nan", "inf", "1e308", "x", "9" * 400, str(T0)]
    for _ in range(3000):
        anchor = ":".join(rng.choices(fields, k=rng.choice([1, 4, 4, 4, 5])))
        with suppress(MlvcdError):
            assert abs(resolve_position(timeline, T0, anchor).timestamp) < 1e12
            resolved_count += 1
    assert resolved_count > 0
    with pytest.raises(UsageError, match="malformed"):
        resolve_position(timeline, T0, "1:2")


def test_find_segment_matches_a_linear_search(trips):
    camera = TimelineIndex(Timeline(trips)).get_camera("front")
    for timestamp in (T0 + tenth / 10 + 0.05 for tenth in range(-20, 1100)):
        expected = next((s for s in camera.segments if s.start <= timestamp < s.end), None)
        assert camera.find_segment(timestamp, timestamp, timestamp, dated_only=False) == expected


def test_gap_response_has_the_adjacent_footage(start_server, card):
    client = WebClient(start_server(card))
    (part,) = client.read_frame_parts(camera="front", at=T0 + 10)
    assert [part["gap"][side]["at"] - T0 for side in ("before", "after")] == [6, 16]
    assert client.send_request("/api/thumbnail", camera="front", at=T0 + 10).status == 409


def test_command_times_out_when_the_listen_backlog_is_full(socket_path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(socket_path))
        listener.listen(1)
        for _ in range(4):
            with pytest.raises(RecorderTimeoutError, match=r"timed out after 0\.02 s"):
                send_command("status", socket_path, timeout=0.02)
