"""Adaptive quantization: raises the q of frames that others are predicted from. Used only by the encoder."""

from math import log2, sqrt
from typing import Final, NamedTuple

from mlvcd.codec.scene_analysis import SceneAnalyzer
from mlvcd.units.limits import DEFAULT_GOP, MAX_Q

# The keyframe boost is scaled linearly between these factors as the static ratio moves between these bounds.
MIN_FACTOR, MAX_FACTOR = 0.45, 1.7
MIN_STATIC, MAX_STATIC = 0.1, 0.45
ROWS_PER_OCTAVE: Final = 15.6  # quality rows that halve the quantization step
KEYFRAME_ROWS: Final = 6  # extra rows by which a keyframe may exceed the noise limit


class AdaptiveQuantizer(NamedTuple):
    """Parameters from a model's manifest. Zeros leave q unchanged."""

    keyframe_boost: int
    noise_row: int  # the highest quality row that does not code noise of one 8-bit level

    def compute_boost(self, scene: SceneAnalyzer, gop: int) -> int:
        """Return the keyframe's q offset, which grows with the static ratio and the GOP length."""
        factor = 1.0
        if scene.static_ratio is not None:
            weight = min(1, max(0, (scene.static_ratio - MIN_STATIC) / (MAX_STATIC - MIN_STATIC)))
            factor = MIN_FACTOR + (MAX_FACTOR - MIN_FACTOR) * weight
        return round(self.keyframe_boost * factor * sqrt(min(1, (gop or DEFAULT_GOP) / DEFAULT_GOP)))

    def adapt_q(self, scene: SceneAnalyzer, q: int, boost: int, shift: int, is_keyframe: bool) -> int:
        """Return the record's q: with `shift` added it is at least `q`, and no more than noise allows."""
        offset = boost
        if self.noise_row and scene.noise:
            limit = round(self.noise_row - ROWS_PER_OCTAVE * log2(scene.noise)) + KEYFRAME_ROWS * is_keyframe
            offset = min(boost, max(0, limit - q) - shift)
        return min(MAX_Q, max(0, q + offset))
