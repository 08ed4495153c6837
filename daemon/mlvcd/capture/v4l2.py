"""A V4L2 capture node, single- or multi-planar, streaming by mmap.

This uses linuxpy's raw structures, because its high-level calls cannot capture from a multi-planar node.
"""

import errno
import fcntl
import mmap
import os
import select
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any

from linuxpy.video import raw

from mlvcd.errors import CaptureError
from mlvcd.units.size import Size

BUFFER_COUNT = 6
MAX_PLANES = 8
BT709_ENCODINGS = (2, 4)  # V4L2_YCBCR_ENC_709 and _XV709
UNSUPPORTED_ERRNOS = (errno.ENOTTY, errno.EINVAL)
# V4L2_MEMORY_FLAG_NON_COHERENT: cached buffers, which the kernel synchronises on QBUF and DQBUF. Reading 3 MB
# of uncached memory takes 15 to 30 ms on an RK3588. Kernels and drivers without support ignore the flag.
NON_COHERENT = 1


@dataclass(frozen=True)
class CaptureFormat:
    """The format that the driver selected, which may differ from the requested one."""

    fourcc: int
    size: Size
    strides: tuple[int, ...]  # one for each memory plane
    is_full_range: bool
    is_bt709: bool


@dataclass(frozen=True)
class DequeuedBuffer:
    planes: list[memoryview]
    timestamp: float | None  # capture time in seconds, if the driver uses CLOCK_MONOTONIC
    is_corrupt: bool


class DeviceFile:
    """The system calls on one device node. Tests replace it with a fake driver."""

    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def ioctl(self, request: int, argument: Any) -> None:
        fcntl.ioctl(self._fd, request, argument)

    def map(self, offset: int, length: int) -> mmap.mmap:
        return mmap.mmap(self._fd, length, access=mmap.ACCESS_READ, offset=offset)

    def wait(self, timeout_seconds: float) -> bool:
        return bool(select.select([self._fd], [], [], timeout_seconds)[0])

    def close(self) -> None:
        os.close(self._fd)


