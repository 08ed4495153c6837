"""MLVC's rate control algorithm: a leaky bucket, and four models of frame size as a function of q.

The default `BucketConfig` is bit-exact with Microsoft's controller: keep the operation order and truncations.
"""

from dataclasses import dataclass
from math import exp, log
from typing import Final, NamedTuple, final

from mlvcd.codec.gop import KEYFRAME, RECOVERY
from mlvcd.units.limits import MAX_Q

PREDICTED: Final = 0  # the third frame type, after the flags KEYFRAME and RECOVERY
SETTLING_FRAMES: Final = 9


class RateCurve(NamedTuple):
    """Payload bits per pixel are alpha * exp(-beta * q). Beta reaches `settled_beta` in SETTLING_FRAMES."""

    alpha: float
    beta: float
    settled_beta: float


class RateCurves(NamedTuple):
    keyframe: RateCurve
    recovery: RateCurve
    after_keyframe: RateCurve
    after_recovery: RateCurve


MICROSOFT_CURVES: Final = RateCurves(
    RateCurve(0.04969, -0.03626, -0.03626),
    RateCurve(0.01047, -0.05306, -0.05306),
    RateCurve(0.02156, -0.03173, -0.07654),
    RateCurve(0.00315, -0.05925, -0.08307),
)


@dataclass(frozen=True)
class BucketConfig:
    """The defaults suit a video call at about 30 fps."""

    bucket_seconds: float = 1.0
    # Fill levels, as ratios of the capacity:
    initial_fill: float = 0.1
    target_fill: float = 0.1
    max_fill: float = 0.9  # a frame that would exceed this is dropped
    max_excess: float = 0.5  # above the target, reserved for large frames
    # Time constants:
    excess_seconds: float = 0.5
    over_seconds: float = 0.25  # to correct a fill above the target
    under_seconds: float = 1.0  # to correct a fill below the target
    anchor_seconds: float = 100.0  # replaces `under_seconds` for an anchor: a keyframe or recovery frame
    # Nominal sizes, as multiples of the average frame, and the allocation's bounds, as multiples of nominal:
    keyframe_weight: float = 10.0
    recovery_weight: float = 6.0
    min_scale: float = 0.33
    max_scale: float = 2.0
    weight_decay: float = 0.5
    learning_rate: float = 0.5  # for P frames
    initial_learning_rate: float = 0.5  # for the first update of any model
    has_model_reset: bool = True  # whether an anchor resets the P-frame models


@final
class RateModel:
    """A `RateCurve` that adapts to the observed frame sizes."""

    def __init__(self, curve: RateCurve) -> None:
        self.curve = curve
        self.alpha = self.initial_alpha = curve.alpha
        self.beta = curve.beta
        self.count = 0

    def predict_bpp(self, q: int) -> float:
        return self.alpha * exp(-self.beta * q)

    def solve_q(self, bpp: float) -> int:
        return max(0, min(MAX_Q, round(-log(max(1e-9, bpp) / self.alpha) / self.beta)))

    def update_fit(self, q: int, bpp: float, learning_rate: float) -> None:
        observed = bpp * exp(self.beta * q)
        self.alpha += learning_rate * (observed - self.alpha)
        if self.count == 0:
            self.initial_alpha += 0.5 * (observed - self.initial_alpha)
        self.count += 1
        progress = min(1.0, self.count / SETTLING_FRAMES)
        beta = self.curve.beta + progress * (self.curve.settled_beta - self.curve.beta)
        self.alpha *= exp((beta - self.beta) * q)
        self.beta = beta

    def copy_fit(self, other: RateModel, q: int) -> None:
        """Match the prediction of `other` at `q`, because `other` has observed more recent frames."""
        if other.count:
            self.alpha = other.predict_bpp(q) * exp(self.curve.settled_beta * q)
            self.beta, self.count = self.curve.settled_beta, max(other.count, SETTLING_FRAMES)

    def reset_fit(self) -> None:
        self.alpha, self.beta, self.count = self.initial_alpha, self.curve.beta, 0


