"""YUV pictures and video formats."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlvcd.units.size import Size

type Pixels = NDArray[np.uint8]


@dataclass(frozen=True)
class VideoFormat:
    size: Size
    fps: Fraction
    full_range: bool = False
    bt709: bool = False  # otherwise BT.601

    def bitrate(self, written: int, frames: int) -> float:
        """Return the average bit rate in bit/s of `frames` frames that occupy `written` bytes."""
        return float(8 * written * self.fps / frames) if frames else 0.0


class Picture(NamedTuple):
    """8-bit YUV 4:2:0. The planes may be views with any strides, so NV12 and rotation cost no copy."""

    y: Pixels
    u: Pixels
    v: Pixels

    @property
    def size(self) -> Size:
        return Size(self.y.shape[1], self.y.shape[0])

    @classmethod
    def filled(cls, size: Size, luma: int) -> Picture:
        """Return a new uniform grey picture."""
        u, v = np.full((2, size.height // 2, size.width // 2), 128, np.uint8)
        return cls(np.full((size.height, size.width), luma, np.uint8), u, v)

    @classmethod
    def from_nv12(cls, y: Pixels, uv: Pixels) -> Picture:
        """Wrap NV12 planes without copying. `uv` has half the rows of `y`, with U and V interleaved."""
        return cls(y, uv[:, 0::2], uv[:, 1::2])

    def cropped(self, size: Size) -> Picture:
        half = np.s_[: size.height // 2, : size.width // 2]
        return Picture(self.y[: size.height, : size.width], self.u[half], self.v[half])

    def rotated(self, degrees: int) -> Picture:
        """Return a view rotated clockwise by `degrees`, a multiple of 90."""
        return Picture(*(np.rot90(plane, -degrees // 90) for plane in self)) if degrees else self
