"""The real daemon, while cameras and the card fail and recover."""

import os
import shutil
import signal
import socket
from itertools import pairwise

import pytest

from mlvcd import MlvcdError, Reader
from mlvcd.evidence.verifier import verify_path
from mlvcd.sensors.button import EV_KEY, INPUT_EVENT
from mlvcd.service.pipeline.frame_limiter import FrameLimiter, LoadBalancer
from mlvcd.store.layout import create_store
from mlvcd.store.listing import list_store
from support.common import build_script_command, read_records, wait_until
from support.fault_injection import plug_camera, set_camera_behaviour, unplug_camera
from support.simulated import SimulatedRecorder

FRONT, REAR = 60, 160  # luma levels
ALERT = 'echo "$MLVCD_ALERT $MLVCD_CAMERA$MLVCD_TRIGGER $MLVCD_FAULTS$MLVCD_LABEL" >> alerts'


@pytest.fixture
def start_recorder(start_daemon, tmp_path):
    plug_camera(tmp_path, 0, "port1", FRONT)
    plug_camera(tmp_path, 1, "port2", REAR)
    create_store(tmp_path / "store")
    (tmp_path / "alerts").touch()

    def start_recorder(*flags, cameras=("front",), settings="", **options):
        write_config(tmp_path, cameras, settings)
        program = [*build_script_command("fault_injection"), tmp_path]
        return start_daemon("--config", "a.toml", *flags, program=program, cwd=tmp_path, **options)

    return start_recorder


@pytest.fixture
def watchdog(socket_path):
    """The environment for a daemon, and a function that waits for a watchdog ping that contains `text`."""
    pytest.importorskip("systemd.daemon")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(socket_path.with_name("notify")))
        manager.settimeout(60)

        def wait_for_ping(text):
            wait_until(lambda: text in (message := manager.recv(4096).decode()) and "WATCHDOG=1" in message)

        yield {**os.environ, "NOTIFY_SOCKET": manager.getsockname()}, wait_for_ping


def write_config(directory, cameras, settings):
    tables = "".join(
        f"[[camera]]\nname = '{name}'\nsource = 'dev/video{n}'\n" for n, name in enumerate(cameras)
    )
    (directory / "a.toml").write_text(
        f"store.path = 'store'\nalerts.command = '{ALERT}'\n{settings}\n{tables}"
    )


def read_alerts(directory):
    return [line.strip() for line in (directory / "alerts").read_text().splitlines()]


def wait_for_states(daemon, *expected):
    return daemon.wait_until(lambda status: tuple(c["state"] for c in status["cameras"]) == expected)


def read_levels(daemon, camera):
    """The mean luma of each segment's last frame. Each segment must decode from a keyframe."""
    luma_levels = []
    for path in sorted((daemon.store / camera).glob("*.mlvc")):
        with Reader(path) as reader:
            frames = list(reader)
        assert frames[0].kind == "key"
        luma_levels.append(round(frames[-1].picture.y.mean(), -1))
    return luma_levels


@pytest.mark.parametrize(
    ("behaviour", "cause"), [("silent", "received no picture"), ("failing", "Input/output error")]
)
def test_a_failing_camera_is_reported_and_reopened_while_the_other_records(
    start_recorder, tmp_path, behaviour, cause
):
    daemon = start_recorder(cameras=("front", "rear"))
    wait_for_states(daemon, "recording", "recording")
    wait_until(lambda: len(read_alerts(tmp_path)) == 2)
    set_camera_behaviour(tmp_path, 1, REAR, behaviour)
    status = wait_for_states(daemon, "recording", "waiting")
    assert status["state"] == "recording"
    assert cause in status["cameras"][1]["fault"]
    assert [response["camera"] for response in daemon.send_command("idr")["cameras"]] == ["front"]
    wait_until(lambda: len(read_alerts(tmp_path)) == 3)
    set_camera_behaviour(tmp_path, 1, REAR, "still")
    wait_until(lambda: len(read_alerts(tmp_path)) == 4)
    daemon.stop()
    assert read_levels(daemon, "front") == [FRONT]
    assert read_levels(daemon, "rear") == [REAR, REAR]
    assert read_alerts(tmp_path)[2:] == [
        "stopped rear 1",
        "resumed rear 0",
        "stopped front 1",
        "stopped rear 2",
    ]
    assert verify_path(daemon.store).findings == []


