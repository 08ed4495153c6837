"""The queues between the stages, and their messages."""

import threading
from fractions import Fraction
from queue import SimpleQueue
from typing import NamedTuple, Protocol

from mlvcd.capture.frame_grid import FrameGrid
from mlvcd.codec.encoder import FrameSymbols
from mlvcd.codec.payload import Symbols
from mlvcd.codec.rate_control import QualityDecision
from mlvcd.config.settings import CodecConfig
from mlvcd.media.picture import Pixels
from mlvcd.service.pipeline.requests import KeyframeFuture
from mlvcd.service.pipeline.stats import CameraStats
from mlvcd.store.segments.writer import CodedFrame

BLOCK_BUFFER_COUNT = 4  # absorbs a slow frame, yet keeps the latency of a forced keyframe low
BACKLOG_BYTES_PER_FRAME = 1000  # added to the payload size, so that the number of tiny frames is bounded too


class FrameObserver(Protocol):
    def get_frame_rate(self, source_fps: Fraction, /) -> Fraction:
        """Return the frame rate to record at. The capture thread calls this for each frame."""

    def observe_frame(self, analysis: FrameSymbols, monotonic: float, fps: Fraction, /) -> None:
        """The entropy thread calls this for each encoded frame."""


class QueuedFrame(NamedTuple):
    grid: FrameGrid
    grid_index: int
    blocks: Pixels


class AnalyzedFrame(NamedTuple):
    monotonic: float
    fps: Fraction
    drops_before: int
    opens_segment: bool
    config: CodecConfig
    decision: QualityDecision
    output: FrameSymbols
    keyframe_future: KeyframeFuture | None


class EndOfStream(NamedTuple):
    trailing_drops: int


class PipelineContext:
    """Everything that the stages share. The buffer pools and the backlog limit bound the queues."""

    def __init__(self, stats: CameraStats) -> None:
        self.stats = stats
        self.stop_event = threading.Event()
        self.error: BaseException | None = None  # the first error of any stage
        self.captured: SimpleQueue[QueuedFrame | None] = SimpleQueue()
        self.analyzed: SimpleQueue[AnalyzedFrame | EndOfStream] = SimpleQueue()
        self.packed: SimpleQueue[tuple[AnalyzedFrame, CodedFrame] | EndOfStream] = SimpleQueue()
        self.size_reports: SimpleQueue[tuple[QualityDecision, int, int, int]] = (
            SimpleQueue()
        )  # for `report_size`
        self.free_blocks: SimpleQueue[Pixels] = SimpleQueue()
        self.free_symbols: SimpleQueue[Symbols] = SimpleQueue()
        self.packed_bytes = 0  # written by the entropy thread only
        self.written_bytes = 0  # written by the write thread only
