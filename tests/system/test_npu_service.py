"""The recorder, `doctor` and `bench` on the fake NPU."""

import json
import os
import socket
import subprocess
from itertools import islice

import numpy as np
import pytest

from mlvcd import Reader
from mlvcd.cli import main
from mlvcd.cli.commands import doctor
from mlvcd.evidence.verifier import verify_path
from mlvcd.inference.npu import hardware
from mlvcd.service.backend_selector import generate_retry_delays
from mlvcd.store.layout import create_store
from support.common import MLVCD_COMMAND, SIZE, wait_until
from support.fake_npu import create_symbol_fault, fail_job

DEMO = ("--source", "demo", "--size", str(SIZE))


@pytest.mark.parametrize(
    ("backend", "fault"), [("npu-resident", create_symbol_fault(np.nan)), ("npu-lite", fail_job)]
)
def test_the_recorder_reports_its_back_end_and_recovers_from_a_failed_job(
    fake_npu, start_daemon, tmp_path, backend, fault
):
    fake_npu.install_builds(SIZE, 3)
    fake_npu.tensor_format = 2 if backend == "npu-resident" else 1
    (tmp_path / "a.toml").write_text('[codec]\ngop = 0\nbands = 3\n[store]\npath = "store"')
    create_store(tmp_path / "store")
    daemon = start_daemon("--config", tmp_path / "a.toml", *DEMO)
    status = daemon.wait_for_frames(10)
    assert status["backend"] == backend
    assert status["bands"] == 3
    assert status["keyframes"] == 1
    text = subprocess.check_output([*MLVCD_COMMAND, "status", "--socket", daemon.socket], text=True)
    assert f"{backend}, bands 3: output matches the CPU" in text
    fake_npu.inject_fault_once(fault)
    status = daemon.wait_until(lambda status: status["keyframes"] == 2)
    assert daemon.wait_for_frames(status["frames"] + 10)["drops"]["network"] == 1
    daemon.stop()
    assert "the NPU" in daemon.log
    with Reader(daemon.list_segments()[0]) as reader:
        kinds = [frame.kind for frame in reader]
    assert kinds.count("key") == 2
    assert kinds[kinds.index("key", 1) - 1] == "dropped"


def test_a_hung_job_stops_watchdog_pings_and_loses_no_earlier_frame(fake_npu, start_daemon, socket_path):
    pytest.importorskip("systemd.daemon")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(socket_path.with_name("notify")))
        manager.settimeout(60)
        daemon = start_daemon(
            env={**os.environ, "NOTIFY_SOCKET": manager.getsockname(), "WATCHDOG_USEC": "200000"}
        )
        while b"WATCHDOG=1" not in manager.recv(1000):
            pass
        fake_npu.inject_fault_once(fake_npu.hang_job)
        manager.settimeout(1)
        with pytest.raises(TimeoutError):
            wait_until(lambda: not manager.recv(1000))
    status = daemon.wait_until(lambda status: status["drops"]["encoder"])
    daemon.process.send_signal(6)  # as systemd does
    assert daemon.process.wait(60) == -6
    with Reader(daemon.list_segments()[0]) as reader:
        assert len(list(reader)) == status["frames"]


def start_with_alerts(start_daemon, tmp_path):
    """Returns the daemon, and a function that reads the kinds of its alerts so far."""
    alerts = tmp_path / "alerts"
    alerts.touch()
    command = json.dumps(["sh", "-c", f"echo $MLVCD_ALERT >> {alerts}"])
    (tmp_path / "a.toml").write_text(f'[store]\npath = "store"\n[alerts]\ncommand = {command}')
    create_store(tmp_path / "store")
    return start_daemon("--config", tmp_path / "a.toml", *DEMO), lambda: alerts.read_text().split()


def test_a_fallback_to_the_cpu_is_alerted_and_ends_when_the_npu_works(fake_npu, start_daemon, tmp_path):
    fake_npu.init_status = -3
    daemon, read_alerts = start_with_alerts(start_daemon, tmp_path)
    assert daemon.wait_for_frames(5)["backend"] == "cpu"
    fake_npu.init_status = -4
    daemon.wait_until(lambda status: "the NPU is out of memory" in status["backend_reason"])
    fake_npu.init_status = 0
    status = daemon.wait_until(lambda status: status["backend"] == "npu-resident")
    daemon.wait_for_frames(status["frames"] + 10)
    wait_until(lambda: "restored" in read_alerts())
    assert sorted(read_alerts()) == ["degraded", "restored", "started"]
    daemon.stop()
    assert len(daemon.list_segments()) == 2
    assert verify_path(tmp_path / "store", [status["key"]]).failures == []


def test_an_npu_that_fails_while_recording_is_replaced_by_the_cpu(fake_npu, start_daemon, tmp_path):
    daemon, read_alerts = start_with_alerts(start_daemon, tmp_path)
    assert daemon.wait_for_frames(5)["backend"] == "npu-resident"
    fake_npu.after_job = fail_job
    status = daemon.wait_until(lambda status: (status["backend"], status["state"]) == ("cpu", "recording"))
    daemon.wait_for_frames(status["frames"] + 5)
    wait_until(lambda: "degraded" in read_alerts())
    daemon.stop()


