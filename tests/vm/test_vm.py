"""The installed service, under real systemd, recording from the kernel's `vivid` camera driver."""

import json
import os
import platform
import shutil
import time

import numpy as np
import pytest

import machine
from mlvcd import Reader
from mlvcd.evidence.verifier import verify_path
from mlvcd.store.listing import list_store
from support.common import read_records

pytestmark = [
    pytest.mark.vm,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the x86-64 guest runs the host's wheel"),
]

KILLS = int(os.environ.get("MLVCD_TEST_KILLS", "2"))

# vivid's 75% colour bars in limited-range BT.601, from left to right.
BARS = {"white": (180, 128, 128), "yellow": (162, 44, 142), "cyan": (131, 156, 44), "green": (112, 72, 58)}
BARS |= {"magenta": (84, 184, 198), "red": (65, 100, 212), "blue": (35, 212, 114), "black": (16, 128, 128)}


def sample_bars(planes):
    return np.array(
        [plane[len(plane) // 2].reshape(8, -1)[:, plane.shape[1] // 16] for plane in planes], int
    ).T


@pytest.fixture(scope="module")
def share(tmp_path_factory, wheel):
    missing = [tool for tool in machine.TOOLS if not shutil.which(tool)]
    assert not missing, "docs/development.md lists the packages that have these"
    return machine.boot_vm(tmp_path_factory.mktemp("vm"), wheel, KILLS)


@pytest.fixture(scope="module")
def results(share):
    logs = "\n".join(path.read_text(errors="replace") for path in share.glob("*.log"))
    assert (share / "results.json").exists(), logs
    results = json.loads((share / "results.json").read_text())
    results["messages"] = "\n".join(str(entry["MESSAGE"]) for entry in results["journal"])
    assert results.get("finished"), logs + results["messages"]
    return results


def test_every_pixel_format_gives_the_colour_bars_with_tight_and_padded_rows(share, results):
    assert results["padded_buffer_bytes"] >= 704 * 180 * 3 // 2
    with np.load(share / "layouts.npz") as layouts:
        assert len(layouts) == 16
        for name, planes in layouts.items():
            assert np.abs(sample_bars(planes) - list(BARS.values())).max() <= 2, name
            assert np.array_equal(planes, layouts[name.replace("padded", "tight")]), name


def test_the_service_starts_pings_the_watchdog_and_stops_cleanly(results):
    started, running, stopped = results["started"], results["running"], results["stopped"]
    assert started["ActiveState"] == "active"
    assert running["NRestarts"] == "0"
    assert int(running["WatchdogTimestampMonotonic"]) > int(started["WatchdogTimestampMonotonic"])
    assert started["StatusText"].startswith("front is not recording: there is no camera at /dev/video1")
    assert running["StatusText"].startswith("Recording: ")
    assert stopped["ActiveState"] == "inactive"
    assert stopped["Result"] == "success"
    assert stopped["ExecMainStatus"] == "0"
    assert results["uid"] != 0
    assert results["status"]["compiled"]
    assert "no recorder is listening" in results["status_when_stopped"]


def test_the_service_runs_on_its_own_interpreter_where_the_system_has_an_older_one(results):
    assert results["system_python"].startswith("Python 3.11.")
    assert results["service_python"].startswith("/opt/mlvcd-python/cpython-3.14.")


def test_every_device_works_in_the_sandbox(results):
    assert float(results["security"].partition(": ")[2].split()[0]) <= 2.0
    assert results["latitude"] == 48.1173
    assert results["alert"] == "button\n"
    assert results["led"] == "1\n"
    assert results["status"]["clock"] == "ntp"
    assert results["world_readable"] == ""
    assert results["card_mode"] & 0o007 == 0


def test_a_reload_and_a_renumbered_camera_need_no_restart(share, results):
    assert results["status"]["pid"] == results["reloaded"]["pid"] == results["after_unplugging"]["pid"]
    assert "camera /dev/video0: device was disconnected" in results["messages"]
    assert results["after_unplugging"]["source"].startswith("/dev/video7 ")
    assert verify_path(share / "store", [results["status"]["key"]]).findings == []


def test_a_command_starts_the_service_and_a_pulled_card_is_mounted_and_recorded_again(share, results):
    assert results["before_activation"]["ActiveState"] == "inactive"
    assert results["beneath_the_card"] == []
    listing = list_store(share / "card")
    labels = [listed.event.label for listed in listing.events if listed.event.trigger != "hard-stop"]
    assert labels == ["a:b*c?"]
    assert listing.segments[0].is_locked
    assert len(listing.segments) >= 3
    assert {segment.camera for segment in listing.segments} == {"cam\u00e9ra"}
    assert verify_path(share / "card", [results["status"]["key"]]).failures == []


@pytest.mark.parametrize("system", ["ext4", "vfat", "exfat"])
def test_a_hard_kill_keeps_all_that_was_synced_and_recording_resumes(share, results, system):
    losses, keys = [], set()
    for number in range(1, KILLS + 1):
        report, store = (
            json.loads((share / f"killed-{number}.json").read_text()),
            share / f"{system}-{number}",
        )
        segments = [s for s in list_store(store).segments if s.summary.boot == report["boot"]]
        status = report[system]
        assert sum(segment.summary.frame_count for segment in segments) >= status["synced_frames"] > 0
        for segment in segments[:-1]:
            with Reader(segment.path) as reader:
                assert len(list(reader)) == segment.summary.frame_count
        losses.append(report["uptime"] - max(segment.summary.end_uptime for segment in segments))
        keys.add(status["key"])
        assert verify_path(store, keys).failures == []
    print(f"{system}: lost {sum(losses) / KILLS:.2f} s on average and {max(losses):.2f} s at most")
    triggers = [listed.event.trigger for listed in list_store(store).events]
    assert len(keys) == 1
    assert triggers.count("manual") == KILLS
    # The copy is taken before the recorder sees the last kill.
    assert min(KILLS - 1, 10) <= triggers.count("hard-stop") < KILLS


def test_the_journal_has_structured_entries(results):
    entry = next(entry for entry in results["journal"] if "MLVCD_SEGMENT" in entry)
    assert entry["MLVCD_SEGMENT"] == "/var/lib/mlvcd/front/00000001.mlvc"
    assert entry["PRIORITY"] == "6"
    assert "/dev/video1 (vivid, nv12m, 320x180) at 64x64, 2 fps" in results["messages"]
    assert "Traceback" not in results["messages"]
    assert all(isinstance(entry["MESSAGE"], str) for entry in results["journal"])  # no library has printed


@pytest.mark.parametrize(("camera", "order"), [("front", 1), ("rear", -1)])
def test_every_segment_plays_and_is_dated(share, results, camera, order):
    segments = sorted((share / "store" / camera).glob("*.mlvc"))
    assert len(segments) >= 2
    for segment in segments[1:]:  # the first frames have vivid's text on them
        with Reader(segment) as reader:
            assert 0 < time.time() - reader.start.timestamp() < 5000
            error = sample_bars(list(reader)[-1].picture) - list(BARS.values())[::order]
        assert np.abs(error).mean() < 6


def test_the_forced_keyframe_is_at_the_reported_position(share, results):
    assert read_records(share / "store/front" / results["idr"]["segment"])[
        results["idr"]["frame"]
    ].is_keyframe


def test_a_busy_camera_and_an_unauthorized_user_get_one_line_errors(results):
    assert results["busy"] == "camera /dev/video1: device is busy; another program is using it"
    assert results["stranger"].endswith("permission denied; add the user to the recorder's group\n")


def test_recording_resumes_after_a_hang(results):
    assert "Watchdog timeout" in results["messages"]
    assert results["after_hang"]["NRestarts"] == "1"


def test_an_invalid_configuration_is_reported_and_not_retried(results):
    assert results["misconfigured"]["ActiveState"] == "failed"
    assert results["misconfigured"]["ExecMainStatus"] == "2"
    (entry,) = (entry for entry in results["journal"] if "codec.q: 99 is not an integer" in entry["MESSAGE"])
    assert entry["PRIORITY"] == "3"


def test_doctor_checks_as_the_service_whether_or_not_it_records(results):
    before, during = (
        {check["check"]: check for check in results[key]["checks"]}
        for key in ("doctor_when_stopped", "doctor")
    )
    assert results["doctor"]["user"] == "mlvcd"
    assert before["store"]["detail"] == "mlvcd may not write to /var/lib/mlvcd"
    assert before["camera"]["state"] == "ok"
    assert during["store"]["state"] == "ok"
    assert during["camera"]["detail"].endswith("is being recorded")
