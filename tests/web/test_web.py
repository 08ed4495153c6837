"""The HTTP API of `mlvcd serve`, snapshots and metrics."""

import io
import os
import random
import signal
import socket
import subprocess
import sys

import av
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from mlvcd import MlvcdError
from mlvcd.evidence.verifier import verify_path
from mlvcd.media.jpeg import JpegEncoder
from mlvcd.store.listing import list_store
from support.common import MLVCD_COMMAND, NON_LINUX_COMMAND, SIZE, wait_until
from support.footage import PORTRAIT, T0, create_numbered_picture, read_mp4, read_picture_number
from support.simulated import DEVICE_KEY, SimulatedRecorder, list_counters
from support.web_client import WebClient


def decode_jpeg(jpeg):
    with av.open(io.BytesIO(jpeg), format="mjpeg") as container:
        return next(container.decode(video=0)).to_ndarray(format="rgb24")


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def client(start_server, card):
    return WebClient(start_server(card))


def test_server_binds_loopback_and_every_path_requires_the_token(client):
    assert client.url.hostname == "127.0.0.1"
    assert len(client.token) >= 22
    assert client.send_request("/").status == 200
    for path in ("/", "/metrics", "/api/overview", "/api/frames", "/api/download", "/nothing"):
        for token in ("", client.token[:-1], "\u00e9"):
            assert client.send_request(path, token=token).status == 401
    assert client.send_request("/api/unlock", "POST", token="", event=1).status == 401
    headers = {"Authorization": f"Bearer {client.token}"}
    assert client.send_request("/metrics", headers=headers, token="").status == 200


