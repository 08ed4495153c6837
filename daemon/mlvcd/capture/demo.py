"""A synthetic frame source that renders a drive along a road, for use without a camera."""

import threading
from collections.abc import Iterator
from functools import partial
from itertools import count
from math import sin

import numpy as np

from mlvcd.capture import demo_textures
from mlvcd.capture.demo_textures import Sprite
from mlvcd.capture.source import DEFAULT_FPS, CapturedFrame, CaptureOptions, pace_frames
from mlvcd.media.convert import rotate_size
from mlvcd.media.picture import Picture, Pixels, VideoFormat
from mlvcd.units.size import Size

DEFAULT_SIZE = Size(640, 360)

# Lengths are in metres: x to the right of the road's centre line, z ahead of the camera.
HORIZON_RATIO = 0.5  # of the picture's height
CAMERA_HEIGHT, CAMERA_X = 1.4, 1.8
SPEED = 14.0
MAX_DISTANCE = 160.0
TREES = [(side * (7.5 + 2.2 * (n * 7 % 5)), 13.3 * n + 4 * side) for n in range(12) for side in (-1, 1)]


class _PlaneRenderer:
    """Renders one of the Y, U and V planes at its own resolution."""

    def __init__(self, channel: int, size: Size) -> None:
        self.channel = channel
        self.pixels = np.empty((size.height, size.width), np.uint8)
        self.horizon = round(size.height * HORIZON_RATIO)
        self.focal_length = 0.7 * size.width
        self.sky = demo_textures.render_sky(Size(size.width, self.horizon))[channel]
        self.ground = np.ascontiguousarray(demo_textures.render_ground()[channel]).ravel()

        # Each row below the horizon shows the ground at one distance, so it reads one row of the texture.
        self.distance = CAMERA_HEIGHT * self.focal_length / (np.arange(size.height - self.horizon) + 0.5)
        x = CAMERA_X + np.outer(self.distance, (np.arange(size.width) - size.width / 2) / self.focal_length)
        texels = demo_textures.GROUND_TEXELS
        self.columns = ((x / demo_textures.GROUND_METRES + 0.5) * texels).clip(0, texels - 1).astype(np.intp)
        # Distant rows would alias, so they all sample one blurred row, stored after the texture's last.
        self.is_distant = self.distance > np.sqrt(2.5 * self.focal_length)
        self.index = np.empty_like(self.columns)

    def render(self, seconds: float, sprites: list[tuple[float, float, Sprite]]) -> Pixels:
        texels = demo_textures.GROUND_TEXELS
        rows = ((self.distance + SPEED * seconds) / demo_textures.GROUND_METRES * texels).astype(
            np.intp
        ) % texels
        rows[self.is_distant] = texels
        np.add(self.columns, rows[:, None] * texels, out=self.index)
        self.pixels[: self.horizon] = self.sky
        self.ground.take(self.index, out=self.pixels[self.horizon :], mode="clip")
        for x, z, sprite in sprites:
            self._draw_sprite(sprite, x, z)
        return self.pixels

    def _draw_sprite(self, sprite: Sprite, x: float, z: float) -> None:
        scale = self.focal_length / z
        side = sprite.size_metres * scale
        top = self.horizon + CAMERA_HEIGHT * scale - side
        left = self.pixels.shape[1] / 2 + (x - CAMERA_X) * scale - side / 2
        window, taps = [], []
        for start, limit in zip((top, left), self.pixels.shape, strict=True):
            first, stop = max(0, round(start)), min(limit, round(start + side))
            if first >= stop:
                return
            window.append(slice(first, stop))
            taps.append(((np.arange(first, stop) + 0.5 - start) * (len(sprite.mask) / side)).astype(np.intp))

        def resample(image: demo_textures.Image) -> demo_textures.Image:
            return image.take(taps[0], 0, mode="clip").take(taps[1], 1, mode="clip")

        np.copyto(self.pixels[*window], resample(sprite.planes[self.channel]), where=resample(sprite.mask))


class DemoScene:
    description = "the demo scene"
    is_device = False

    def __init__(self, options: CaptureOptions) -> None:
        self._rotation = options.rotation
        output_size = options.size or rotate_size(DEFAULT_SIZE, self._rotation)
        self.video = VideoFormat(output_size, options.fps or DEFAULT_FPS)
        size = rotate_size(output_size, self._rotation)
        half = Size(size.width // 2, size.height // 2)
        self._planes = [_PlaneRenderer(0, size), _PlaneRenderer(1, half), _PlaneRenderer(2, half)]
        self._tree = demo_textures.render_tree()
        self._lead_car = demo_textures.render_car(body=(190, 35, 35), lamps=(255, 90, 60))
        self._oncoming_car = demo_textures.render_car(body=(40, 80, 170), lamps=(255, 250, 215))

    def render_picture(self, seconds: float) -> Picture:
        """The result is valid until the next call."""
        distance = SPEED * seconds
        sprites = [(x, (z - distance) % MAX_DISTANCE + 1, self._tree) for x, z in TREES]
        sprites.append((CAMERA_X + 0.3 * sin(seconds / 2), 11 + 3 * sin(seconds / 3), self._lead_car))
        sprites.append((-CAMERA_X, (60 - 2 * distance) % MAX_DISTANCE + 1, self._oncoming_car))
        sprites.sort(key=lambda sprite: -sprite[1])
        return Picture(*(plane.render(seconds, sprites) for plane in self._planes)).rotated(self._rotation)

    def read_frames(self) -> Iterator[CapturedFrame]:
        """Yield frames indefinitely and without pacing, with timestamps from zero."""
        times = (float(index / self.video.fps) for index in count())
        return (CapturedFrame(seconds, partial(self.render_picture, seconds)) for seconds in times)

    def stream_frames(self, stop: threading.Event) -> Iterator[CapturedFrame]:
        return pace_frames(self.read_frames(), stop)

    def close(self) -> None:
        """There is nothing to release."""
