"""Fakes of a board's V4L2 drivers, each modelled on the driver's source."""

import errno
import os
from dataclasses import dataclass

import numpy as np

from support.doubles import FakeDriver, parse_fourcc

V4L2_MEMORY_FLAG_NON_COHERENT = 1


class RkcifDriver(FakeDriver):
    """rockchip/cif/capture.c: S_FMT clamps the size to the sensor's, and the DMA crops to the result."""

    NAME = b"rkcif"
    PLANE_BYTES = 1 << 23

    def __init__(self, sensor_picture):
        super().__init__({"NV12": None}, multiplanar=True)
        self.sensor_picture = sensor_picture

    def _s_fmt(self, request):
        pix, sensor_size = request.fmt.pix_mp, self.sensor_picture.size
        width, height = min(pix.width, sensor_size.width), min(pix.height, sensor_size.height)
        self.formats[self.code] = width, height, 30, [width]
        super()._s_fmt(request)
        y, u, v = self.sensor_picture
        uv = np.dstack([u, v])[: height // 2, : width // 2]
        self.frames = [{"planes": [y[:height, :width].tobytes() + uv.tobytes()]}]


class HdmirxDriver(FakeDriver):
    """rockchip/hdmirx/rk_hdmirx.c: it lists four formats, and writes the signal's whichever is set.

    Without `checks_format`, S_FMT accepts all four. Buffers are uncached unless REQBUFS has the flag
    V4L2_MEMORY_FLAG_NON_COHERENT; `uncached_frame_count` counts the frames delivered in such buffers.
    """

    NAME = b"rk_hdmirx"

    def __init__(self, signal_format, size, frames, checks_format=True, **colours):
        pixel_bytes = {"BGR3": 3, "NV24": 1, "NV16": 1, "NV12": 1}
        formats = {name: (*size, 60, [size.width * depth]) for name, depth in pixel_bytes.items()}
        super().__init__(formats, frames, multiplanar=True, **colours)
        self.signal_code, self.checks_format = parse_fourcc(signal_format), checks_format
        self.is_cached, self.uncached_frame_count = False, 0

    def _g_fmt(self, request):
        request.fmt.pix_mp.pixelformat = self.signal_code

    def _s_fmt(self, request):
        if self.checks_format and request.fmt.pix_mp.pixelformat != self.signal_code:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        super()._s_fmt(request)

    def _reqbufs(self, request):
        self.is_cached = bool(request.flags & V4L2_MEMORY_FLAG_NON_COHERENT)
        super()._reqbufs(request)

    def _dqbuf(self, buffer):
        self.uncached_frame_count += not self.is_cached
        super()._dqbuf(buffer)


@dataclass
class UsbBus:
    free_bandwidth: int


class UvcDriver(FakeDriver):
    """uvcvideo: STREAMON reserves the format's isochronous bandwidth on `bus`, or fails with ENOSPC."""

    NAME = b"uvcvideo"

    def __init__(self, bus, size, frames=()):
        super().__init__({"YUYV": (*size, 30, [2 * size.width]), "MJPG": (*size, 30, [0])}, frames)
        self.bus = bus

    def _streamon(self, kind):
        bandwidth = 1 if self.code == parse_fourcc("MJPG") else 4
        if bandwidth > self.bus.free_bandwidth:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self.bus.free_bandwidth -= bandwidth
        super()._streamon(kind)
