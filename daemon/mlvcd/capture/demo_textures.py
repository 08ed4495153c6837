"""Renders the demo scene's textures. Each has Y, U and V at full resolution, in limited-range BT.601."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlvcd.media.picture import Pixels
from mlvcd.units.size import Size

type Image = NDArray[Any]
type Rgb = tuple[int, int, int]

GROUND_METRES, GROUND_TEXELS = 24.0, 768
SPRITE_TEXELS = 256
_TO_YUV = np.array([[65.5, 128.6, 25.0], [-37.8, -74.2, 112.0], [112.0, -93.8, -18.2]], np.float32) / 255
_GLYPHS = {
    "M": "101 111 111 101 101",
    "L": "100 100 100 100 111",
    "V": "101 101 101 101 010",
    "C": "111 100 100 100 111",
}


class Sprite(NamedTuple):
    """A square billboard that stands on the ground."""

    planes: Pixels
    mask: Image
    size_metres: float


def _convert_to_yuv(rgb: Image) -> Pixels:
    planes = np.tensordot(_TO_YUV, rgb, (1, 2)) + np.array([16.5, 128.5, 128.5], np.float32)[:, None, None]
    return np.asarray(planes.clip(16, 235), np.uint8)


def _generate_noise(seed: int, height: int, width: int, cells: int, octaves: int) -> Image:
    """Tileable value noise in a range of about ±1."""
    rng = np.random.default_rng(seed)
    total = np.zeros((height, width), np.float32)
    for octave in range(octaves):
        count = cells << octave
        layer = rng.uniform(-1, 1, (count, count)).astype(np.float32) * 0.6**octave
        for axis, length in enumerate((height, width)):
            fraction, cell = np.modf(np.arange(length, dtype=np.float32) * (count / length))
            low, high = (layer.take(cell.astype(int) + step, axis, mode="wrap") for step in (0, 1))
            layer = low + (high - low) * np.expand_dims(fraction * fraction * (3 - 2 * fraction), 1 - axis)
        total += layer
    return total


def _blend(canvas: Image, alpha: Image, colour: Rgb, shade: Image | None = None) -> None:
    """Blend `colour` into `canvas` with opacity `alpha`, which is clamped to 0..1."""
    gain = 1 if shade is None else 1 + shade[..., None]
    opacity = np.clip(alpha, 0, 1, dtype=np.float32)[..., None]
    canvas += (np.array(colour, np.float32) * gain - canvas) * opacity


def _get_coordinates(height: int, width: int) -> tuple[Image, Image]:
    """Vertical and horizontal texture coordinates, from 0 to 1."""
    v, u = (np.linspace(0, 1, length, dtype=np.float32) for length in (height, width))
    return v[:, None], u[None]


@lru_cache(1)  # U and V request the same size
def render_sky(size: Size) -> Pixels:
    width, height = size
    v, _ = _get_coordinates(height, width)
    canvas = np.full((height, width, 3), (70, 130, 215), np.float32)
    _blend(canvas, v, (205, 222, 238))
    _blend(canvas, (_generate_noise(1, height, width, 4, 4) - 0.15) * 1.6, (248, 248, 250))
    rock = _generate_noise(2, height, width, 12, 3)
    for seed, top, colour in ((3, 0.72, (120, 140, 168)), (4, 0.9, (84, 122, 96))):
        ridge = top + (1 - top) * 0.6 * _generate_noise(seed, 1, width, 4, 5)
        _blend(canvas, (v - ridge) * height, colour, 0.06 * rock)
    return _convert_to_yuv(canvas)


@cache
def render_ground() -> Pixels:
    """A tileable top view of the road, followed by one row with the mean of all rows."""
    texels = GROUND_TEXELS
    v, u = _get_coordinates(texels, texels)
    x = np.abs(u - 0.5) * GROUND_METRES
    grain = _generate_noise(5, texels, texels, 12, 4)
    canvas = np.zeros((texels, texels, 3), np.float32)
    _blend(canvas, np.ones_like(x), (88, 132, 60), 0.16 * grain * (11.5 - x).clip(0, 1))
    _blend(canvas, (4.6 - x + 0.2 * grain) * 3, (150, 140, 115), 0.1 * grain)
    _blend(canvas, (3.9 - x) * 20, (88, 89, 95), 0.04 * grain)
    _blend(canvas, (0.09 - np.abs(x - 3.6)) * 25, (232, 232, 228))
    _blend(canvas, (0.09 - x) * 25 * (v * 2 % 1 < 0.35), (235, 200, 70))
    return _convert_to_yuv(np.concatenate([canvas, canvas.mean(0, keepdims=True)]))


def render_tree() -> Sprite:
    v, u = _get_coordinates(SPRITE_TEXELS, SPRITE_TEXELS)
    leaves = _generate_noise(6, SPRITE_TEXELS, SPRITE_TEXELS, 10, 3)
    crown = np.hypot((u - 0.5) * 1.15, v - 0.4) < 0.34 + 0.04 * leaves
    trunk = (np.abs(u - 0.5) < 0.015 + 0.015 * v) & (v > 0.5)
    canvas = np.full((SPRITE_TEXELS, SPRITE_TEXELS, 3), (88, 64, 44), np.float32)
    _blend(canvas, crown, (48, 98, 44), 0.25 * leaves + 0.7 * (0.4 - v))
    return Sprite(_convert_to_yuv(canvas), crown | trunk, 7.0)


def render_car(body: Rgb, lamps: Rgb) -> Sprite:
    v, u = _get_coordinates(SPRITE_TEXELS, SPRITE_TEXELS)
    offset = np.abs(u - 0.5)
    canvas = np.zeros((SPRITE_TEXELS, SPRITE_TEXELS, 3), np.float32)
    parts = [  # top, bottom, inner and outer distance from the centre line, colour
        (0.96, 1.0, 0.0, 0.48, (48, 48, 52)),
        (0.8, 0.99, 0.31, 0.45, (22, 22, 24)),
        (0.24, 0.53, 0.0, 0.2 + 0.45 * v, body),
        (0.28, 0.49, 0.0, 0.16 + 0.45 * v, (46, 62, 78)),
        (0.52, 0.88, 0.0, 0.47, body),
        (0.58, 0.66, 0.29, 0.45, lamps),
        (0.8, 0.88, 0.0, 0.47, (38, 38, 42)),
        (0.64, 0.78, 0.0, 0.18, (245, 245, 235)),
    ]
    for top, bottom, inner, outer, colour in parts:
        _blend(canvas, (top <= v) & (v <= bottom) & (inner <= offset) & (offset <= outer), colour)
    mask = canvas.max(2) > 0
    bitmap = [
        [bit == "1" for bit in "0".join(rows)] for rows in zip(*map(str.split, _GLYPHS.values()), strict=True)
    ]
    plate = np.array(bitmap).repeat(5, 0).repeat(5, 1)
    _blend(canvas[169:194, 90:165], plate, (20, 20, 30))
    return Sprite(_convert_to_yuv(canvas), mask, 1.9)