@final
class BitAllocation:
    """A frame's bit budget. If `allocated_bits` is 0, the frame should be dropped or coded at q 0."""

    def __init__(
        self,
        seconds: float,
        frame_type: int,
        weight: float,
        drained_bits: int,
        excess_bits: int,
        allocated_bits: int,
        model: RateModel,
        q: int,
    ) -> None:
        self.seconds = seconds
        self.frame_type = frame_type
        self.weight = weight
        self.drained_bits = drained_bits
        self.excess_bits = excess_bits
        self.allocated_bits = allocated_bits
        self.model = model
        self.q = q


@final
class LeakyBucket:
    def __init__(
        self, bitrate: float, fps: float, pixels: int, curves: RateCurves, config: BucketConfig
    ) -> None:
        self.bitrate, self.fps, self.pixels, self.config = bitrate, fps, pixels, config
        self.capacity = int(bitrate * config.bucket_seconds)
        self.fill = int(config.initial_fill * self.capacity)
        self.excess = 0
        self.last_seconds: float | None = None
        self.last_weight = 1.0
        self.last_q = 0  # of the last P frame
        self.anchor_models = {KEYFRAME: RateModel(curves.keyframe), RECOVERY: RateModel(curves.recovery)}
        self.p_models = {
            KEYFRAME: RateModel(curves.after_keyframe),
            RECOVERY: RateModel(curves.after_recovery),
        }
        self.last_anchor = KEYFRAME

    def allocate_bits(
        self, seconds: float, frame_type: int, overhead_bits: int, weight: float = 0.0
    ) -> BitAllocation:
        """Compute an allocation without changing any state. A nonzero `weight` overrides the frame type's."""
        config, average = self.config, self.bitrate / self.fps
        weights = {KEYFRAME: config.keyframe_weight, RECOVERY: config.recovery_weight, PREDICTED: 1.0}
        weight = max(
            weight or weights[frame_type], self.last_weight + config.weight_decay * (1 - self.last_weight)
        )
        elapsed = 1 / self.fps if self.last_seconds is None else seconds - self.last_seconds
        drained = self.fill - min(self.fill, int(elapsed * self.bitrate))
        nominal = int(weight * average)
        excess = self.excess - int((elapsed / config.excess_seconds) * self.excess)
        excess += max(0, int((weight - 1) * average))
        excess = max(0, min(int(config.max_excess * self.capacity), excess))
        error = int(config.target_fill * self.capacity) + excess - (drained + nominal)
        horizon = config.under_seconds if frame_type == PREDICTED else config.anchor_seconds
        correction = int((1 / ((config.over_seconds if error < 0 else horizon) * self.fps)) * error)
        headroom = int(config.max_fill * self.capacity) - drained
        limit = min(int(config.max_scale * nominal), nominal + correction, headroom)
        allocated = max(int(config.min_scale * nominal), limit)
        if allocated > headroom:
            allocated = 0
        model = self.p_models[self.last_anchor] if frame_type == PREDICTED else self.anchor_models[frame_type]
        q = model.solve_q(max(0, allocated - overhead_bits) / self.pixels)
        return BitAllocation(seconds, frame_type, weight, drained, excess, allocated, model, q)

    def commit(self, allocation: BitAllocation, bits: int) -> None:
        """Add a coded frame to the bucket. `bits` may be an estimate, which `adjust_fill` later corrects."""
        self.excess, self.fill = allocation.excess_bits, allocation.drained_bits + bits
        self.last_seconds, self.last_weight = allocation.seconds, allocation.weight
        if allocation.frame_type != PREDICTED:
            if self.config.has_model_reset:
                for model in self.p_models.values():
                    model.reset_fit()
            else:
                self.p_models[allocation.frame_type].copy_fit(self.p_models[self.last_anchor], self.last_q)
            self.last_anchor = allocation.frame_type
        else:
            self.last_q = allocation.q

    def adjust_fill(self, bits: int) -> None:
        self.fill = max(0, self.fill + bits)

    def update_model(self, allocation: BitAllocation, q: int, payload_bits: int) -> None:
        min_rate = self.config.learning_rate if allocation.frame_type == PREDICTED else 0.5
        initial = self.config.initial_learning_rate
        learning_rate = max(min_rate, initial / (1 + initial * allocation.model.count))
        allocation.model.update_fit(q, payload_bits / self.pixels, learning_rate)
