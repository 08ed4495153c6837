"""Test doubles for a frame source, a frame observer, an inference back end and a V4L2 driver."""

import errno
import os
import queue
import time
from fractions import Fraction

from linuxpy.video import raw

from mlvcd.capture.source import CapturedFrame
from mlvcd.errors import BackendError
from mlvcd.media.picture import VideoFormat


class FakeSource:
    """Delivers the frames that a test pushes; `push_frame` blocks until the pipeline has consumed one."""

    description, is_device = "a test source", True

    def __init__(self, size, fps=30):
        self.video = VideoFormat(size, Fraction(fps))
        self._queue = queue.Queue()

    def push(self, index, picture):
        self._queue.put(CapturedFrame(1000 + float(index / self.video.fps), lambda: picture))
        self._queue.join()

    def fail(self, error):
        self._queue.put(error)

    def stream_frames(self, stop):
        while not stop.is_set():
            try:
                item = self._queue.get(timeout=0.01)
            except queue.Empty:
                continue
            if isinstance(item, Exception):
                raise item
            yield item
            self._queue.task_done()


class FakeFrameObserver:
    """Requests the frame rate that a test assigns to `rate`."""

    rate = None

    def get_frame_rate(self, max_fps):
        return self.rate or max_fps

    def observe_frame(self, frame, monotonic, fps):
        pass


class FaultyNetwork:
    """Wraps a real network: blocks on `gate`, and fails `failures` times, corrupting the output slot."""

    def __init__(self, network):
        self.network = network
        self.failures = 0
        self.gate = None

    def encode(self, request, blocks, symbols):
        if self.gate:
            assert self.gate.wait(60)
        if self.failures:
            self.failures -= 1
            self.network.engines[0].get_reference(request.target).fill(float("nan"))
            raise BackendError("the network failed: injected")
        self.network.encode(request, blocks, symbols)


def parse_fourcc(name):
    return int.from_bytes(name.encode(), "little")


def _raise_errno(error_code):
    raise OSError(error_code, os.strerror(error_code))


class FakeDriver:
    """The kernel side of one capture node, with the argument checks of a real driver.

    `formats` maps each FourCC to its width, height, rate and the stride of each memory plane. Like real
    drivers it substitutes formats silently, and it grants fewer buffers than requested. Each of `frames` is
    the bytes of each memory plane, or a dictionary with `planes` and optionally `flags`, `seconds` or
    `errno`. Frames arrive while the reader waits, except the first `filled_count`, which are already filled.
    """

    NAME = b"fake"
    BUFFERS, PLANE_BYTES, DATA_OFFSET = 3, 1 << 20, 32

    def __init__(self, formats, frames=(), multiplanar=False, refuse=None, capabilities=None, **colors):
        self.formats = {parse_fourcc(name): mode for name, mode in formats.items()}
        self.frames = [frame if isinstance(frame, dict) else {"planes": frame} for frame in frames]
        self.multiplanar = multiplanar
        self.refuse = refuse or {}
        self.colors = colors
        self.type = raw.BufType.VIDEO_CAPTURE_MPLANE if multiplanar else raw.BufType.VIDEO_CAPTURE
        capability = raw.Capability.VIDEO_CAPTURE_MPLANE if multiplanar else raw.Capability.VIDEO_CAPTURE
        self.capabilities = capabilities or capability | raw.Capability.STREAMING
        self.code = next(iter(self.formats), 0)
        self.memory, self.queued = {}, []
        self.streaming = self.closed = self.is_allocated = False
        self.filled_count = 0

    def ioctl(self, request, argument):
        if request.name in self.refuse:
            _raise_errno(self.refuse[request.name])
        if getattr(argument, "type", self.type) != self.type:
            _raise_errno(errno.EINVAL)
        getattr(self, f"_{request.name.lower()}")(argument)

    def map(self, offset, length):
        return self.memory.setdefault(offset, bytearray(length))

    def wait(self, seconds):
        if not seconds:
            return self.filled_count > 0
        if not self.frames:
            time.sleep(0.001)
        return bool(self.frames)

    def close(self):
        self.closed = True

    def _querycap(self, info):
        info.driver, info.card = self.NAME, b"Fake camera"
        # The device as a whole can do more than this node.
        info.capabilities = raw.Capability.DEVICE_CAPS | raw.Capability.VIDEO_CAPTURE | self.capabilities
        info.device_caps = self.capabilities

    def _enum_fmt(self, entry):
        if entry.index >= len(self.formats):
            _raise_errno(errno.EINVAL)
        entry.pixelformat = list(self.formats)[entry.index]

    def _g_fmt(self, request):
        (request.fmt.pix_mp if self.multiplanar else request.fmt.pix).pixelformat = self.code

    def _s_fmt(self, request):
        if self.is_allocated:
            _raise_errno(errno.EBUSY)
        pix = request.fmt.pix_mp if self.multiplanar else request.fmt.pix
        self.code = pix.pixelformat = pix.pixelformat if pix.pixelformat in self.formats else self.code
        pix.width, pix.height, _, strides = self.formats[self.code]
        for name, value in self.colors.items():
            setattr(pix, name, value)
        for plane, stride in zip(pix.plane_fmt if self.multiplanar else [pix], strides, strict=False):
            plane.bytesperline = stride
        if self.multiplanar:
            pix.num_planes = len(strides)

    def _s_parm(self, request):
        period = request.parm.capture.timeperframe
        period.numerator, period.denominator = 1, self.formats[self.code][2]

    _g_parm = _s_parm

    def _reqbufs(self, request):
        self.is_allocated, self.queued = bool(request.count), []
        request.count = self.BUFFERS if self.is_allocated else 0

    def _planes(self, buffer):
        count = len(self.formats[self.code][3])
        if buffer.index >= self.BUFFERS or (
            self.multiplanar and (not buffer.m.planes or buffer.length < count)
        ):
            _raise_errno(errno.EINVAL)
        if self.multiplanar:
            buffer.length = count
        return list(enumerate(buffer.m.planes[:count] if self.multiplanar else [buffer], 2 * buffer.index))

    def _querybuf(self, buffer):
        for offset, plane in self._planes(buffer):
            plane.length = self.PLANE_BYTES
            setattr(plane.m, "mem_offset" if self.multiplanar else "offset", offset)

    def _qbuf(self, buffer):
        assert buffer.index not in self.queued
        for offset, _ in self._planes(buffer):  # the driver may write at once
            self.memory[offset][:] = b"\x55" * self.PLANE_BYTES
        self.queued.append(buffer.index)

    def _streamon(self, buffer_type):
        assert buffer_type.value == self.type
        self.streaming = True

    def _dqbuf(self, buffer):
        assert self.streaming
        frame, self.filled_count = self.frames.pop(0), max(0, self.filled_count - 1)
        if "errno" in frame:
            _raise_errno(frame["errno"])
        buffer.index = self.queued.pop(0)
        buffer.flags = frame.get("flags", raw.BufferFlag.TIMESTAMP_MONOTONIC)
        buffer.timestamp.set_ns(int(frame.get("seconds", time.monotonic()) * 1e9))
        start = self.DATA_OFFSET if self.multiplanar else 0
        for (offset, plane), content in zip(self._planes(buffer), frame["planes"], strict=True):
            self.memory[offset][start : start + len(content)] = content
            plane.bytesused = start + len(content)
            if self.multiplanar:
                plane.data_offset = start
