"""Horizontal bands, which the network codes as independent pictures so that NPU cores can run in parallel.

The bands' symbols are stacked into one payload. The decoder smooths the seams in its output pictures.
"""

from dataclasses import dataclass
from typing import Final

import numpy as np

from mlvcd.codec.blocks import ALIGNMENT, pad_size
from mlvcd.media.picture import Picture, Pixels
from mlvcd.units.size import Size

LUMA_ROWS: Final = 5  # smoothed on each side of a seam
CHROMA_ROWS: Final = 2
CONTEXT_ROWS: Final = 3  # further rows on each side, read but not modified


@dataclass(frozen=True)
class Band:
    top: int  # in pixels
    size: Size  # padded


def split_into_bands(size: Size, count: int) -> list[Band]:
    """Distribute the rows of 16x16 blocks evenly over `count` bands, with the taller bands first."""
    width, height = pad_size(size)
    rows, extra = divmod(height // ALIGNMENT, count)
    return [
        Band((n * rows + min(n, extra)) * ALIGNMENT, Size(width, (rows + (n < extra)) * ALIGNMENT))
        for n in range(count)
    ]


def smooth_seams(picture: Picture, bands: list[Band], q: int) -> None:
    """Deblock the band boundaries, where independent coding errors leave a line across flat areas."""
    noise = 5 * 2 ** (-q / 40)  # expected coding noise, in 8-bit levels
    for band in bands[1:]:
        _smooth_seam(picture.y, band.top, LUMA_ROWS, noise)
        for plane in (picture.u, picture.v):
            _smooth_seam(plane, band.top // 2, CHROMA_ROWS, noise / 2)


def _smooth_seam(plane: Pixels, seam: int, radius: int, noise: float) -> None:
    """Replace the `radius` rows on each side of `seam` by a linear ramp in columns that are close to one.

    The threshold rises from `noise` where the context rows are flat, because a seam is most visible there.
    """
    levels = plane[seam - radius - CONTEXT_ROWS : seam + radius + CONTEXT_ROWS].astype(np.float32)
    contrast = np.ptp(np.concatenate((levels[:CONTEXT_ROWS], levels[-CONTEXT_ROWS:])), 0)
    limit = noise * (0.6 + 3 * np.clip(1 - contrast / (4 * noise), 0, 1))
    above, rows, below = levels[CONTEXT_ROWS - 1], levels[CONTEXT_ROWS:-CONTEXT_ROWS], levels[-CONTEXT_ROWS]
    ramp = np.linspace(0, 1, 2 * radius + 2, dtype=np.float32)[1:-1, None]
    change = above + (below - above) * ramp - rows
    rows += change * np.clip(2 - np.abs(change).max(0) / limit, 0, 1)  # no change from twice the limit
    np.copyto(plane[seam - radius : seam + radius], np.rint(rows), "unsafe")
