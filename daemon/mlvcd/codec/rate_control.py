"""Rate control for a recorder, which is limited by storage capacity rather than by link bandwidth.

The bucket therefore holds many seconds, q changes slowly, and a keyframe's q follows that of the P frames.
"""

from collections import deque
from dataclasses import replace
from typing import Final, NamedTuple, final

from mlvcd.codec.container import RECORD_BYTES
from mlvcd.codec.gop import KEYFRAME, RECOVERY
from mlvcd.codec.leaky_bucket import (
    PREDICTED,
    BitAllocation,
    BucketConfig,
    LeakyBucket,
    RateCurves,
    RateModel,
)
from mlvcd.units.limits import MAX_Q

OVERHEAD_BITS: Final = 8 * RECORD_BYTES

AVERAGE_CONFIG: Final = BucketConfig(
    bucket_seconds=15.0,
    initial_fill=0.2,
    target_fill=0.2,
    excess_seconds=2.0,
    over_seconds=1.5,
    under_seconds=1.5,
    min_scale=0.1,
    max_scale=4.0,
    weight_decay=1.0,
    learning_rate=1 / 16,  # two periods of the q shift
    initial_learning_rate=1.0,
    has_model_reset=False,
)
# The bucket starts empty, so a burst can exceed the maximum bit rate by 20 s worth of bits.
CAPPED_CONFIG: Final = replace(
    AVERAGE_CONFIG, bucket_seconds=30.0, initial_fill=0.0, target_fill=2 / 3, max_scale=100.0
)
KEYFRAME_SECONDS: Final = 1.0  # of the bit rate that a keyframe may use beyond one frame period
SAFETY_FACTOR: Final = 2  # divides that budget until a keyframe's size has been observed
MAX_LEARNING_RATE: Final = 1 / 6  # for low frame rates, where the scene changes within a few frames
DEFAULT_CAP_FACTOR: Final = 8  # times the bit rate of a typical scene at the same q
MIN_CAP_FPS: Final = 10.0  # lower frame rates need more bits per frame
FPS_SMOOTHING: Final = 1 / 16


class RateTarget(NamedTuple):
    """An average `bitrate`, or if that is 0, constant `q` limited to `max_bitrate` (0: unlimited)."""

    q: int
    bitrate: int = 0
    max_bitrate: int = 0


def compute_max_bitrate(curves: RateCurves, q: int, pixels: int, fps: float) -> int:
    frame_bits = RateModel(curves.after_keyframe).predict_bpp(q) * pixels
    return round(DEFAULT_CAP_FACTOR * (frame_bits * max(fps, MIN_CAP_FPS)))


@final
class QualityDecision:
    """`q` excludes the encoder's keyframe boost."""

    def __init__(self, q: int, allocation: BitAllocation | None, estimated_bits: int) -> None:
        self.q = q
        self.allocation = allocation
        self.estimated_bits = estimated_bits


@final
class RateController:
    """One thread calls `choose_quality`. Any thread may call `report_size`, possibly several frames later."""

    def __init__(self, curves: RateCurves, pixels: int) -> None:
        self.curves, self.pixels = curves, pixels
        self.target = RateTarget(0)
        self.bucket: LeakyBucket | None = None
        self.period = self.min_period = 1.0
        self.reports: deque[tuple[QualityDecision, int, int, int]] = deque()

    def set_target(self, target: RateTarget, fps: float) -> None:
        previous, bitrate = self.bucket, target.bitrate or target.max_bitrate
        if (target, 1 / fps) == (self.target, self.min_period):
            return
        self.target, self.bucket = target, None
        self.period = self.min_period = 1 / fps
        self.reports.clear()
        if bitrate:
            config = AVERAGE_CONFIG if target.bitrate else CAPPED_CONFIG
            learning_rate = max(config.learning_rate, min(MAX_LEARNING_RATE, 1 / (3 * fps)))
            config = replace(config, learning_rate=learning_rate)
            self.bucket = LeakyBucket(bitrate, fps, self.pixels, self.curves, config)
        if previous and self.bucket:  # the rate models are still valid
            self.bucket.anchor_models, self.bucket.p_models = previous.anchor_models, previous.p_models

    def choose_quality(self, seconds: float, flags: int, keyframe_boost: int) -> QualityDecision | None:
        """Return None to drop the frame, which happens only to an unmarked P frame that overflows at q 0."""
        bucket, target = self.bucket, self.target
        if bucket is None:
            return QualityDecision(target.q, None, 0)
        self._apply_reports(bucket, seconds)
        allocation = bucket.allocate_bits(seconds, PREDICTED, OVERHEAD_BITS)
        if target.bitrate and not (allocation.allocated_bits or flags):
            return None
        q, boost = allocation.q if target.bitrate else min(allocation.q, target.q), 0
        if frame_type := flags & (KEYFRAME | RECOVERY):
            model, boost = bucket.anchor_models[frame_type], keyframe_boost * (frame_type == KEYFRAME)
            is_limited, q = bool(target.bitrate) or q < target.q, min(MAX_Q, q + boost)
            if is_limited:
                budget_seconds = (self.period + KEYFRAME_SECONDS) / (1 if model.count else SAFETY_FACTOR)
                q = min(q, model.solve_q(bucket.bitrate * budget_seconds / self.pixels))
            weight = model.predict_bpp(q) * self.pixels / (bucket.bitrate * self.period)
            allocation = bucket.allocate_bits(seconds, frame_type, OVERHEAD_BITS, max(1.0, weight))
        estimated_bits = int(allocation.model.predict_bpp(q) * self.pixels)
        bucket.commit(allocation, estimated_bits)
        return QualityDecision(q - boost, allocation, estimated_bits)

    def _apply_reports(self, bucket: LeakyBucket, seconds: float) -> None:
        while self.reports:
            decision, q, payload_bytes, written_bytes = self.reports.popleft()
            if decision.allocation:
                bucket.adjust_fill(8 * written_bytes - decision.estimated_bits)
                if payload_bytes:
                    # The noise limit only cancels part of the q shift, which the curves average over.
                    bucket.update_model(decision.allocation, max(q, decision.q), 8 * payload_bytes)
        if bucket.last_seconds is not None:  # give the bits of dropped frames to the coded ones
            elapsed = min(seconds - bucket.last_seconds, 8 * self.period)
            self.period = max(self.min_period, self.period + FPS_SMOOTHING * (elapsed - self.period))
            bucket.fps = 1 / self.period

    def report_size(self, decision: QualityDecision, q: int, payload_bytes: int, written_bytes: int) -> None:
        """`written_bytes` counts everything written since the previous coded frame, drop records included."""
        if decision.allocation:
            self.reports.append((decision, q, payload_bytes, written_bytes))
