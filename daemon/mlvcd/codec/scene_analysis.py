"""Measures the inputs of adaptive quantization: the picture's static ratio and the sensor noise."""

from math import isqrt
from typing import Final, final

import numpy as np
from numpy.typing import NDArray

from mlvcd.media.picture import Pixels

PERIOD_FRAMES: Final = 16  # coded frames between measurements
MAX_BLOCKS: Final = 600  # sampled per measurement
LUMA_CHANNELS: Final = 64
MIN_VARIANCE: Final = 4.0  # a variance that costs almost no bits
NOISE_QUANTILE: Final = 0.2  # this quantile of the blocks' change is attributed to noise


def _compute_variances(blocks: NDArray[np.float32]) -> NDArray[np.float32]:
    variances: NDArray[np.float32] = np.einsum("ijk,ijk->ij", blocks, blocks) / LUMA_CHANNELS
    variances -= np.square(blocks.mean(2))
    return variances.clip(0).ravel()


@final
class SceneAnalyzer:
    def __init__(self) -> None:
        self.static_ratio: float | None = None  # the ratio of a keyframe's bits still useful a period later
        self.noise = 0.0  # standard deviation, in 8-bit levels
        self.count = 0
        self.previous = self.change = np.zeros((0, 0, 0), np.float32)

    def observe_frame(self, blocks: Pixels) -> None:
        phase, self.count = self.count % PERIOD_FRAMES, self.count + 1
        if phase > 1:
            return
        stride = isqrt(blocks.shape[0] * blocks.shape[1] // MAX_BLOCKS) + 1
        sample = blocks[stride // 2 :: stride, stride // 2 :: stride, :LUMA_CHANNELS]
        if self.count == 1:
            self.previous, self.change = sample.astype(np.float32), sample.astype(np.float32)
            return
        np.copyto(self.change, sample)
        texture = _compute_variances(self.change)
        self.change -= self.previous
        change = _compute_variances(self.change)
        if phase:  # consecutive frames; the difference holds the noise of both
            variance = np.sort(np.minimum(texture, change / 2))[int(NOISE_QUANTILE * len(change))]
            self.noise = float(np.sqrt(variance))
        else:
            inter, intra = (
                float(np.log1p(x / MIN_VARIANCE).sum()) for x in (np.minimum(change, texture), texture)
            )
            ratio = 1 - inter / intra if intra else 1.0
            self.static_ratio = ratio if self.static_ratio is None else (self.static_ratio + ratio) / 2
            np.copyto(self.previous, sample)