class CaptureNode:
    """The V4L2 capture ioctls. Failed system calls raise `OSError`."""

    def __init__(self, device: DeviceFile) -> None:
        self._device = device
        self._maps: list[list[mmap.mmap]] = []
        info = raw.v4l2_capability()
        if not self._try_ioctl(raw.IOC.QUERYCAP, info):
            raise CaptureError("not a V4L2 device")
        caps = info.device_caps if info.capabilities & raw.Capability.DEVICE_CAPS else info.capabilities
        self.driver: str = info.driver.decode(errors="replace")
        self.card: str = info.card.decode(errors="replace")
        self.is_mplane = bool(caps & raw.Capability.VIDEO_CAPTURE_MPLANE)
        if not (self.is_mplane or caps & raw.Capability.VIDEO_CAPTURE) or not caps & raw.Capability.STREAMING:
            raise CaptureError(f"this node of {self.card} does not capture video; try its other nodes")
        self._type = raw.BufType.VIDEO_CAPTURE_MPLANE if self.is_mplane else raw.BufType.VIDEO_CAPTURE

    def _try_ioctl(self, request: int, argument: Any, ignored: tuple[int, ...] = UNSUPPORTED_ERRNOS) -> bool:
        try:
            self._device.ioctl(request, argument)
        except OSError as error:
            if error.errno not in ignored:
                raise
            return False
        return True

    def list_formats(self) -> Iterator[int]:
        for index in count():
            entry = raw.v4l2_fmtdesc(index=index, type=self._type)
            if not self._try_ioctl(raw.IOC.ENUM_FMT, entry):
                return
            yield entry.pixelformat

    def get_current_fourcc(self) -> int:
        request = raw.v4l2_format(type=self._type)
        self._device.ioctl(raw.IOC.G_FMT, request)
        return int((request.fmt.pix_mp if self.is_mplane else request.fmt.pix).pixelformat)

    def set_format(self, fourcc: int, size: Size) -> CaptureFormat | None:
        request = raw.v4l2_format(type=self._type)
        pix = request.fmt.pix_mp if self.is_mplane else request.fmt.pix
        pix.width, pix.height = size
        pix.pixelformat, pix.field = fourcc, raw.Field.NONE
        if not self._try_ioctl(raw.IOC.S_FMT, request):
            return None
        planes = pix.plane_fmt[: pix.num_planes] if self.is_mplane else [pix]
        # Where the driver reports the default, the colour space and the pixel format imply the value.
        is_full_range = pix.quantization == raw.Quantization.FULL_RANGE or (
            pix.quantization == raw.Quantization.DEFAULT
            and (pix.colorspace == raw.Colorspace.JPEG or pix.pixelformat == raw.PixelFormat.BGR24)
        )
        is_bt709 = pix.ycbcr_enc in BT709_ENCODINGS or (
            not pix.ycbcr_enc and pix.colorspace == raw.Colorspace.REC709
        )
        strides = tuple(plane.bytesperline for plane in planes)
        return CaptureFormat(pix.pixelformat, Size(pix.width, pix.height), strides, is_full_range, is_bt709)

    def set_fps(self, fps: Fraction) -> Fraction | None:
        """Returns the frame rate that the driver selected, or None if it reports none."""
        request = raw.v4l2_streamparm(type=self._type)
        period = request.parm.capture.timeperframe
        period.numerator, period.denominator = fps.denominator, fps.numerator
        is_known = self._try_ioctl(raw.IOC.S_PARM, request) or self._try_ioctl(raw.IOC.G_PARM, request)
        return Fraction(period.denominator, period.numerator) if is_known and period.numerator else None

    def _create_buffer(self, index: int = 0) -> Any:
        buffer = raw.v4l2_buffer(index=index, type=self._type, memory=raw.Memory.MMAP)
        if self.is_mplane:
            buffer.m.planes, buffer.length = (raw.v4l2_plane * MAX_PLANES)(), MAX_PLANES
        return buffer

    def _request_buffers(self, buffer_count: int) -> int:
        """Returns the number of buffers that the driver granted."""
        request = raw.v4l2_requestbuffers(
            count=buffer_count, type=self._type, memory=raw.Memory.MMAP, flags=NON_COHERENT
        )
        self._device.ioctl(raw.IOC.REQBUFS, request)
        return int(request.count)

    def allocate_buffers(self) -> None:
        """Map and queue the buffers. This claims the device, so no other process can change its format."""
        for index in range(self._request_buffers(BUFFER_COUNT)):
            buffer = self._create_buffer(index)
            self._device.ioctl(raw.IOC.QUERYBUF, buffer)
            if self.is_mplane:
                regions = [(plane.m.mem_offset, plane.length) for plane in buffer.m.planes[: buffer.length]]
            else:
                regions = [(buffer.m.offset, buffer.length)]
            self._maps.append([self._device.map(*region) for region in regions])
            self._device.ioctl(raw.IOC.QBUF, self._create_buffer(index))

    def free_buffers(self) -> None:
        """Undo `allocate_buffers`, so that the format can change."""
        self.unmap_buffers()
        self._request_buffers(0)

    def start_streaming(self) -> None:
        self._device.ioctl(raw.IOC.STREAMON, raw.cint(self._type))

    def discard_filled_buffers(self) -> None:
        for _ in self._maps:
            with self.dequeue_buffer(0) as buffer:
                if buffer is None:
                    return

    @contextmanager
    def dequeue_buffer(self, timeout_seconds: float) -> Iterator[DequeuedBuffer | None]:
        """Yield the next buffer, or None on timeout. The buffer is queued again on exit."""
        buffer = self._create_buffer()
        if not (
            self._device.wait(timeout_seconds) and self._try_ioctl(raw.IOC.DQBUF, buffer, (errno.EAGAIN,))
        ):
            yield None
            return
        if self.is_mplane:
            spans = [slice(plane.data_offset, plane.bytesused) for plane in buffer.m.planes[: buffer.length]]
        else:
            spans = [slice(buffer.bytesused)]
        planes = [
            memoryview(memory)[span] for memory, span in zip(self._maps[buffer.index], spans, strict=True)
        ]
        is_monotonic = buffer.flags & raw.BufferFlag.TIMESTAMP_MASK == raw.BufferFlag.TIMESTAMP_MONOTONIC
        timestamp = buffer.timestamp.secs + buffer.timestamp.usecs / 1e6 if is_monotonic else None
        try:
            yield DequeuedBuffer(planes, timestamp, bool(buffer.flags & raw.BufferFlag.ERROR))
        finally:
            for plane in planes:
                plane.release()
        self._device.ioctl(raw.IOC.QBUF, self._create_buffer(buffer.index))

    def unmap_buffers(self) -> None:
        """Streaming stops once the buffers are unmapped and the node is closed."""
        self._maps.clear()
