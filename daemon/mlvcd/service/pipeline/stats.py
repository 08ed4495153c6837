"""One camera's counters since the daemon started. They outlive each pipeline."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from mlvcd.service.pipeline.frame_limiter import FrameLimiter
from mlvcd.service.pipeline.requests import PendingRequest, SnapshotRequest
from mlvcd.store.segments.writer import WriterStats

DROP_CAUSES = {
    "encoder": "encoding cannot keep up; lower the size or the frame rate",
    "disk": "the disk cannot keep up",
    "camera": "the source skipped them or sent them corrupt",
    "network": "inference failed",
    "bitrate": "the bit rate is too low for the scene, even at q 0",
}
STAGES = ("capture", "network", "entropy", "write")


class CameraStats:
    """Each counter has one writing thread, so any thread may read it."""

    def __init__(self, camera: str) -> None:
        self.writer = WriterStats(camera)
        self.limiter = FrameLimiter()
        self.drops = dict.fromkeys(DROP_CAUSES, 0)
        self.stage_seconds = dict.fromkeys(STAGES, 0.0)
        self.coded_count = self.keyframe_count = self.fault_count = self.max_bitrate = 0
        self.q: int | None = None  # of the last P frame
        self.keyframe_request: PendingRequest[tuple[str, int]] = PendingRequest()
        self.snapshot_request = SnapshotRequest()

    @contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.stage_seconds[stage] += time.perf_counter() - start
