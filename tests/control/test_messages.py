"""The wire format of the control socket's responses, and their parsing."""

import json

import pytest
from msgspec import to_builtins

from mlvcd import MlvcdError
from mlvcd.control.client import send_command
from mlvcd.control.messages import GpsStatus, LockResponse, StatusResponse, parse_response
from support.common import SIZE

CAMERA_FIELDS = (
    "camera state fault source width height fps current_fps backend backend_reason bands segment frames "
    "synced_frames keyframes dropped drops current_q max_bitrate faults stage_seconds syncs bytes bitrate"
)
RECORDER_FIELDS = (
    "version pid uptime_seconds compiled model model_id q target_bitrate gop store space gave_up key time "
    "clock gps driving parked frame_share warnings page cameras"
)


def test_responses_keep_their_field_names_and_order(start_daemon, tmp_path):
    (tmp_path / "a.toml").write_text("store.quota = '99.9%'")
    flags = "--source", "demo", "--size", str(SIZE), "--store", tmp_path / "store"
    daemon = start_daemon("--config", tmp_path / "a.toml", *flags)
    status = daemon.wait_until(lambda status: status["frames"] and status["space"])
    assert " ".join(status) == f"ok {CAMERA_FIELDS} {RECORDER_FIELDS}"
    assert " ".join(status["cameras"][0]) == CAMERA_FIELDS
    assert " ".join(status["space"]) == "stored_bytes locked_bytes free_bytes room_bytes events"
    assert " ".join(status["syncs"]) == "seconds within"
    parsed = parse_response(status, StatusResponse)
    assert json.dumps({"ok": True, **to_builtins(parsed)}) == json.dumps(status)

    keyframe = daemon.send_command("idr")
    assert " ".join(keyframe) == "ok camera segment frame cameras"
    assert " ".join(keyframe["cameras"][0]) == "camera segment frame"
    lock = daemon.send_command("lock")
    assert " ".join(lock) == "ok event label time before after"
    assert json.dumps(lock).endswith('"before": 30, "after": 30}')
    footage = {"first": 1, "last": 1, "segment": 1, "seconds": 0}
    assert " ".join(send_command("lock", daemon.socket, footage=footage)) == "ok event label time"
    assert " ".join(daemon.send_command("snapshot")) == "ok camera time width height jpeg"
    assert " ".join(daemon.send_command("unlock all")) == "ok events"
    assert " ".join(daemon.send_command("set q 36")) == "ok q target_bitrate gop"
    assert " ".join(daemon.send_command("reload")) == "ok restarted"


@pytest.mark.parametrize(
    "text",
    [
        '{"fix": false}',
        '{"fix": true, "latitude": 48.1, "longitude": 11.5, "speed": null, "course": null}',
        '{"fix": true, "latitude": 48.1, "longitude": 11.5, "speed": 0.0, "course": 84, "delay": 1.5}',
    ],
)
def test_gps_status_keeps_nulls_and_ints_and_omits_unset_fields(text):
    fields = dict(reversed(json.loads(text).items()))
    assert json.dumps(to_builtins(GpsStatus(**fields))) == text


def test_unknown_fields_are_ignored_and_lone_surrogates_are_kept():
    response = {"ok": True, "event": 1, "label": "\udcff", "time": None, "new_field": []}
    lock = parse_response(response, LockResponse)
    assert to_builtins(lock) == {"event": 1, "label": "\udcff", "time": None}


def test_invalid_response_error_names_the_field():
    with pytest.raises(MlvcdError, match=r"response is invalid.*\$\.event"):
        parse_response({"event": "1", "label": None, "time": None}, LockResponse)
