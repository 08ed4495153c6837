"""Snapshots from the real daemon while the store is unavailable."""

import io
from base64 import b64decode

import numpy as np
import pytest
from PIL import Image

from mlvcd import MlvcdError
from mlvcd.store.layout import create_store
from mlvcd.store.listing import list_store
from support import fault_injection
from support.common import build_script_command, wait_until

DARK, BRIGHT = 16, 235


def get_snapshot_level(daemon):
    return round(
        np.asarray(Image.open(io.BytesIO(b64decode(daemon.send_command("snapshot")["jpeg"])))).mean()
    )


def test_a_camera_serves_snapshots_without_a_store_and_records_once_it_exists(start_daemon, tmp_path):
    program = [*build_script_command("fault_injection"), tmp_path]
    (tmp_path / "a.toml").write_text("store.path = 'store'\n[[camera]]\nname = 'a'\nsource = 'dev/video0'\n")
    daemon = start_daemon("--config", "a.toml", "--wait", program=program, cwd=tmp_path)
    daemon.wait_until(lambda status: "there is no camera" in (status["fault"] or ""))
    with pytest.raises(MlvcdError, match="there is no camera"):
        daemon.send_command("snapshot")

    fault_injection.plug_camera(tmp_path, 0, "port1", DARK)
    daemon.wait_until(lambda status: "is not a store" in status["fault"])
    assert get_snapshot_level(daemon) == 0
    fault_injection.set_camera_behaviour(tmp_path, 0, BRIGHT, "still")
    wait_until(lambda: get_snapshot_level(daemon) == 255)

    fault_injection.set_camera_behaviour(tmp_path, 0, BRIGHT, "failing")
    with pytest.raises(MlvcdError, match="Input/output error"):
        wait_until(lambda: get_snapshot_level(daemon) != 255)
    fault_injection.set_camera_behaviour(tmp_path, 0, DARK, "still")
    assert get_snapshot_level(daemon) == 0

    create_store(daemon.store)
    assert daemon.wait_for_frames(3)["faults"] == 0
    daemon.store.rename(tmp_path / "card")
    daemon.wait_until(lambda status: status["state"] == "waiting")
    assert get_snapshot_level(daemon) == 0
    daemon.stop()


def test_snapshots_without_a_card_consume_no_frames_of_a_file(start_daemon, tmp_path, clip):
    (tmp_path / "a.toml").write_text(f"store.path = 'store'\n[[camera]]\nname = 'a'\nsource = '{clip}'\n")
    daemon = start_daemon("--config", "a.toml", "--wait", cwd=tmp_path)
    daemon.wait_until(lambda status: status["fault"])
    assert len({daemon.send_command("snapshot")["jpeg"] for _ in range(3)}) > 1
    create_store(daemon.store)
    assert daemon.process.wait(60) == 0
    assert sum(segment.summary.frame_count for segment in list_store(daemon.store).segments) == 30
