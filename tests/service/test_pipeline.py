"""The pipeline, with frames injected one at a time so that every count is exact."""

import errno
import os
import threading
from fractions import Fraction

import pytest

from mlvcd import Reader
from mlvcd.capture.source import CapturedFrame
from mlvcd.codec.container import Header
from mlvcd.codec.gop import Gop
from mlvcd.config.settings import CodecConfig
from mlvcd.errors import BackendError, CaptureError, StoreError
from mlvcd.inference.backends import open_backend
from mlvcd.inference.frame_encoder import FrameEncoder
from mlvcd.service.pipeline import capture_stage
from mlvcd.service.pipeline.context import BLOCK_BUFFER_COUNT
from mlvcd.service.pipeline.pipeline import Pipeline
from mlvcd.service.pipeline.stats import CameraStats
from mlvcd.store.layout import create_store
from mlvcd.store.segments.writer import SegmentWriter
from mlvcd.store.store import Store
from support.common import SIZE, wait_until
from support.doubles import FakeFrameObserver, FakeSource, FaultyNetwork
from support.frame_matching import assert_matches_source
from support.simulated import DEVICE_KEY


class PipelineHarness:
    def __init__(self, root, model, pictures, seconds, gop):
        create_store(root)
        self.store, self.pictures = Store(root, ["cam0"], DEVICE_KEY), pictures
        self.source, self.stats, self.observer = FakeSource(SIZE), CameraStats("cam0"), FakeFrameObserver()
        frame_encoder = FrameEncoder(open_backend(model, "encoder", SIZE, "cpu"), gop)
        self.network = frame_encoder.encoder.network = FaultyNetwork(frame_encoder.encoder.network)
        writer = SegmentWriter(self.store, Header(self.source.video, model.id, 30, gop, 0), self.stats.writer)
        self.frame_encoder = frame_encoder
        self.config = CodecConfig(segment_seconds=seconds, gop=gop.length)
        self.pipeline = Pipeline(
            self.source, frame_encoder, lambda: self.config, writer, self.stats, self.observer
        )
        self.thread = threading.Thread(target=self.pipeline.run)
        self.thread.start()

    def push_frames(self, *indices):
        for index in indices:
            self.source.push(index, self.pictures[index % 30])

    def record_frames(self, *indices):
        """Push each frame, and wait until it has been written."""
        for index in indices:
            coded_count = self.stats.coded_count
            self.push_frames(index)
            self.wait_for_coded_count(coded_count + 1)

    def wait_for_coded_count(self, count):
        wait_until(lambda: self.stats.coded_count >= count)

    def finish_recording(self, check_pictures=True):
        """Each segment's frames as a string: K for a keyframe, p for a predicted frame, - for a drop."""
        self.pipeline.stop()
        self.thread.join()
        patterns, index = [], 0
        for path in sorted(self.store.root.glob("cam0/*.mlvc")):
            with Reader(path) as reader:
                frames = list(reader)
            patterns.append("".join({"key": "K", "predicted": "p", "dropped": "-"}[f.kind] for f in frames))
            for frame in frames:
                if check_pictures and frame.kind != "dropped":
                    assert_matches_source(frame.picture, self.pictures, (index + frame.number) % 30, 31)
            index += len(frames)
        return patterns


@pytest.fixture
def start_pipeline(tmp_path, model, pictures):
    harnesses = []

    def start_pipeline(seconds=60, gop=0):
        harnesses.append(PipelineHarness(tmp_path, model, pictures, seconds, Gop(gop)))
        return harnesses[0]

    yield start_pipeline
    harnesses[0].pipeline.stop()
    harnesses[0].thread.join()
    harnesses[0].store.close()


@pytest.fixture
def stall_next_sync(monkeypatch):
    """A function that blocks the next fsync, and returns the event that releases it."""
    stalled, resume, fsync = threading.Event(), threading.Event(), os.fsync

    def blocking_fsync(descriptor):
        stalled.set()
        assert resume.wait(60)
        fsync(descriptor)

    def stall_sync(harness, index):
        monkeypatch.setattr(os, "fsync", blocking_fsync)
        harness.push_frames(index)
        assert stalled.wait(60)
        return resume

    yield stall_sync
    resume.set()