def test_renumbered_cameras_keep_their_directories(start_recorder, tmp_path):
    daemon = start_recorder(cameras=("front", "rear"))
    wait_for_states(daemon, "recording", "recording")
    unplug_camera(tmp_path, 0)
    unplug_camera(tmp_path, 1)
    wait_for_states(daemon, "waiting", "waiting")
    plug_camera(tmp_path, 0, "port2", REAR)
    wait_for_states(daemon, "waiting", "recording")
    daemon.wait_until(lambda status: "another camera has its number" in status["fault"])
    plug_camera(tmp_path, 5, "port9", FRONT)
    assert wait_for_states(daemon, "recording", "recording")["source"].startswith(f"{tmp_path}/dev/video5 ")
    daemon.stop()
    assert read_levels(daemon, "front") == [FRONT, FRONT]
    assert read_levels(daemon, "rear") == [REAR, REAR]


def test_one_camera_that_is_missing_at_the_start_does_not_stop_the_other(start_recorder, tmp_path):
    unplug_camera(tmp_path, 0)
    daemon = start_recorder(cameras=("front", "rear"))
    wait_for_states(daemon, "waiting", "recording")
    plug_camera(tmp_path, 0, "port1", FRONT)
    wait_for_states(daemon, "recording", "recording")


def test_an_empty_mount_point_is_not_written_and_a_lock_stays_queued(start_recorder, tmp_path, watchdog):
    def remove_card():
        (tmp_path / "store").rename(tmp_path / "card")
        (tmp_path / "store").mkdir()

    def insert_card():
        (tmp_path / "store").rmdir()
        (tmp_path / "card").rename(tmp_path / "store")

    environment, wait_for_ping = watchdog
    remove_card()
    daemon = start_recorder("--wait", env=environment)
    wait_for_ping("is not a store")
    insert_card()
    wait_for_ping("Recording: ")
    remove_card()
    wait_for_ping("front is not recording")
    with pytest.raises(MlvcdError, match="will be locked once the store is back"):
        daemon.send_command("lock")
    insert_card()
    wait_until(lambda: read_alerts(tmp_path).count("resumed front 0") == 2)
    daemon.stop()
    assert [segment.is_locked for segment in list_store(daemon.store).segments] == [True, True]
    assert verify_path(daemon.store).failures == []


def test_a_pending_lock_survives_a_restart(start_recorder, tmp_path):
    daemon = start_recorder()
    daemon.wait_for_frames(1)
    (tmp_path / "store").rename(tmp_path / "card")
    daemon.wait_until(lambda status: "is not a store" in (status["fault"] or ""))
    with pytest.raises(MlvcdError, match=r"will be locked once the store is back$"):
        daemon.send_command("lock van")
    daemon.process.terminate()
    daemon.process.wait(60)
    (tmp_path / "card").rename(tmp_path / "store")
    daemon = start_recorder()
    wait_until(lambda: "event manual van" in read_alerts(tmp_path))
    daemon.stop()
    (event,) = (e.event for e in list_store(daemon.store).events if e.event.label == "van")
    assert 1 in event.segments


def test_a_hard_stop_and_rebuilt_locks_are_alerts(start_recorder, tmp_path):
    session = SimulatedRecorder(tmp_path / "store", cameras=["front"]).record(5)
    session.lock()
    session.crash()
    shutil.rmtree(tmp_path / "store" / "ledger.d")
    daemon = start_recorder()
    wait_until(lambda: {"locks-rebuilt", "event hard-stop"} <= set(read_alerts(tmp_path)))
    daemon.stop()


def test_a_deleted_store_is_not_recreated(start_daemon):
    daemon = start_daemon()
    daemon.wait_for_frames(1)
    shutil.rmtree(daemon.store)
    daemon.wait_until(lambda status: "is not a store" in (status["fault"] or ""))
    assert not daemon.store.exists()


def test_a_stalled_disk_is_reported_to_the_watchdog_and_drops_no_frame(start_recorder, tmp_path, watchdog):
    environment, wait_for_ping = watchdog
    daemon = start_recorder("--segment=0.5", env=environment)
    wait_for_ping("Recording: ")
    (tmp_path / "stalled").touch()
    wait_for_ping("the disk has stalled")
    (tmp_path / "stalled").unlink()
    wait_for_ping("Recording: ")
    assert daemon.send_command("status")["drops"]["disk"] == 0
    daemon.stop()
    segments = list_store(daemon.store).segments
    assert len(segments) > 1
    assert all(abs(b.start - a.start - a.summary.seconds) < 0.03 for a, b in pairwise(segments))


