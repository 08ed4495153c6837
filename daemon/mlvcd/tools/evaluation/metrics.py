"""Picture quality metrics: PSNR, MS-SSIM and BD-rate."""

from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from mlvcd.media.picture import Picture, Pixels

PLANE_WEIGHTS = (0.75, 0.125, 0.125)  # Y, U and V
# From Wang, Simoncelli and Bovik, "Multi-scale structural similarity for image quality assessment", 2003.
SCALE_WEIGHTS = np.array([0.0448, 0.2856, 0.3001, 0.2363, 0.1333])
WINDOW_SIZE, SIGMA, C1, C2 = 11, 1.5, (0.01 * 255) ** 2, (0.03 * 255) ** 2
TILE_ROWS = 16  # filtered by one matrix product


def compute_psnr(a: Picture, b: Picture) -> float:
    """Return (6 Y + U + V) / 8 in dB. Identical planes count as 78 dB."""
    mse = [
        max(1e-3, np.square(np.subtract(x, y, dtype=np.float32)).mean()) for x, y in zip(a, b, strict=True)
    ]
    return float(np.dot(PLANE_WEIGHTS, 10 * np.log10(255**2 / np.array(mse))))


def _blur_vertically(planes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Apply an unpadded Gaussian filter and transpose, so that two calls filter both axes."""
    offsets = np.arange(TILE_ROWS + WINDOW_SIZE - 1) - np.arange(TILE_ROWS)[:, None] - WINDOW_SIZE // 2
    kernel = np.exp(-(offsets**2) / (2 * SIGMA**2)) * (np.abs(offsets) <= WINDOW_SIZE // 2)
    height, width = planes.shape[1] - WINDOW_SIZE + 1, planes.shape[2]
    padded = np.pad(planes, ((0, 0), (0, -height % TILE_ROWS), (0, 0)))
    tiles = sliding_window_view(padded, TILE_ROWS + WINDOW_SIZE - 1, 1)[:, ::TILE_ROWS].swapaxes(2, 3)
    blurred: NDArray[np.float32] = (kernel / kernel[0].sum()).astype(np.float32) @ tiles
    return blurred.reshape(len(planes), -1, width)[:, :height].swapaxes(1, 2)


def compute_ms_ssim(a: Pixels, b: Pixels) -> float:
    """Compare two planes. If they are too small for five scales, the weights are renormalized."""
    pair = np.stack([a, b], dtype=np.float32) - 128  # centering keeps the squares precise in float32
    scores: list[float] = []
    while len(scores) < len(SCALE_WEIGHTS) and min(pair.shape[1:]) >= WINDOW_SIZE:
        x, y = pair
        moments = np.stack([x, y, x * x + y * y, np.square(x - y)])
        mean_x, mean_y, mean_squares, mse = _blur_vertically(_blur_vertically(moments))
        squared_bias = np.square(mean_x - mean_y)
        structure = 1 - (mse - squared_bias) / (mean_squares - mean_x * mean_x - mean_y * mean_y + C2)
        scores.append(structure.mean())
        pair = pair[:, : len(x) // 2 * 2, : x.shape[1] // 2 * 2]
        pair = pair[:, ::2] + pair[:, 1::2]
        pair = (pair[..., ::2] + pair[..., 1::2]) / 4
    luminance = 1 - squared_bias / (np.square(mean_x + 128) + np.square(mean_y + 128) + C1)
    scores[-1], weights = (structure * luminance).mean(), SCALE_WEIGHTS[: len(scores)]
    return float(np.prod(np.maximum(scores, 0) ** (weights / weights.sum())))


def compute_bd_rate(
    anchor: Iterable[tuple[float, float]], other: Iterable[tuple[float, float]]
) -> float | None:
    """Return the relative bit rate change from `anchor` to `other`, or None if their qualities are disjoint.

    Points are (rate, quality). The logarithm of the rate is interpolated linearly.
    """
    curves = [np.array(sorted((db, np.log(rate)) for rate, db in points)).T for points in (anchor, other)]
    low, high = max(curve[0, 0] for curve in curves), min(curve[0, -1] for curve in curves)
    if low >= high:
        return None
    anchor_mean, other_mean = (np.interp(np.linspace(low, high, 200), *curve).mean() for curve in curves)
    return float(np.expm1(other_mean - anchor_mean))
