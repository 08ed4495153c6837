"""Reads the source, assigns grid indices, and queues or drops each frame."""

from collections import deque

from mlvcd.capture.frame_grid import FrameGrid
from mlvcd.capture.source import CapturedFrame, FrameSource
from mlvcd.codec.blocks import BlockSplitter, create_blocks
from mlvcd.errors import CaptureError
from mlvcd.service.pipeline.context import BLOCK_BUFFER_COUNT, FrameObserver, PipelineContext, QueuedFrame

MAX_QUEUE_SECONDS = 0.2  # of waiting for inference, because a power cut loses the queued frames
MAX_BACKLOG_BYTES = 16_000_000
MAX_CONSECUTIVE_CORRUPT = 30


class CaptureStage:
    def __init__(self, context: PipelineContext, source: FrameSource, observer: FrameObserver) -> None:
        self.grid = FrameGrid(source.video.fps)  # replaced at each change of frame rate
        self._context, self._source, self._observer = context, source, observer
        self._splitter = BlockSplitter(source.video.size)
        self._queued_times: deque[float] = deque(maxlen=BLOCK_BUFFER_COUNT)
        self._corrupt_count = 0
        for _ in range(BLOCK_BUFFER_COUNT):
            context.free_blocks.put(create_blocks(source.video.size))

    def run(self) -> None:
        source, stats = self._source, self._context.stats
        for capture in source.stream_frames(self._context.stop_event):
            if (fps := self._observer.get_frame_rate(source.video.fps)) != self.grid.fps:
                self.grid = FrameGrid(fps, source.video.fps)
            expected_index = self.grid.slot_count
            index = self.grid.assign_index(capture.timestamp)
            if index is not None:
                stats.drops["camera"] += index - expected_index
                with stats.time_stage("capture"):
                    if drop_cause := self._queue_frame(index, capture):
                        stats.drops[drop_cause] += 1
            if stats.snapshot_request.future and (picture := capture.get_picture()):
                stats.snapshot_request.deliver_picture(picture, source.video)
            if self._corrupt_count >= MAX_CONSECUTIVE_CORRUPT and source.is_device:
                raise CaptureError(f"{source.description} sent {self._corrupt_count} corrupt frames in a row")

    def end_stream(self) -> None:
        self._context.captured.put(None)

    def _queue_frame(self, index: int, capture: CapturedFrame) -> str | None:
        """Returns the drop cause, or None if the frame was queued."""
        context, limiter = self._context, self._context.stats.limiter
        if context.packed_bytes - context.written_bytes > MAX_BACKLOG_BYTES:
            return "disk"
        if not limiter.admit_frame():
            return "encoder"
        free_count = context.free_blocks.qsize()
        waiting_count = BLOCK_BUFFER_COUNT - free_count - 1  # excludes the frame that is in inference
        if not free_count or (
            waiting_count > 0 and capture.timestamp - self._queued_times[-waiting_count] > MAX_QUEUE_SECONDS
        ):
            limiter.overrun_count += 1
            return "encoder"
        picture = capture.get_picture()
        self._corrupt_count = 0 if picture else self._corrupt_count + 1
        if picture is None:
            return "camera"
        blocks = context.free_blocks.get()
        self._splitter.split_picture(picture, blocks)
        self._queued_times.append(capture.timestamp)
        context.captured.put(QueuedFrame(self.grid, index, blocks))
        return None