def test_segments_rotate_on_a_keyframe_and_decode_independently(start_pipeline):
    harness = start_pipeline(seconds=0.2, gop=4)
    harness.record_frames(*range(15))
    assert harness.finish_recording() == ["KpppKp", "KpppKp", "Kpp"]


def test_frames_missed_at_a_boundary_end_the_old_segment(start_pipeline):
    harness = start_pipeline(seconds=0.2)
    harness.record_frames(0, 1, 3, 8, 9)
    assert harness.finish_recording() == ["Kp-p----", "Kp"]
    assert harness.stats.drops == {"encoder": 0, "disk": 0, "camera": 5, "network": 0, "bitrate": 0}


def test_only_the_inference_thread_reports_sizes_to_the_rate_controller(start_pipeline, monkeypatch):
    harness, thread_names = start_pipeline(), []

    def record_thread_name(*_):
        thread_names.append(threading.current_thread().name)

    monkeypatch.setattr(harness.frame_encoder, "report_size", record_thread_name)
    harness.record_frames(0, 1, 2)
    assert thread_names == ["inference", "inference"]


def test_an_entropy_stage_failure_ends_every_thread(start_pipeline):
    def raise_error(*_):
        raise RuntimeError("injected")

    harness = start_pipeline()
    harness.frame_encoder.start_barrier.wait = raise_error
    harness.network.gate = threading.Event()
    harness.push_frames(0, 1, 2, 3)
    harness.network.gate.set()
    harness.thread.join(60)
    assert not harness.thread.is_alive()
    assert str(harness.pipeline.error) == "injected"


def test_a_long_capture_gap_starts_a_new_segment(start_pipeline):
    harness = start_pipeline(seconds=3600)
    harness.record_frames(0, 1, 30 * 600, 30 * 600 + 1)
    assert harness.finish_recording(check_pictures=False) == ["Kp", "Kp"]


def test_a_forced_keyframe_is_the_next_coded_frame_and_reports_its_position(start_pipeline):
    harness = start_pipeline(seconds=0.2)
    harness.record_frames(*range(7))
    requests = [harness.stats.keyframe_request.submit() for _ in range(3)]
    harness.record_frames(9, 10)
    assert [request.result(60) for request in requests] == [("00000002.mlvc", 3)] * 3
    assert harness.finish_recording() == ["Kppppp", "K--Kp"]


def test_slow_inference_drops_frames_before_encoding_and_preserves_timestamps(start_pipeline):
    harness = start_pipeline()
    harness.network.gate = threading.Event()
    harness.push_frames(*range(10))
    harness.network.gate.set()
    harness.wait_for_coded_count(BLOCK_BUFFER_COUNT)
    harness.record_frames(10)
    harness.network.gate.clear()
    harness.push_frames(*range(11, 18))
    harness.pipeline.stop()
    harness.network.gate.set()
    assert harness.finish_recording() == ["Kppp------ppppp---"]
    assert harness.stats.drops["encoder"] == 9


def test_a_frame_is_dropped_when_the_queue_delay_exceeds_the_limit(start_pipeline):
    harness = start_pipeline()
    harness.network.gate = threading.Event()
    harness.push_frames(0, 1, 10)
    harness.network.gate.set()
    assert harness.finish_recording() == ["Kp---------"]


def test_a_frame_rate_change_starts_a_segment_and_subsamples_the_source(start_pipeline):
    harness = start_pipeline()
    harness.record_frames(0, 1)
    harness.observer.rate = Fraction(5)
    for index in range(2, 20):
        (harness.record_frames if index % 6 == 2 else harness.push_frames)(index)
    harness.observer.rate = None
    harness.record_frames(20, 21)
    assert harness.finish_recording(check_pictures=False) == ["Kp", "Kpp", "Kp"]
    with Reader(harness.store.root / "cam0" / "00000002.mlvc") as reader:
        assert reader.fps == 5
        for frame, index in zip(reader, (2, 8, 14), strict=True):
            assert_matches_source(frame.picture, harness.pictures, index, 31)


