"""The worker process of `npu-lite`, when it dies, hangs or is missing."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from mlvcd import Writer
from mlvcd.errors import BackendError
from mlvcd.inference.backends import open_backend
from mlvcd.inference.npu import lite
from support.common import SIZE, is_same_picture, read_records, wait_until, write_mlvc
from support.fake_npu import crash_process, decode_pictures


def list_worker_pids():
    """Of this process's live children."""
    children = "".join(path.read_text() for path in Path("/proc/self/task").glob("*/children")).split()
    return {int(pid) for pid in children if b"lite_worker.py" in Path(f"/proc/{pid}/cmdline").read_bytes()}


def kill_worker(fake_npu):
    os.kill(*list_worker_pids(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("inject_fault", "cause"),
    [
        (kill_worker, "the NPU's worker process ended: Killed"),
        (
            lambda fake_npu: fake_npu.inject_fault_once(crash_process),
            "the NPU's worker process ended: Aborted",
        ),
        (
            lambda fake_npu: fake_npu.inject_fault_once(fake_npu.hang_job),
            "the NPU's worker process timed out after 2 s",
        ),
    ],
    ids=["killed", "crashed", "hung"],
)
def test_a_failed_worker_costs_one_keyframe_and_one_restart(
    fake_npu, caplog, monkeypatch, tmp_path, pictures, inject_fault, cause
):
    monkeypatch.setattr(lite, "JOB_TIMEOUT_SECONDS", 2)
    with Writer(tmp_path / "expected.mlvc", SIZE, backend="npu-resident", gop=0) as writer:
        for index, picture in enumerate(pictures[:8]):
            writer.write(picture, keyframe=index == 4)
    with Writer(tmp_path / "actual.mlvc", SIZE, backend="npu-lite", gop=0) as writer:
        (first_pid,) = list_worker_pids()
        for index, picture in enumerate(pictures[:8]):
            if index == 4:
                inject_fault(fake_npu)
            writer.write(picture)
        (second_pid,) = list_worker_pids()
    assert second_pid != first_pid
    assert cause in caplog.text
    assert [record.number for record in read_records(tmp_path / "actual.mlvc") if record.is_keyframe] == [
        0,
        4,
    ]
    actual, expected = (decode_pictures(tmp_path / name) for name in ("actual.mlvc", "expected.mlvc"))
    assert all(map(is_same_picture, actual, expected, strict=True))


def test_closing_a_writer_releases_its_worker_and_shared_memory(fake_npu, tmp_path, pictures):
    write_mlvc(tmp_path / "a.mlvc", pictures[:2], backend="npu-lite")
    assert not list_worker_pids()
    links = [path.resolve() for path in Path("/proc/self/fd").iterdir()]
    assert not [link for link in links if link.is_relative_to(lite.SHARED_MEMORY_DIRECTORY)]


def test_workers_end_when_the_recorder_is_killed(fake_npu, start_daemon):
    daemon = start_daemon("--source", "demo", "--size", str(SIZE), "--backend", "npu-lite")
    daemon.wait_for_frames(2)
    assert fake_npu.contexts
    daemon.process.kill()
    wait_until(lambda: not fake_npu.contexts)


def test_a_missing_environment_names_the_command_that_installs_it(fake_npu, model):
    shutil.rmtree(fake_npu.cache / "lite")
    with pytest.raises(BackendError, match="rknn-toolkit-lite2 is not installed; run: mlvcd setup"):
        open_backend(model, "encoder", SIZE, "npu-lite")
