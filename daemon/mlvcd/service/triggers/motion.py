"""Detects motion in the encoder's symbols, which are the prediction residual.

Summed over a few frames, noise cancels and the residual of a moving object does not. The score is the ratio
of the highest local energies to a low quantile, so a global change of brightness has little effect.
"""

from fractions import Fraction
from math import prod
from typing import NamedTuple

import numpy as np

from mlvcd.codec.encoder import FrameSymbols
from mlvcd.codec.group_sums import DC_CHANNELS
from mlvcd.inference.banded_network import TensorShapes
from mlvcd.units.limits import DEFAULT_Q

WINDOW_SECONDS = 0.4
Q_PER_OCTAVE = 20  # the increase of q that doubles the symbols
NOISE_QUANTILE, NOISE_WEIGHT, NOISE_FLOOR = 0.3, 2, 4  # these define the background energy
MIN_BLOCKS = 3
GLOBAL_SCORE, GLOBAL_MAGNITUDE, GLOBAL_RATIO = 2.0, 2.5, 0.2
GLOBAL_WEIGHT = 0.8  # strong noise is global too


class MotionResult(NamedTuple):
    score: float  # noise stays below about 2, and a person gives 4 or more
    is_global: bool  # covers the whole picture, as when the camera moves
    seconds: float  # the window's duration


class MotionDetector:
    def __init__(self, shapes: TensorShapes) -> None:
        if "broad" in shapes:
            self._offset, channels, grid = 0, shapes["motion"][0] + shapes["broad"][0], shapes["broad"][1:]
            self._motion_channels = slice(shapes["motion"][0])
            self._residual_channels = slice(shapes["motion"][0] + DC_CHANNELS, None)
        else:  # Microsoft's models code both in one latent
            self._offset, channels, grid = prod(shapes["z"]), 2 * shapes["y0"][0], shapes["y0"][1:]
            self._motion_channels = self._residual_channels = slice(None)
        self._sums = np.zeros((channels, *grid), np.int32)
        self._frame_count = self._q = 0
        self._window_start = 0.0

    def add_frame(self, frame: FrameSymbols, monotonic: float, fps: Fraction) -> MotionResult | None:
        """Return a result at the end of each window, and otherwise None."""
        sums, motion = self._sums, None
        if not frame.is_keyframe:
            sums += frame.symbols[self._offset : self._offset + sums.size].reshape(sums.shape)
            self._frame_count, self._q = self._frame_count + 1, frame.requested_q
            if monotonic - self._window_start + 0.5 / fps < WINDOW_SECONDS:
                return None
        if self._frame_count:
            motion = self._score_window(monotonic - self._window_start, self._q)
        sums.fill(0)
        self._frame_count, self._window_start = 0, monotonic
        return motion

    def _score_window(self, seconds: float, q: int) -> MotionResult:
        magnitudes, scale = np.abs(self._sums), 2 ** ((DEFAULT_Q - q) / Q_PER_OCTAVE)
        energy = magnitudes[self._residual_channels].sum(0)
        energy = energy[1:] + energy[:-1]
        ranked = np.sort(energy[:, 1:] + energy[:, :-1], None) * scale / 4
        score = ranked[-MIN_BLOCKS] / (NOISE_FLOOR + NOISE_WEIGHT * ranked[int(NOISE_QUANTILE * len(ranked))])
        ratio = np.mean(magnitudes[self._motion_channels].sum(0) * scale >= GLOBAL_MAGNITUDE)
        is_global = bool(score >= GLOBAL_SCORE and ratio >= GLOBAL_RATIO)
        return MotionResult(float(score) * (GLOBAL_WEIGHT if is_global else 1), is_global, seconds)