def test_a_camera_that_sends_only_corrupt_pictures_is_a_fault(start_pipeline):
    harness = start_pipeline()
    harness.record_frames(0)
    for index in range(1, 30):
        harness.source.push(index, None)
    harness.source._queue.put(CapturedFrame(1001, lambda: None))
    harness.thread.join()
    assert str(harness.pipeline.error) == "a test source sent 30 corrupt frames in a row"


def test_a_slow_sync_loses_no_frame(start_pipeline, stall_next_sync):
    harness = start_pipeline(seconds=0.2)
    resume = stall_next_sync(harness, 0)
    for index in range(1, 14):
        harness.push_frames(index)
        wait_until(lambda: harness.pipeline._context.free_blocks.qsize() == BLOCK_BUFFER_COUNT)
    resume.set()
    assert harness.finish_recording() == ["Kppppp", "Kppppp", "Kp"]


def test_a_stalled_disk_bounds_the_backlog_and_recording_resumes(
    start_pipeline, stall_next_sync, monkeypatch
):
    monkeypatch.setattr(capture_stage, "MAX_BACKLOG_BYTES", 5000)
    harness = start_pipeline()
    resume = stall_next_sync(harness, 0)
    for index in range(1, 25):
        harness.push_frames(index)
        wait_until(lambda: harness.pipeline._context.free_blocks.qsize() == BLOCK_BUFFER_COUNT)
    dropped = harness.stats.drops["disk"]
    assert 16 <= dropped < 24
    resume.set()
    harness.wait_for_coded_count(25 - dropped)
    harness.record_frames(25)
    assert harness.finish_recording() == ["K" + "p" * (24 - dropped) + "-" * dropped + "p"]


def test_a_corrupt_picture_and_a_failed_inference_each_drop_one_frame(start_pipeline):
    harness = start_pipeline(gop=6)
    harness.record_frames(0)
    harness.source.push(1, None)
    harness.record_frames(2)
    request = harness.stats.keyframe_request.submit()
    harness.network.failures = 1
    harness.push_frames(3)
    harness.record_frames(*range(4, 11))
    assert request.result(60) == ("00000001.mlvc", 4)
    assert harness.finish_recording() == ["K-p-KpppppK"]
    assert harness.stats.drops == {"encoder": 0, "disk": 0, "camera": 1, "network": 1, "bitrate": 0}


def test_consecutive_inference_failures_stop_the_recording(start_pipeline):
    harness = start_pipeline()
    harness.record_frames(0)
    harness.network.failures = 99
    for index in range(1, 6):
        harness.push_frames(index)
        wait_until(lambda index=index: harness.stats.drops["network"] == index)
    harness.thread.join()
    assert isinstance(harness.pipeline.error, BackendError)
    assert harness.finish_recording() == ["K-----"]


def test_queued_frames_are_written_when_the_camera_fails(start_pipeline):
    harness = start_pipeline()
    harness.network.gate = threading.Event()
    harness.push_frames(0, 1, 2)
    harness.source.fail(CaptureError("unplugged"))
    wait_until(lambda: harness.pipeline.error)
    harness.network.gate.set()
    assert harness.finish_recording() == ["Kpp"]
    assert str(harness.pipeline.error) == "unplugged"


def test_a_failed_write_stops_the_recording_and_names_the_file(start_pipeline, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    harness = start_pipeline()
    harness.record_frames(0, 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", raise_disk_full)
        harness.push_frames(2)
        harness.thread.join()
    assert isinstance(harness.pipeline.error, StoreError)
    assert str(harness.pipeline.error).endswith("00000001.mlvc: No space left on device")
    assert harness.finish_recording() == ["Kp"]
