"""Encodes pictures as JPEG."""

from fractions import Fraction

import av

from mlvcd.media.convert import FrameConverter, to_frame
from mlvcd.media.picture import Picture, VideoFormat
from mlvcd.units.size import Size

FULL_QSCALE, PREVIEW_QSCALE = 2, 3  # FFmpeg's qscale; lower is finer


class JpegEncoder:
    """Not thread-safe. JPEG has no colour tags, so the output is always full-range BT.601."""

    def __init__(self, video: VideoFormat, max_width: int | None = None, qscale: int = FULL_QSCALE) -> None:
        width, height = video.size
        if max_width and max_width < width:
            width, height = max_width & ~1, max(2, round(height * max_width / width / 2) * 2)
        self.size = Size(width, height)
        self._input_format, self._output_format = video, VideoFormat(self.size, video.fps, full_range=True)
        self._converter = FrameConverter(self._output_format)
        codec = self._codec = av.CodecContext.create("mjpeg", "w")
        codec.width, codec.height = self.size
        codec.pix_fmt, codec.color_range, codec.time_base = "yuv420p", 2, Fraction(1)
        codec.qmin = codec.qmax = qscale
        codec.thread_count = 1

    def encode(self, picture: Picture) -> bytes:
        converted = self._converter.to_picture(to_frame(picture, self._input_format))
        return b"".join(map(bytes, self._codec.encode(to_frame(converted, self._output_format))))
