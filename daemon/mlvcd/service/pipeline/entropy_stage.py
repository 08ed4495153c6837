"""Entropy-codes each frame's symbols, and passes them to the motion detector."""

from mlvcd.inference.frame_encoder import FrameEncoder
from mlvcd.service.pipeline.context import (
    BACKLOG_BYTES_PER_FRAME,
    BLOCK_BUFFER_COUNT,
    EndOfStream,
    FrameObserver,
    PipelineContext,
)
from mlvcd.store.segments.writer import CodedFrame

SYMBOL_BUFFER_COUNT = 2


class EntropyStage:
    """Owns the payload coder."""

    def __init__(self, context: PipelineContext, encoder: FrameEncoder, observer: FrameObserver) -> None:
        self._context, self._observer = context, observer
        self._encoder, self._start_barrier = encoder.encoder, encoder.start_barrier
        self._end = EndOfStream(0)
        self._allocate_symbols(SYMBOL_BUFFER_COUNT)

    def _allocate_symbols(self, buffer_count: int) -> None:
        for _ in range(buffer_count):
            self._context.free_symbols.put(self._encoder.payload.create_symbols())

    def run(self) -> None:
        context = self._context
        while not isinstance(frame := context.analyzed.get(), EndOfStream):
            output = frame.output
            self._start_barrier.wait()
            with context.stats.time_stage("entropy"):
                payload = self._encoder.pack(output)
            context.packed_bytes += len(payload) + BACKLOG_BYTES_PER_FRAME
            fps = frame.fps if frame.opens_segment else None
            coded = CodedFrame(frame.drops_before, fps, frame.monotonic, output.q, output.flags, payload)
            context.packed.put((frame, coded))
            self._observer.observe_frame(output, frame.monotonic, frame.fps)
            context.free_symbols.put(output.symbols)
        self._end = frame

    def end_stream(self) -> None:
        self._context.packed.put(self._end)
        self._allocate_symbols(BLOCK_BUFFER_COUNT)  # after a failure here, inference must not block
