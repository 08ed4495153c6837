"""Converts between FFmpeg frames and pictures: pixel format, size, colour and orientation."""

import math
import struct
from typing import cast

import av
import numpy as np
from av.video.plane import VideoPlane
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

from mlvcd.media.picture import Picture, Pixels, VideoFormat
from mlvcd.media.tone_mapping import INPUT_FORMAT, map_to_sdr, needs_tone_mapping
from mlvcd.units.size import Size

# Matrix coefficients, numbered as in ITU-T H.273 and in the tags of frames and streams.
BT709, BT601, BT2020 = 1, 6, 9
_MATRICES = {
    BT709: Colorspace.ITU709,
    5: Colorspace.ITU601,
    BT601: Colorspace.ITU601,
    7: Colorspace.SMPTE240M,
    BT2020: Colorspace.BT2020,
}
_ACCURATE_SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_CODES = np.arange(256)


def get_matrix_tag(video: VideoFormat) -> int:
    return BT709 if video.bt709 else BT601


def get_range_tag(video: VideoFormat) -> ColorRange:
    return ColorRange.JPEG if video.full_range else ColorRange.MPEG


def get_plane_pixels(plane: VideoPlane) -> Pixels:
    """Return a view of the plane's bytes, including row padding."""
    return np.frombuffer(cast(memoryview, plane), np.uint8).reshape(-1, plane.line_size)[: plane.height]


def _is_rgb(frame: av.VideoFrame) -> bool:
    return frame.format.is_rgb or frame.format.has_palette


def _get_colors(frame: av.VideoFrame) -> tuple[Colorspace, ColorRange]:
    """Return the frame's matrix and range, with the defaults of players for an untagged frame."""
    default = Colorspace.ITU709 if min(frame.width, frame.height) > 576 else Colorspace.ITU601
    is_full = frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj") or _is_rgb(frame)
    return _MATRICES.get(frame.colorspace, default), ColorRange.JPEG if is_full else ColorRange.MPEG


def _build_range_table(source_zero: int, target_zero: int, gain: float) -> Pixels:
    return np.asarray(np.rint((_CODES - source_zero) * gain + target_zero).clip(0, 255), np.uint8)


# swscale treats all RGB as full range, so limited-range RGB becomes "full-range" YUV with 219 steps in each
# plane. These tables map its luma (None if already correct) and its chroma to each target range.
_LIMITED_RGB_TABLES = {
    ColorRange.MPEG: (None, _build_range_table(128, 128, 224 / 219)),
    ColorRange.JPEG: (_build_range_table(16, 0, 255 / 219), _build_range_table(128, 128, 255 / 219)),
}


def read_orientation(frame: av.VideoFrame) -> tuple[int, bool]:
    """Return the display matrix's clockwise degrees, and whether a horizontal flip precedes the rotation."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return 0, False
    a, b, _, c, d = struct.unpack_from("5i", bytes(side_data))
    sign = -1 if a * d < b * c else 1
    return round(math.degrees(math.atan2(sign * b, sign * a)) / 90) % 4 * 90, sign < 0


def round_to_even(size: Size) -> Size:
    return Size(size.width & ~1, size.height & ~1)


def rotate_size(size: Size, degrees: int) -> Size:
    return Size(size.height, size.width) if degrees % 180 else size


def select_color_format(frame: av.VideoFrame) -> tuple[bool, bool]:
    """Return `full_range` and `bt709` of the `VideoFormat` in which to record `frame`."""
    if needs_tone_mapping(frame):
        return False, True
    matrix, color_range = _get_colors(frame)
    return color_range == ColorRange.JPEG and not _is_rgb(frame), matrix != Colorspace.ITU601


class FrameConverter:
    """Converts any frame to a picture of one format. A frame that already has that format is not copied."""

    def __init__(self, video: VideoFormat, rotation: int = 0, is_mirrored: bool = False) -> None:
        self._size = rotate_size(video.size, rotation)
        self._colors = _MATRICES[get_matrix_tag(video)], get_range_tag(video)
        self._rotation, self._is_mirrored = rotation, is_mirrored
        self._scaler, self._hdr_scaler = VideoReformatter(), VideoReformatter()

    def _map_to_sdr(self, frame: av.VideoFrame, size: Size) -> av.VideoFrame:
        rgb = self._hdr_scaler.reformat(
            frame,
            *size,
            INPUT_FORMAT,
            src_colorspace=_MATRICES.get(frame.colorspace, Colorspace.BT2020),
            interpolation=_ACCURATE_SCALING,
            src_color_range=_get_colors(frame)[1],
            dst_color_range=ColorRange.JPEG,
            threads=1,
        )
        return map_to_sdr(rgb, frame.color_trc, frame.color_primaries)

    def to_picture(self, frame: av.VideoFrame) -> Picture:
        size = Size(frame.width, frame.height)
        if round_to_even(size) != self._size:  # an odd row or column is cropped, not scaled
            size = self._size
        if needs_tone_mapping(frame):
            frame = self._map_to_sdr(frame, size)
        colors = _get_colors(frame)
        is_limited_rgb = frame.color_range == ColorRange.MPEG and _is_rgb(frame)
        is_420 = frame.format.name in ("nv12", "yuv420p", "yuvj420p") and frame.planes[0].line_size > 0
        if not is_420 or size != (frame.width, frame.height) or colors != self._colors:
            frame = self._scaler.reformat(
                frame,
                *size,
                "yuv420p",
                src_colorspace=colors[0],
                dst_colorspace=self._colors[0],
                interpolation="BICUBIC",
                src_color_range=colors[1],
                dst_color_range=ColorRange.JPEG if is_limited_rgb else self._colors[1],
                threads=1,
            )
        planes = [get_plane_pixels(plane) for plane in frame.planes]
        picture = Picture.from_nv12(*planes) if frame.format.name == "nv12" else Picture(*planes)
        picture = picture.cropped(self._size)
        if is_limited_rgb:
            luma_table, chroma_table = _LIMITED_RGB_TABLES[self._colors[1]]
            luma = picture.y if luma_table is None else luma_table.take(picture.y)
            picture = Picture(luma, chroma_table.take(picture.u), chroma_table.take(picture.v))
        if self._is_mirrored:
            picture = Picture(*(plane[:, ::-1] for plane in picture))
        return picture.rotated(self._rotation)


def to_frame(picture: Picture, video: VideoFormat) -> av.VideoFrame:
    frame = av.VideoFrame(*video.size, "yuv420p")
    for plane, pixels in zip(frame.planes, picture, strict=True):
        get_plane_pixels(plane)[:, : plane.width] = pixels
    frame.colorspace, frame.color_range = get_matrix_tag(video), get_range_tag(video)
    return frame


def to_rgb(picture: Picture, video: VideoFormat) -> Pixels:
    matrix = _MATRICES[get_matrix_tag(video)]
    frame = to_frame(picture, video).reformat(
        format="rgb24",
        src_colorspace=matrix,
        dst_colorspace=matrix,
        interpolation=_ACCURATE_SCALING,
        src_color_range=get_range_tag(video),
        dst_color_range=ColorRange.JPEG,
    )
    return cast(Pixels, frame.to_ndarray())
