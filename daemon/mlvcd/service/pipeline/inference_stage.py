"""Decides segment boundaries, frame types and q, and runs the encoder network."""

import logging
from collections.abc import Callable
from dataclasses import replace
from math import ceil

from mlvcd.capture.frame_grid import FrameGrid
from mlvcd.codec.encoder import FrameSymbols
from mlvcd.codec.rate_control import QualityDecision, RateTarget, compute_max_bitrate
from mlvcd.config.settings import CodecConfig
from mlvcd.errors import BackendError
from mlvcd.inference.frame_encoder import FrameEncoder
from mlvcd.service.pipeline.context import AnalyzedFrame, EndOfStream, PipelineContext, QueuedFrame
from mlvcd.service.pipeline.requests import KeyframeFuture
from mlvcd.store.segments.writer import SegmentRotation

log = logging.getLogger(__name__)

MAX_CONSECUTIVE_FAILURES = 5


class InferenceStage:
    """Owns the encoder state and the rate controller. `grid` has the source's full frame rate."""

    def __init__(
        self,
        context: PipelineContext,
        encoder: FrameEncoder,
        get_config: Callable[[], CodecConfig],
        grid: FrameGrid,
    ) -> None:
        self._context, self._frame_encoder, self._get_config = context, encoder, get_config
        self._source_fps = float(grid.fps)
        self._applied: tuple[CodecConfig, FrameGrid] | None = None
        self._failure_count = 0
        self._start_grid(grid)

    def _start_grid(self, grid: FrameGrid) -> None:
        self._grid = grid
        self._rotation = SegmentRotation(self._get_config().segment_seconds, grid.fps)
        self._next_index = 0  # follows the last encoded frame
        self._encoder_index = 0  # the encoder's GOP position, which also counts skipped frames

    def run(self) -> None:
        context, encoder, stats = self._context, self._frame_encoder.encoder, self._context.stats
        future: KeyframeFuture | None = None
        while frame := context.captured.get():
            grid, index = frame.grid, frame.grid_index
            if grid is not self._grid:
                self._start_grid(grid)
            missed_count = index - self._next_index
            opens_segment = self._rotation.is_due(index, missed_count, stats.writer.byte_count)
            future = future or stats.keyframe_request.take_future()
            if opens_segment or future:
                encoder.force_keyframe()
            encoder.skip_frames(index - self._encoder_index)
            self._encoder_index = index
            while not context.size_reports.empty():
                self._frame_encoder.report_size(*context.size_reports.get())
            config, seconds = self._apply_config(), grid.get_timestamp(index)
            if result := self._encode_frame(frame, seconds):
                drops = self._count_drops(missed_count)
                context.analyzed.put(
                    AnalyzedFrame(seconds, grid.fps, drops, opens_segment, config, *result, future)
                )
                if opens_segment:
                    self._rotation.start_segment(index, stats.writer.byte_count)
                self._next_index = self._encoder_index = index + 1
                future, self._failure_count = None, 0

    def end_stream(self) -> None:
        self._context.analyzed.put(EndOfStream(self._count_drops(self._grid.slot_count - self._next_index)))

    def _count_drops(self, missed_count: int) -> int:
        return missed_count if self._rotation.can_fill_gap(missed_count) else 0

    def _apply_config(self) -> CodecConfig:
        config = self._get_config()
        if self._applied != (config, self._grid):
            self._applied, fps = (config, self._grid), float(self._grid.fps)
            controller, scheduler = self._frame_encoder.rate_controller, self._frame_encoder.encoder.scheduler
            max_bitrate = 0 if config.bitrate else config.max_bitrate
            if max_bitrate is None:
                max_bitrate = compute_max_bitrate(controller.curves, config.q, controller.pixels, fps)
            self._context.stats.max_bitrate = max_bitrate
            # Parking mode exists to save space, so the bit rate scales with its frame rate.
            controller.set_target(
                RateTarget(config.q, ceil(config.bitrate * fps / self._source_fps), max_bitrate), fps
            )
            scheduler.gop = replace(scheduler.gop, length=config.gop)
        return config

    def _encode_frame(
        self, frame: QueuedFrame, seconds: float
    ) -> tuple[QualityDecision, FrameSymbols] | None:
        """Releases the frame's blocks. Returns None if the frame is dropped."""
        context, stats = self._context, self._context.stats
        symbols = context.free_symbols.get()
        try:
            with stats.time_stage("network"):
                if result := self._frame_encoder.encode_frame(frame.blocks, seconds, symbols):
                    return result
            stats.drops["bitrate"] += 1
        except BackendError as error:
            stats.drops["network"] += 1
            self._failure_count += 1
            if self._failure_count == MAX_CONSECUTIVE_FAILURES:
                raise
            log.warning("%s", error)
        finally:
            context.free_blocks.put(frame.blocks)
        context.free_symbols.put(symbols)
        return None
