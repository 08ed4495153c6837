"""`mlvcd run` as a real process."""

import json
import os
import resource
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from unittest.mock import ANY

import pytest

from mlvcd import Reader
from mlvcd.control.server import MAX_CLIENTS
from mlvcd.evidence.verifier import verify_path
from mlvcd.store.layout import create_store
from support.common import MLVCD_COMMAND, SIZE, flip_bits, read_records, wait_until
from support.frame_matching import assert_matches_source


def connect(path):
    client = socket.socket(socket.AF_UNIX)
    client.connect(str(path))
    client.settimeout(60)
    return client


def exchange_messages(path, text):
    """Equivalent to `printf TEXT | socat - UNIX:PATH`."""
    with connect(path) as client, client.makefile("rb") as lines:
        client.sendall(text)
        client.shutdown(socket.SHUT_WR)
        return [json.loads(line) for line in lines]


def test_the_daemon_records_forces_a_keyframe_and_stops_cleanly(start_daemon):
    before = time.time()
    daemon = start_daemon("--source", "demo", "--size", str(SIZE), "--segment", "1")
    status = daemon.wait_for_frames(35)
    assert status.items() >= {"compiled": True, "state": "recording", "model": "dash", "width": 128}.items()
    response = json.loads(
        subprocess.check_output([*MLVCD_COMMAND, "idr", "--socket", daemon.socket, "--json"])
    )
    text = subprocess.check_output([*MLVCD_COMMAND, "status", "--socket", daemon.socket], text=True)
    assert "codec     compiled" in text
    daemon.stop()

    assert not daemon.socket.exists()
    assert read_records(daemon.store / "cam0" / response["segment"])[response["frame"]].is_keyframe
    assert (daemon.store / f"model-{status['model_id']}.zip").is_file()
    expected = None
    for segment in daemon.list_segments():
        with Reader(segment) as reader:
            frames, start = list(reader), reader.start.timestamp()
        assert frames[0].kind == "key"
        assert before < start < time.time()
        assert expected is None or start == pytest.approx(expected, abs=0.03)
        expected = start + len(frames) / 30
    assert '"reason":"stopped"' in segment.with_suffix(".journal").read_text()


def test_a_file_is_recorded_to_its_end_with_the_configured_settings(start_daemon, tmp_path, clip, pictures):
    create_store(tmp_path / "store")
    config = tmp_path / "mlvcd.toml"
    config.write_text(
        f"camera = {{name = 'rear', source = '{clip}', rotation = 180}}\ncodec.q = 5\nstore.path = 'store'"
    )
    daemon = start_daemon("--config", config, "--q", "40")
    assert daemon.process.wait(60) == 0, daemon.log
    with Reader(tmp_path / "store" / "rear" / "00000001.mlvc") as reader:
        frames = list(reader)
        assert len(frames) == 30
        assert reader.fps == 30
        assert reader.header.q == 40
    sources = [picture.rotated(180) for picture in pictures]
    coded_frames = [frame for frame in frames if frame.kind != "dropped"]
    assert coded_frames
    for frame in coded_frames:
        assert_matches_source(frame.picture, sources, frame.number, 33)


def test_an_overloaded_recorder_writes_drop_records_and_logs_them(start_daemon):
    daemon = start_daemon("--source", "demo", "--size", "1920x1080", "--fps", "240")
    status = daemon.wait_until(lambda status: status["dropped"])
    daemon.stop()
    assert status["drops"]["encoder"] > 0
    assert "encoding cannot keep up" in daemon.log
    assert any(record.is_dropped for record in read_records(daemon.list_segments()[0]))


def test_a_killed_recorder_leaves_its_footage_and_the_next_one_continues(start_daemon, clip):
    daemon = start_daemon("--source", clip, "--loop")
    frames = daemon.wait_for_frames(40)["frames"]
    daemon.process.kill()
    daemon.process.wait()
    content = daemon.list_segments()[0].read_bytes()
    with Reader(daemon.list_segments()[0], strict=False) as reader:
        assert sum(frame.kind != "lost" for frame in reader) >= frames
    daemon = start_daemon()
    assert daemon.wait_for_frames(1)["segment"] == "00000002.mlvc"
    daemon.process.send_signal(signal.SIGINT)
    assert daemon.process.wait(60) == 0
    assert daemon.list_segments()[0].read_bytes() == content


def test_misbehaving_clients_affect_neither_the_recording_nor_other_clients(start_daemon):
    daemon = start_daemon()
    daemon.wait_for_frames(1)
    with ExitStack() as stack:
        silent = [stack.enter_context(connect(daemon.socket)) for _ in range(2 * MAX_CLIENTS)]
        silent[-1].sendall(b"sta")
        non_reading = stack.enter_context(connect(daemon.socket))
        non_reading.setblocking(False)
        with suppress(BlockingIOError):
            while True:
                non_reading.send(b"status\n" * 1000)
        with connect(daemon.socket) as disconnecting:
            disconnecting.sendall(b"idr\n")
        with connect(daemon.socket) as oversized, oversized.makefile("rb") as lines:
            oversized.sendall(b"x" * 5000)
            assert "longer than 4096" in json.loads(lines.readline())["error"]
        responses = exchange_messages(daemon.socket, b'\xff\0\n\n{"command": "idr", "id": 7}\r\nstatus')
        assert [(a["ok"], a.get("id")) for a in responses] == [(False, None), (True, 7), (True, None)]
        assert silent[0].recv(1) == b""
        daemon.wait_for_frames(responses[-1]["frames"] + 30)
        daemon.stop()
    assert all(" INFO " in line or "dropped" in line for line in daemon.log.splitlines()), daemon.log


