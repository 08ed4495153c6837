"""The encoder loop, for every model and back end."""

from typing import final

from mlvcd.codec.adaptive_quantization import AdaptiveQuantizer
from mlvcd.codec.gop import KEYFRAME, Gop, GopScheduler
from mlvcd.codec.network import EncoderNetwork
from mlvcd.codec.payload import PayloadCoder, Symbols
from mlvcd.codec.references import QualityOffsets, ReferenceBuffer
from mlvcd.codec.scene_analysis import SceneAnalyzer
from mlvcd.errors import BackendError
from mlvcd.media.picture import Pixels


@final
class FrameSymbols:
    """The network's output for one frame, before entropy coding."""

    def __init__(self, flags: int, q: int, requested_q: int, symbols: Symbols) -> None:
        self.flags = flags
        self.q = q  # as stored in the record
        self.requested_q = requested_q  # before adaptive quantization
        self.symbols = symbols

    @property
    def is_keyframe(self) -> bool:
        return bool(self.flags & KEYFRAME)


@final
class Encoder:
    """`analyze_frame` and `pack` share no state, so two threads can run them on consecutive frames."""

    def __init__(
        self,
        network: EncoderNetwork,
        payload: PayloadCoder,
        offsets: QualityOffsets,
        quantizer: AdaptiveQuantizer,
        gop: Gop,
    ) -> None:
        self.network = network
        self.payload = payload
        self.quantizer = quantizer
        self.scene = SceneAnalyzer()
        self.references = ReferenceBuffer(offsets)
        self.scheduler = GopScheduler(gop)

    @property
    def keyframe_boost(self) -> int:
        """The maximum q offset that a keyframe would get now."""
        return self.quantizer.compute_boost(self.scene, self.scheduler.gop.length)

    def force_keyframe(self) -> None:
        self.scheduler.is_keyframe_requested = True

    def skip_frames(self, count: int) -> None:
        """Advance the GOP position by `count` frames that become drop records."""
        self.scheduler.skip_frames(count)

    def analyze_frame(self, blocks: Pixels, q: int, symbols: Symbols) -> FrameSymbols:
        """Run the network into `symbols`. A failure may corrupt any slot, so it forces a keyframe."""
        flags = self.scheduler.get_next_flags()
        is_keyframe = bool(flags & KEYFRAME)
        boost = self.keyframe_boost if is_keyframe else 0
        shift = self.references.get_q_shift(flags)
        record_q = self.quantizer.adapt_q(self.scene, q, boost, shift, is_keyframe)
        request = self.references.create_request(flags, record_q)
        try:
            self.network.encode(request, blocks, symbols)
        except BackendError:
            self.force_keyframe()
            raise
        self.references.commit(flags, request)
        self.scheduler.commit_frame(flags)
        self.scene.observe_frame(blocks)
        return FrameSymbols(flags, record_q, q, symbols)

    def pack(self, frame: FrameSymbols) -> bytes:
        return self.payload.pack(frame.symbols, frame.flags, frame.q)
