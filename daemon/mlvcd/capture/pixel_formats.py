"""The supported V4L2 pixel formats, and the conversion of their buffers to frames."""

from collections.abc import Sequence
from dataclasses import dataclass

import av
import numpy as np

from mlvcd.media.convert import get_plane_pixels
from mlvcd.units.size import Size


@dataclass(frozen=True)
class PixelFormat:
    name: str  # the value of `format` in the configuration
    ffmpeg_name: str
    bytes_per_pixel: tuple[int, ...] = ()  # each plane's row size over the picture width; empty if compressed


def _parse_fourcc(text: str) -> int:
    return int.from_bytes(text.encode(), "little")


def format_fourcc(fourcc: int) -> str:
    return fourcc.to_bytes(4, "little").decode("ascii", "replace").strip()


# In order of preference: raw formats have no compression loss, and NV12 needs no conversion.
PIXEL_FORMATS = {
    _parse_fourcc("NV12"): PixelFormat("nv12", "nv12", (1, 1)),
    _parse_fourcc("NM12"): PixelFormat("nv12m", "nv12", (1, 1)),
    _parse_fourcc("YUYV"): PixelFormat("yuyv", "yuyv422", (2,)),
    _parse_fourcc("UYVY"): PixelFormat("uyvy", "uyvy422", (2,)),
    _parse_fourcc("NV16"): PixelFormat("nv16", "nv16", (1, 1)),
    _parse_fourcc("NV24"): PixelFormat("nv24", "nv24", (1, 2)),
    _parse_fourcc("BGR3"): PixelFormat("bgr24", "bgr24", (3,)),
    _parse_fourcc("MJPG"): PixelFormat("mjpeg", "mjpeg"),
}
FORMAT_NAMES = [pixel_format.name for pixel_format in PIXEL_FORMATS.values()]


class RawUnpacker:
    """Copies a buffer's rows into a frame. Capture memory may be uncached, so each byte is read once."""

    def __init__(self, pixel_format: PixelFormat, size: Size, strides: Sequence[int]) -> None:
        self.frame = av.VideoFrame(*size, pixel_format.ffmpeg_name)
        # For each picture plane: the destination rows, and the source's memory plane, offset and stride.
        self._copies = []
        offset = 0
        for index, plane in enumerate(self.frame.planes):
            pixel_bytes = pixel_format.bytes_per_pixel[index]
            width = size.width * pixel_bytes
            if index < len(strides):
                memory_plane, offset, stride = index, 0, max(strides[index], width)
            else:  # the plane follows the first one in the same memory plane
                memory_plane, stride = 0, max(strides[0] * pixel_bytes, width)
            self._copies.append((get_plane_pixels(plane)[:, :width], memory_plane, offset, stride))
            offset += stride * plane.height

    def unpack(self, planes: Sequence[memoryview]) -> av.VideoFrame | None:
        for rows, memory_plane, offset, stride in self._copies:
            height, width = rows.shape
            if offset + stride * (height - 1) + width > len(planes[memory_plane]):
                return None  # a short transfer
            rows[:] = np.ndarray(rows.shape, np.uint8, planes[memory_plane], offset, (stride, 1))
        return self.frame


class JpegUnpacker:
    def __init__(self) -> None:
        self._decoder = av.CodecContext.create("mjpeg", "r")
        self._decoder.thread_count = 1

    def unpack(self, planes: Sequence[memoryview]) -> av.VideoFrame | None:
        if not len(planes[0]):  # an empty packet would flush the decoder
            return None
        try:
            frames = self._decoder.decode(av.Packet(bytes(planes[0])))
        except av.FFmpegError:
            return None
        return frames[0] if frames else None