def test_the_retry_delay_doubles_up_to_five_minutes():
    assert list(islice(generate_retry_delays(), 10)) == [2, 4, 8, 16, 32, 64, 128, 256, 300, 300]


def test_bench_measures_every_back_end(fake_npu):
    command = [*MLVCD_COMMAND, "bench", "--size", str(SIZE), "--frames", "10"]
    report = json.loads(subprocess.check_output([*command, "--json"]))
    assert report["backends"][str(SIZE)]["backend"] == "npu-resident"
    results = report["sizes"][str(SIZE)]
    assert len(results["npu"]) == 5
    assert all(value > 0 for section in results.values() for value in section.values())
    assert results["decode"]["psnr"] > 30


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The root file system of an RK3588 with the vendor's kernel."""
    root = tmp_path / "root"
    for directory in ("card1", "renderD129"):
        (root / "sys/bus/platform/drivers/RKNPU/fdab0000.npu/drm" / directory).mkdir(parents=True)
    for name in ("proc/device-tree/compatible", "dev/dri/card1", "dev/dri/renderD129"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("radxa,rock-5b\0rockchip,rk3588\0")
    monkeypatch.setattr(hardware, "ROOT", root)
    return root


@pytest.fixture
def run_doctor(tmp_path, socket_path, capsys, monkeypatch):
    monkeypatch.setattr(doctor, "SERVICE_CONFIG", tmp_path / "none.toml")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    create_store(tmp_path / "store")

    def run_doctor(*flags):
        """Returns the exit status, and the checks that are not ok."""
        status = main(
            ["doctor", *DEMO, f"--store={tmp_path / 'store'}", f"--socket={socket_path}", "--json", *flags]
        )
        checks = json.loads(capsys.readouterr().out)["checks"]
        assert all((check["state"] == "ok") == (check["fix"] is None) for check in checks)
        return status, {c["check"]: "{state}: {detail}: {fix}".format_map(c) for c in checks if c["fix"]}

    return run_doctor


def test_doctor_passes_a_working_board(fake_npu, root, run_doctor):
    assert run_doctor() == (0, {})


def test_doctor_needs_only_one_back_end_unless_the_other_is_requested(fake_npu, root, run_doctor):
    fake_npu.tensor_format = 1
    status, faults = run_doctor()
    assert status == 0
    assert list(faults) == ["npu-resident"]
    assert run_doctor("--backend", "npu-resident")[0] == 1


def test_doctor_gives_a_fix_for_each_fault(root, run_doctor, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    status, faults = run_doctor("--source", "/dev/video99")
    assert status == 1
    assert list(faults) == ["permissions", "runtime", "camera", "store"]
    assert "may not use" in faults["permissions"]
    assert "mlvcd setup" in faults["runtime"]
    assert "v4l2-ctl --list-devices" in faults["camera"]
    assert "chown -R" in faults["store"]
    assert "mlvcd init" in run_doctor("--store", str(tmp_path / "card"))[1]["store"]
    assert not (tmp_path / "card").exists()
    drivers = root / "sys/bus/platform/drivers"
    (drivers / "RKNPU").rename(drivers / "rocket")
    assert run_doctor()[1]["driver"].startswith("failed: the mainline driver")


def test_doctor_warns_of_an_old_runtime(fake_npu, root, run_doctor, fake_librknnrt, tmp_path, monkeypatch):
    (tmp_path / "old.so").write_bytes(
        fake_librknnrt.read_bytes().replace(b"version: 2.5.0", b"version: 1.6.0")
    )
    monkeypatch.setenv("MLVCD_LIBRKNNRT", str(tmp_path / "old.so"))
    _, faults = run_doctor()
    assert list(faults) == ["runtime"]
    assert "old.so, version 1.6.0, is older than the compiler's 2.5.0: run `mlvcd setup`" in faults["runtime"]


def test_doctor_names_the_build_that_is_missing(fake_npu, root, run_doctor):
    status, faults = run_doctor("--size", "320x240")
    assert status == 1
    assert faults["build"].endswith("run: mlvcd model compile dash --size 320x240 --bands 1")


def test_doctor_does_not_fail_a_machine_for_having_no_npu(run_doctor, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    status, faults = run_doctor()
    assert status == 0
    assert list(faults) == ["driver", "runtime"]
    assert run_doctor("--backend", "npu")[0] == 1


def test_the_runtime_log_stays_out_of_piped_video(fake_npu, recorded, tmp_path):
    (tmp_path / "a.mlvc").write_bytes(recorded)
    result = subprocess.run(
        [*MLVCD_COMMAND, "decode", tmp_path / "a.mlvc", "-", "--backend", "npu"], capture_output=True
    )
    assert result.returncode == 0
    assert result.stderr == b"I RKNN: started\n"
    assert result.stdout.startswith(b"YUV4MPEG2")
    assert b"RKNN" not in result.stdout