def test_a_reload_restarts_only_changed_cameras_and_an_invalid_one_changes_nothing(start_recorder, tmp_path):
    daemon = start_recorder()
    wait_for_states(daemon, "recording")
    write_config(tmp_path, ("front", "rear"), "store.quota = '1G'")
    assert daemon.send_command("reload")["restarted"] == ["rear"]
    status = wait_for_states(daemon, "recording", "recording")
    daemon.wait_until(lambda status: status["space"]["room_bytes"] <= 10**9)
    write_config(tmp_path, ("front", "rear"), "codec.q = 20")
    assert daemon.send_command("reload")["restarted"] == []
    daemon.wait_until(lambda status: status["current_q"] == 20)
    for settings, cause in (
        ("codec.q = 99", "codec.q: 99"),
        ("evidence.key = 'k'", "without a restart"),
        ("codec.backend = 'npu'", 'codec.backend = "npu" cannot record 192x128: .*nothing was changed'),
    ):
        write_config(tmp_path, ("front",), settings)
        with pytest.raises(MlvcdError, match=cause):
            daemon.send_command("reload")
    assert (
        wait_for_states(daemon, "recording", "recording")["segment"] == status["segment"] == "00000001.mlvc"
    )
    write_config(tmp_path, ("front",), "codec = {q = 10, ltr_period = 5}")
    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_until(lambda status: status["segment"] == "00000003.mlvc")
    daemon.stop()
    with Reader(daemon.store / "front" / "00000003.mlvc") as reader:
        assert reader.header.q == 10
    assert verify_path(daemon.store).findings == []


def test_a_button_locks_and_a_label_reaches_the_alert_as_text(start_recorder, tmp_path):
    os.mkfifo(tmp_path / "button")
    with (tmp_path / "button").open("r+b", buffering=0) as button:
        daemon = start_recorder(settings="events.button = 'button'\nevents.button_code = 256")
        wait_for_states(daemon, "recording")
        for code, value in (116, 1), (256, 1), (256, 0), (256, 1), (256, 2):
            button.write(INPUT_EVENT.pack(0, 0, EV_KEY, code, value))
        wait_until(lambda: "event button" in read_alerts(tmp_path))
        daemon.send_command("lock `touch pwned`; $(touch pwned)")
        daemon.stop()
    assert [line for line in read_alerts(tmp_path) if "event" in line] == [
        "event button",
        "event manual `touch pwned`; $(touch pwned)",
    ]


def test_parking_lowers_the_frame_rate_until_motion_and_locks_the_pre_roll(start_recorder, tmp_path):
    daemon = start_recorder(settings="parking.enabled = true\nevents = {before = 1, after = 1}")
    status = daemon.wait_until(lambda status: status["parked"] and status["segment"] == "00000002.mlvc")
    assert status["current_fps"] == 2
    daemon.wait_for_frames(status["frames"] + 4)
    assert list_store(daemon.store).events == []
    set_camera_behaviour(tmp_path, 0, FRONT, "moving")
    daemon.wait_until(lambda status: status["segment"] == "00000003.mlvc")
    set_camera_behaviour(tmp_path, 0, FRONT, "still")
    daemon.wait_until(lambda status: status["segment"] == "00000004.mlvc")
    daemon.stop()
    listing = list_store(daemon.store)
    assert [round(s.summary.frame_count / s.summary.seconds) for s in listing.segments] == [10, 2, 10, 2]
    assert [segment.is_locked for segment in listing.segments][:3] == [False, True, True]
    assert [listed.event.trigger for listed in listing.events] == ["motion"]


def test_overload_limits_all_cameras_equally_and_is_reported(start_daemon, tmp_path):
    cameras = "{source = 'demo', size = '1920x1080', fps = 120}, {source = 'demo', size = '64x64', fps = 120}"
    (tmp_path / "a.toml").write_text(f"camera = [{cameras}]")
    daemon = start_daemon("--config", tmp_path / "a.toml", "--store", tmp_path / "store")
    status = daemon.wait_until(lambda status: status["frame_share"] < 0.5)
    assert "the cameras do not all fit" in status["warnings"][0]
    assert status["cameras"][0]["current_fps"] == status["cameras"][1]["current_fps"] < 60
    daemon.wait_until(lambda status: status["cameras"][1]["dropped"])
    daemon.stop()
    assert any(record.is_dropped for record in read_records(next(daemon.store.glob("cam1/*.mlvc"))))


def test_the_load_balancer_converges_on_a_sustainable_ratio_and_recovers():
    """The first camera gets the encoder time that the second leaves."""
    balancer, limiters, costs = LoadBalancer(), [FrameLimiter(), FrameLimiter()], [0.05, 0.005]

    def simulate_second():
        admitted = [sum(limiter.admit_frame() for _ in range(30)) for limiter in limiters]
        capacity = int((1 - admitted[1] * costs[1]) / costs[0])
        limiters[0].overrun_count += max(0, admitted[0] - capacity)
        balancer.update_ratio(limiters)
        return min(admitted[0], capacity), admitted[1]

    coded = [simulate_second() for _ in range(70)][10:]
    front, rear = (sum(counts) / len(coded) for counts in zip(*coded, strict=True))
    assert 0.9 / sum(costs) < front <= rear < 1.05 * front
    costs[0] = 0.01
    assert [simulate_second() for _ in range(30)][-1] == (30, 30)
