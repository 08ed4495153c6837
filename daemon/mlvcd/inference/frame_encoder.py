"""The rate-controlled encode step that `Writer` and the recording pipeline share."""

import logging

from mlvcd.codec.encoder import FrameSymbols
from mlvcd.codec.gop import Gop
from mlvcd.codec.payload import Symbols
from mlvcd.codec.rate_control import QualityDecision
from mlvcd.errors import BackendError
from mlvcd.inference.backends import Backend, create_encoder, create_rate_controller
from mlvcd.media.picture import Pixels

log = logging.getLogger(__name__)


class FrameEncoder:
    """One thread calls the methods. `encoder.pack` is independent of them and may run in a second thread."""

    def __init__(self, backend: Backend, gop: Gop, q_shift: bool = True, initial_bytes: int = 0) -> None:
        self.encoder, self.rate_controller = (
            create_encoder(backend, gop, q_shift),
            create_rate_controller(backend),
        )
        self.start_barrier = backend.network.start_barrier
        self._reported_bytes = initial_bytes

    def encode_frame(
        self, blocks: Pixels, seconds: float, symbols: Symbols, retry: bool = False
    ) -> tuple[QualityDecision, FrameSymbols] | None:
        """Choose q and run the network into `symbols`. Returns None if rate control drops the frame."""
        encoder = self.encoder
        decision = self.rate_controller.choose_quality(
            seconds, encoder.scheduler.get_next_flags(), encoder.keyframe_boost
        )
        if decision is None:
            return None
        try:
            return decision, encoder.analyze_frame(blocks, decision.q, symbols)
        except BackendError as error:
            if not retry:
                raise
            log.warning("%s; encoding the frame at %.3f s again, as a keyframe", error, seconds)
            return decision, encoder.analyze_frame(blocks, decision.q, symbols)

    def report_size(self, decision: QualityDecision, q: int, payload_bytes: int, total_bytes: int) -> None:
        """`total_bytes` is the size of all output up to and including this frame."""
        self.rate_controller.report_size(decision, q, payload_bytes, total_bytes - self._reported_bytes)
        self._reported_bytes = total_bytes
