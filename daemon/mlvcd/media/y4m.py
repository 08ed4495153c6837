"""Writes uncompressed YUV4MPEG2 streams."""

from collections.abc import Iterable
from typing import BinaryIO

from mlvcd.media.picture import Picture, VideoFormat


def write_y4m(output: BinaryIO, pictures: Iterable[Picture], video: VideoFormat) -> None:
    (width, height), fps = video.size, video.fps
    color_range = "FULL" if video.full_range else "LIMITED"
    fields = f"W{width} H{height} F{fps.numerator}:{fps.denominator} Ip A1:1 C420mpeg2"
    output.write(f"YUV4MPEG2 {fields} XCOLORRANGE={color_range}\n".encode())
    for picture in pictures:
        output.write(b"FRAME\n")
        for plane in picture:
            output.write(plane.tobytes())
    output.flush()
