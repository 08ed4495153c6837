"""A V4L2 camera as a frame source: stream start-up, timeouts and timestamps."""

import errno
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
from av.video.reformatter import ColorRange

from mlvcd.capture.jitter_buffer import retime_live
from mlvcd.capture.negotiation import rank_formats, select_default_size, set_format
from mlvcd.capture.pixel_formats import PIXEL_FORMATS, JpegUnpacker, RawUnpacker
from mlvcd.capture.source import CapturedFrame, CaptureOptions, select_video_format
from mlvcd.capture.v4l2 import CaptureFormat, CaptureNode, DequeuedBuffer, DeviceFile
from mlvcd.errors import CaptureError
from mlvcd.media.convert import BT601, BT709, FrameConverter
from mlvcd.media.picture import Picture

POLL_SECONDS = 0.2
# A sensor may be slow to deliver its first frame, but does not pause afterwards.
START_TIMEOUT_SECONDS, FRAME_TIMEOUT_SECONDS = 10.0, 3.0
MAX_TIMESTAMP_AGE_SECONDS = 5.0

_ERROR_MESSAGES = {
    errno.EBUSY: "device is busy; another program is using it",
    errno.EACCES: "permission denied; the user must be in the device's group, usually video",
    errno.ENODEV: "device was disconnected",
}


class Camera:
    is_device = True

    def __init__(
        self, path: Path, options: CaptureOptions, open_device: Callable[[Path], DeviceFile] = DeviceFile
    ) -> None:
        self._path = path
        with self._translate_errors():
            self._device = open_device(path)
            try:
                self._node = CaptureNode(self._device)
                self._start_streaming(options)
            except BaseException:
                self._device.close()
                raise

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = _ERROR_MESSAGES.get(error.errno or 0, error.strerror)
            raise CaptureError(f"camera {self._path}: {cause}") from None
        except CaptureError as error:
            raise CaptureError(f"camera {self._path}: {error}") from None

    def _start_streaming(self, options: CaptureOptions) -> None:
        """Start in the best format that fits the bus bandwidth, which only STREAMON checks and reserves."""
        rejected: list[str] = []
        for fourcc in rank_formats(self._node, options):
            if (result := set_format(self._node, fourcc, options)) is None:
                continue
            self._configure(*result, options)
            self._node.allocate_buffers()
            try:
                self._node.start_streaming()
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                self._node.free_buffers()
                rejected.append(PIXEL_FORMATS[fourcc].name)
            else:
                if rejected:
                    self.description += f", as the USB bus has no bandwidth left for {', '.join(rejected)}"
                return
        if not rejected:
            raise CaptureError("the pixel format changed during negotiation")
        raise CaptureError(
            f"the USB bus has no bandwidth left for {', '.join(rejected)}; connect the camera to another USB "
            'controller, or set format = "mjpeg" or a smaller size for every camera on the bus'
        )

    def _configure(self, actual: CaptureFormat, device_fps: Fraction, options: CaptureOptions) -> None:
        pixel_format = PIXEL_FORMATS[actual.fourcc]
        self._unpacker: RawUnpacker | JpegUnpacker
        if pixel_format.bytes_per_pixel:
            self._unpacker = RawUnpacker(pixel_format, actual.size, actual.strides)
            sample = self._unpacker.frame
            sample.colorspace = BT709 if actual.is_bt709 else BT601
            sample.color_range = ColorRange.JPEG if actual.is_full_range else ColorRange.MPEG
        else:  # JPEG fixes the colour space, whatever the driver reports
            self._unpacker = JpegUnpacker()
            sample = av.VideoFrame(*actual.size, "yuvj420p")
            sample.colorspace = BT601
        self.video = select_video_format(sample, select_default_size(self._node, actual), device_fps, options)
        self.description = f"{self._path} ({self._node.card}, {pixel_format.name}, {actual.size})"
        self._converter = FrameConverter(self.video, options.rotation)
        self._frame_seconds = 1 / float(device_fps)

    def stream_frames(self, stop: threading.Event) -> Iterator[CapturedFrame]:
        last_frame_time, base_timeout = time.monotonic(), START_TIMEOUT_SECONDS

        @contextmanager
        def poll_frame(poll_seconds: float) -> Iterator[CapturedFrame | None]:
            nonlocal last_frame_time, base_timeout
            with self._node.dequeue_buffer(min(poll_seconds, POLL_SECONDS)) as buffer:
                now = time.monotonic()
                if buffer is not None and not buffer.is_corrupt:
                    last_frame_time, base_timeout = now, FRAME_TIMEOUT_SECONDS
                    yield CapturedFrame(_get_capture_time(buffer, now), partial(self._convert_buffer, buffer))
                elif now - last_frame_time > (timeout := base_timeout + 2 * self._frame_seconds):
                    raise CaptureError(f"received no picture for {timeout:.0f} s")
                else:
                    yield None

        with self._translate_errors():
            self._node.discard_filled_buffers()  # captured before this call, so stale
            yield from retime_live(poll_frame, self._frame_seconds, stop)

    def _convert_buffer(self, buffer: DequeuedBuffer) -> Picture | None:
        frame = self._unpacker.unpack(buffer.planes)
        return None if frame is None else self._converter.to_picture(frame)

    def close(self) -> None:
        self._node.unmap_buffers()
        self._device.close()


def _get_capture_time(buffer: DequeuedBuffer, now: float) -> float:
    """The driver's timestamp, or `now` if that has wrapped or is from another clock."""
    if buffer.timestamp is not None and -POLL_SECONDS < now - buffer.timestamp < MAX_TIMESTAMP_AGE_SECONDS:
        return buffer.timestamp
    return now
