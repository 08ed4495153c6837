"""Writes and syncs segments, and reports frame sizes to the inference stage."""

import queue
from dataclasses import replace

from mlvcd.codec.gop import KEYFRAME
from mlvcd.errors import StoreError
from mlvcd.service.pipeline.context import (
    BACKLOG_BYTES_PER_FRAME,
    AnalyzedFrame,
    EndOfStream,
    PipelineContext,
)
from mlvcd.service.stall_detector import StallDetector
from mlvcd.store.segments.writer import CodedFrame, SegmentWriter


class WriteStage:
    """Owns the segment writer."""

    def __init__(self, context: PipelineContext, writer: SegmentWriter) -> None:
        self.stall_detector = StallDetector()
        self._context, self._writer = context, writer

    def run(self) -> None:
        try:
            end = self._write_frames()
            with self.stall_detector.watch_call():
                self._writer.write_drops(end.trailing_drops)
                self._writer.close("failed" if self._context.error else "stopped")
        except (OSError, StoreError) as error:
            raise self._writer.store.set_fault(error) from None
        finally:
            self._writer.abort_segment()

    def end_stream(self) -> None:
        self._context.stop_event.set()

    def _write_frames(self) -> EndOfStream:
        while True:
            with self.stall_detector.watch_call():
                seconds_to_sync = self._writer.sync_if_due()
            try:
                item = self._context.packed.get(timeout=seconds_to_sync)
            except queue.Empty:
                continue
            if isinstance(item, EndOfStream):
                return item
            with self.stall_detector.watch_call(), self._context.stats.time_stage("write"):
                self._write_frame(*item)

    def _write_frame(self, frame: AnalyzedFrame, coded: CodedFrame) -> None:
        context, stats, writer, config = self._context, self._context.stats, self._writer, frame.config
        if frame.opens_segment:
            gop = replace(writer.header_template.gop, length=config.gop)
            writer.header_template = replace(
                writer.header_template, q=config.q, gop=gop, bitrate=config.bitrate
            )
        number = writer.write(coded, is_forced=frame.keyframe_future is not None)
        context.written_bytes += len(coded.payload) + BACKLOG_BYTES_PER_FRAME
        context.size_reports.put((frame.decision, coded.q, len(coded.payload), stats.writer.byte_count))
        stats.q = stats.q if coded.flags & KEYFRAME else frame.decision.q
        stats.keyframe_count += coded.flags & KEYFRAME
        stats.coded_count += 1
        if frame.keyframe_future and stats.writer.path:
            frame.keyframe_future.set_result((stats.writer.path.name, number))