def test_a_failed_write_is_reported_and_recording_resumes_in_a_new_segment(start_daemon):
    daemon = start_daemon("--source", "demo", "--size", str(SIZE), "--q", "63")
    written = daemon.wait_for_frames(5)["bytes"]
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (written + 50_000, -1))
    fault = daemon.wait_until(lambda status: status["fault"])["fault"]
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
    daemon.wait_until(lambda status: status["state"] == "recording")
    daemon.stop()
    assert fault == f"cannot write {daemon.list_segments()[0]}: File too large"
    with Reader(daemon.list_segments()[0], strict=False) as reader:
        assert len(list(reader)) >= 5
    assert verify_path(daemon.store).failures == []


def test_lock_list_verify_and_unlock_through_the_cli(start_daemon, tmp_path):
    def run_cli(*arguments):
        return subprocess.check_output([*MLVCD_COMMAND, *arguments], text=True)

    daemon = start_daemon("--source", "demo", "--size", str(SIZE), "--segment", "0.5")
    daemon.wait_for_frames(20)
    label, socket_flags = "--caf\u00e9: $(x) a/b", ("--socket", daemon.socket)
    assert run_cli("lock", f"--label={label}", *socket_flags).startswith("locked event 1, from 30 s before")
    assert exchange_messages(daemon.socket, b"lock Red van\nunlock\nunlock 2\nlock a\tb")[::2] == [
        {"ok": True, "event": 2, "label": "Red van", "time": ANY, "before": 30, "after": 30},
        {"ok": True, "events": [2]},
    ]
    listing = json.loads(run_cli("list", daemon.store, "--json"))
    assert [(event["trigger"], event["label"]) for event in listing["events"]] == [("manual", label)]
    first = {"path": str(daemon.list_segments()[0]), "camera": "cam0", "locked": True}
    assert listing["segments"][0].items() >= first.items()
    assert listing["segments"][0]["seconds"] == pytest.approx(listing["segments"][0]["frames"] / 30, abs=1e-5)
    assert label in run_cli("list", daemon.store)
    assert run_cli("unlock", *socket_flags) == "unlocked event 1\n"
    (tmp_path / "key.txt").write_text(run_cli("key", *socket_flags))
    daemon.process.kill()
    daemon.process.wait()

    assert run_cli("key") == (tmp_path / "key.txt").read_text()
    assert not any(b"PRIVATE" in path.read_bytes() for path in daemon.store.rglob("*") if path.is_file())
    *findings, _, _, outcome = run_cli("verify", daemon.store, "--key", tmp_path / "key.txt").splitlines()
    assert all(": torn: " in finding for finding in findings)  # SIGKILL may leave unsigned frames
    assert outcome == ("verified, except for what is reported above" if findings else "verified")
    segment = daemon.list_segments()[0]
    segment.write_bytes(flip_bits(segment.read_bytes(), 100))
    result = subprocess.run(
        [*MLVCD_COMMAND, "verify", daemon.store, "--json"], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert json.loads(result.stdout)["ok"] is False
    assert result.stderr.startswith(f"mlvcd: {segment}: damaged data at frame 0")


def test_a_second_recorder_is_refused_without_damaging_the_store(start_daemon):
    daemon = start_daemon()
    daemon.wait_for_frames(1)
    command = [
        *MLVCD_COMMAND,
        "run",
        "--source=demo",
        f"--store={daemon.store}",
        f"--socket={daemon.socket}2",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.endswith(f"mlvcd: {daemon.store} is in use by another recorder\n")
    daemon.stop()
    assert verify_path(daemon.store).findings == []


def test_an_unusable_key_falls_back_to_a_temporary_key(start_daemon, tmp_path):
    (tmp_path / "file").touch()
    daemon = start_daemon(env={**os.environ, "XDG_STATE_HOME": str(tmp_path / "file")})
    assert "signing with a temporary key" in daemon.wait_for_frames(1)["warnings"][0]


def test_systemd_receives_ready_watchdog_and_stopping(start_daemon, socket_path):
    pytest.importorskip("systemd.daemon")
    notifications = []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(socket_path.with_name("notify")))
        manager.settimeout(60)

        def has_received(field):
            notifications.extend(manager.recv(4096).decode().splitlines())
            return field in notifications

        daemon = start_daemon(
            env={**os.environ, "NOTIFY_SOCKET": manager.getsockname(), "WATCHDOG_USEC": "400000"}
        )
        wait_until(lambda: has_received("WATCHDOG=1"))
        assert notifications[0] == "READY=1"
        assert daemon.list_segments()[0].stat().st_size > 64
        daemon.process.terminate()
        wait_until(lambda: has_received("STOPPING=1"))
    assert daemon.process.wait(60) == 0
