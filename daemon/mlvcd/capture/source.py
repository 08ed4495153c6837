"""The frame source protocol, its options, and the selection of the recorded format."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple, Protocol

from mlvcd.errors import CaptureError, UsageError
from mlvcd.media.picture import Picture, VideoFormat
from mlvcd.units.limits import MAX_FPS, check_fps
from mlvcd.units.size import Size

if TYPE_CHECKING:
    from av import VideoFrame

DEFAULT_FPS = Fraction(30)


class CapturedFrame(NamedTuple):
    """A captured frame. Conversion is lazy, so a dropped frame is never converted."""

    timestamp: float
    get_picture: Callable[[], Picture | None]  # None if corrupt; valid until the next frame


@dataclass(frozen=True)
class CaptureOptions:
    """Capture settings. None selects the source's default."""

    size: Size | None = None  # after rotation
    fps: Fraction | None = None
    rotation: int = 0  # degrees clockwise
    pixel_format: str | None = None  # cameras only
    loop: bool = False  # files only


class FrameSource(Protocol):
    description: str
    is_device: bool  # a device is reopened after a fault

    @property
    def video(self) -> VideoFormat: ...

    def stream_frames(self, stop: threading.Event) -> Iterator[CapturedFrame]:
        """Yield frames in real time, until `stop` is set or the source ends.

        Timestamps are on `time.monotonic`, and a `Retimer` has repaired those of external origin.
        """

    def close(self) -> None: ...


def select_video_format(first: VideoFrame, size: Size, fps: Fraction, options: CaptureOptions) -> VideoFormat:
    """Return the format in which to record a source, given its `first` frame, native `size` and `fps`."""
    from mlvcd.media.convert import rotate_size, round_to_even, select_color_format  # slow to import

    size = options.size or rotate_size(round_to_even(size), options.rotation)
    try:
        size.check_limits()
    except UsageError as error:
        raise CaptureError(f"{error}; set a size to scale to") from None
    return VideoFormat(size, check_fps(min(fps, options.fps or MAX_FPS)), *select_color_format(first))


def pace_frames(frames: Iterable[CapturedFrame], stop: threading.Event) -> Iterator[CapturedFrame]:
    """Yield `frames`, whose timestamps start at zero, in real time."""
    start = time.monotonic()
    for frame in frames:
        deadline = start + frame.timestamp
        if stop.wait(deadline - time.monotonic()):
            return
        yield CapturedFrame(deadline, frame.get_picture)