def test_responses_have_security_headers_and_the_api_rejects_head(client):
    for path, expected_status in ("/", 200), ("/api/overview", 200), ("/nothing", 404):
        response = client.send_request(path)
        assert response.status == expected_status
        assert response.headers["Cache-Control"] == "no-store"
    assert client.send_request("/", token="").headers["Referrer-Policy"] == "same-origin"
    assert (
        client.send_request("/")
        .headers["Content-Security-Policy"]
        .startswith("default-src 'none'; script-src")
    )
    assert client.send_request("/api/frames", "HEAD").status == 405


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Host": "127.0.0.1.rebound.example"},
        {"Host": "a:b:c"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_cross_site_request_is_rejected_even_with_the_token(client, card, headers):
    assert client.send_request("/api/unlock", "POST", headers, event=1).status in (400, 403)
    assert client.send_request("/api/overview", "GET", headers).status in (400, 403)
    assert client.send_request("/api/unlock", event=1).status == 405
    assert list_counters(card, locked=True) == [2]


def test_timeline_reports_gaps_events_activity_and_route(client):
    overview = client.call_api("overview")
    assert overview["cameras"] == ["front", "rear"]
    assert client.call_api("status") == {"recorder": None, "fault": None}
    assert [(event["at"] - T0, event["trigger"]) for event in overview["events"]] == [(3.5, "button")]
    runs = client.call_api("view", from_=T0, to=T0 + 200)["runs"]
    assert [(a - T0, b - T0, *flags) for a, b, *flags in runs["front"]] == [
        (0, 2, False, True),
        (2, 4, True, True),
        (4, 6, False, True),
        (16, 18, False, True),
        (100, 104, False, True),
        (105, 107, False, False),
    ]
    empty = client.call_api("view", from_=T0 + 50, to=T0 + 60)
    assert empty == {"runs": {"front": [], "rear": []}, "before": T0 + 18, "after": T0 + 100}
    detail = client.call_api("detail", from_=T0, to=T0 + 12)
    assert [bool(rate) for rate in detail["activity"]["front"][::100]] == [True] * 3 + [False] * 3
    assert detail["route"][1] == [T0 + 1, 48.001, -11.5, 11]


def test_view_size_is_bounded_for_many_segments(start_server, tmp_path):
    SimulatedRecorder(tmp_path / "many", segment=1).record(2000).stop()
    client, view_range = WebClient(start_server(tmp_path / "many")), {"from_": T0, "to": T0 + 2000}
    assert len(client.call_api("view", **view_range)["runs"]["cam0"]) == 1
    assert [bool(rate) for rate in client.call_api("detail", **view_range)["activity"]["cam0"]] == [
        True
    ] * 600


def test_playback_starts_at_the_keyframe_and_links_all_gops(client):
    position, numbers = {"at": T0 + 1.25}, []
    while position:
        header, *frames = client.read_frame_parts(camera="front", **position)
        numbers += [
            read_picture_number(decode_jpeg(frame["jpeg"])) if frame["jpeg"] else frame["kind"]
            for frame in frames
        ]
        position = header["next"]
    assert numbers[:19] == [*range(8, 25), "dropped", "dropped"]
    assert numbers[-46:] == [118, 119, *range(300, 320), *range(400, 404), *range(500, 520)]
    assert (
        read_picture_number(
            decode_jpeg(client.read_frame_parts(camera="front", at=T0 + 2.6, exact=1)[1]["jpeg"])
        )
        == 24
    )
    assert read_picture_number(decode_jpeg(client.call_api("thumbnail", camera="rear", at=T0 + 17))) == 208


@pytest.mark.parametrize("program", [MLVCD_COMMAND, NON_LINUX_COMMAND])
def test_offline_lock_is_honoured_by_the_next_recorder(start_server, card, program):
    client = WebClient(start_server(card, program=program))
    assert client.call_api("lock", "POST", from_=T0 + 5, to=T0 + 17, at=T0 + 16.5, label="van") == {
        "event": 2
    }
    client.call_api("unlock", "POST", event=1)
    assert [(event["id"], event["at"] - T0) for event in client.call_api("overview")["events"]] == [(2, 16.5)]
    assert verify_path(card, [DEVICE_KEY.public_key]).failures == []
    quota = next(card.glob("model-*.zip")).stat().st_size + 270_000
    session = SimulatedRecorder(card, cameras=["front"], quota=quota, events_quota=10**6).record(300)
    if program == MLVCD_COMMAND:
        assert b"in use by another recorder" in client.send_request("/api/unlock", "POST", event=2).body
    session.stop()
    assert [counter for counter in list_counters(card) if counter < 8] == [3, 4, 5]
    assert [counter for counter in list_counters(card, locked=True) if counter < 8] == [3, 4, 5]
    assert verify_path(card, [DEVICE_KEY.public_key]).failures == []


def test_download_returns_the_exported_frames(client, tmp_path):
    job = client.call_api("export", "POST", from_=T0 + 5.8, to=T0 + 16.2, camera="front", kind="mp4")
    finished_job = wait_until(lambda: (progress := client.call_api("progress"))["finished"] and progress)
    assert "a gap of 10.00 s" in finished_job["notes"][0]
    (tmp_path / "a.mp4").write_bytes(client.call_api("download", id=job["id"]))
    assert [read_picture_number(rgb) for _, rgb in read_mp4(tmp_path / "a.mp4")[0]] == [58, 59, 100, 101]
    client.call_api("cancel", "POST")
    assert client.send_request("/api/download", id=job["id"]).status == 404


def test_fuzzed_requests_cause_no_server_error(client):
    rng = random.Random(0)
    values = ["", "nan", "1e99", "-1", "front", "../rear", "\0", "1", "mp4", "zip", "9" * 40]
    values += [T0, T0 + 3, T0 + 106, 9e10, -9e10]
    for _ in range(600):
        names = ["from", "to", "at", "camera", "segment", "kind", "label", "event", "id"]
        parameters = {name: rng.choice(values) for name in names} | rng.choice(
            [{}, {"camera": "front", "segment": 0}]
        )
        name = rng.choice(
            ["view", "detail", "thumbnail", "frames", "live", "download", "export", "lock", "unlock"]
        )
        method = "POST" if name in ("export", "lock", "unlock") else "GET"
        assert client.send_request(f"/api/{name}", method, **parameters).status in (200, 400, 404, 409)
    with socket.create_connection((client.url.hostname, client.url.port)) as connection:
        connection.sendall(f"GET /?token={client.token} \0nonsense\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)


def test_jpeg_converts_full_range_bt709_colours():
    rgb = decode_jpeg(JpegEncoder(PORTRAIT, 64).encode(create_numbered_picture(5, PORTRAIT)))
    assert rgb.shape == (76, 64, 3)
    assert read_picture_number(rgb) == 5
    assert np.abs(rgb[60, 30] - np.array([255, 0, 0])).max() < 6


def test_hosted_server_provides_live_view_locks_and_metrics(start_daemon, tmp_path):
    flags = "--source", "demo", "--size", str(SIZE), "--segment", "0.5", "--listen", "0"
    daemon = start_daemon(*flags)
    client = WebClient(daemon.wait_until(lambda status: status["page"] and status["frames"] > 60)["page"])
    assert decode_jpeg(client.call_api("live", camera="cam0")).shape == (72, 128, 3)
    start = client.call_api("overview")["from"]
    client.call_api("lock", "POST", from_=start + 0.6, to=start + 0.9, at=start + 0.7, label="past")
    (listed,) = list_store(daemon.store).events
    assert listed.event.label == "past"
    assert list(listed.event.segments) == [2]
    assert listed.utc == pytest.approx(start + 0.7, abs=0.01)
    client.call_api("unlock", "POST", event=listed.event.id)

    subprocess.run([*MLVCD_COMMAND, "snapshot", tmp_path / "a.jpg", "--socket", daemon.socket], check=True)
    assert decode_jpeg((tmp_path / "a.jpg").read_bytes()).shape == (72, 128, 3)
    with pytest.raises(MlvcdError, match="the cameras are cam0"):
        daemon.send_command("snapshot rear")
    cli_output = subprocess.check_output([*MLVCD_COMMAND, "metrics", "--socket", daemon.socket], text=True)
    for text in (cli_output, client.send_request("/metrics").body.decode()):
        samples = {
            (s.name, *s.labels.values()): s.value
            for f in text_string_to_metric_families(text)
            for s in f.samples
        }
        assert samples["mlvcd_frames_total", "cam0"] > 60
        assert samples["mlvcd_sync_seconds_count", "cam0"] > 3
        assert samples["mlvcd_stage_seconds_total", "cam0", "network"] > 0
        assert samples["mlvcd_dropped_frames_total", "cam0", "disk"] == 0
        assert samples["mlvcd_events",] == 0
        assert samples["mlvcd_camera_state", "cam0", "recording"] == 1
        assert samples["mlvcd_npu_in_use", "cpu", "cam0"] == 0

    os.kill(daemon.process.pid, signal.SIGKILL)
    wait_until(lambda: not is_port_open(client.url.port))
    assert client.token not in daemon.log
    assert client.token in start_daemon(*flags).wait_until(lambda status: status["page"])["page"]


def test_port_in_use_is_a_warning_and_recording_continues(start_daemon):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        daemon = start_daemon(
            "--source", "demo", "--size", str(SIZE), "--listen", str(listener.getsockname()[1])
        )
        status = daemon.wait_until(lambda status: status["warnings"])
    assert status["state"] == "recording"
    assert "Address already in use" in status["warnings"][0]
    daemon.stop()


def test_hosted_server_imports_nothing_from_the_working_directory(start_daemon, tmp_path):
    (tmp_path / "aiohttp.py").write_text("raise SystemExit('imported from the working directory')")
    flags = "--source", "demo", "--size", str(SIZE), "--fps", "5", "--listen", "0"
    daemon = start_daemon(*flags, program=[sys.executable, "-P", "-m", "mlvcd"], cwd=tmp_path)
    status = daemon.wait_until(lambda status: status["page"] or status["warnings"])
    assert status["warnings"] == []
    daemon.stop()


def test_lock_that_ends_in_the_future_covers_later_segments(start_daemon):
    daemon = start_daemon("--source", "demo", "--size", str(SIZE), "--fps=4", "--segment=0.5", "--listen=0")
    client = WebClient(daemon.wait_until(lambda status: status["page"])["page"])
    newest = wait_until(lambda: client.call_api("overview")["newest"])
    client.call_api("lock", "POST", from_=newest - 0.2, to=newest + 3, at=newest - 0.1)
    wait_until(lambda: client.call_api("overview")["newest"] > newest + 4)
    (event,) = client.call_api("overview")["events"]
    assert (event["from"] - newest, event["to"] - newest) == pytest.approx((-0.2, 3), abs=0.01)
    daemon.stop()
    segments = list_store(daemon.store).segments
    in_range = [s for s in segments if s.start < newest + 2.9 and s.start + s.summary.seconds > newest - 0.1]
    assert {segment.is_locked for segment in in_range} == {True}
    assert not segments[-1].is_locked
