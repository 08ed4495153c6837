"""Retimes a live source with a bounded delay. A frame that is on time passes at once, and is not copied."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from mlvcd.capture.frame_grid import SLOT_TOLERANCE
from mlvcd.capture.retimer import Retimer
from mlvcd.capture.source import CapturedFrame
from mlvcd.errors import CaptureError
from mlvcd.media.picture import Picture

MAX_HOLD_SECONDS = 0.25  # for lookahead; a power cut loses whatever is held
MAX_HELD_FRAMES = 32
# A burst leaves at this spacing, in periods, as the encoder's queue holds only a few frames.
RELEASE_SPACING = 0.75

type Poll = Callable[[float], AbstractContextManager[CapturedFrame | None]]
"""Yields the next frame, or None after a timeout in seconds. A missing timestamp is NaN."""


@dataclass(slots=True)
class _HeldFrame:
    get_picture: Callable[[], Picture | None]

    def detach(self) -> None:
        """Copy the picture out of the source's buffer."""
        picture = self.get_picture()
        copy = picture and Picture(*(plane.copy() for plane in picture))
        self.get_picture = lambda: copy


class JitterBuffer:
    """The caller passes the current time to each method."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._retimer: Retimer[_HeldFrame] = Retimer(period, MAX_HELD_FRAMES)
        self._deadlines: deque[float] = deque()  # of the frames in the retimer
        self._ready: deque[tuple[float, _HeldFrame]] = deque()
        self._next_release = -math.inf

    def get_timeout(self, now: float) -> float:
        """Seconds until `update` is due without a new frame; infinite if nothing is held."""
        release = self._next_release if self._ready else math.inf
        return max(0.0, min(release, self._deadlines[0] if self._deadlines else math.inf) - now)

    def update(self, capture: CapturedFrame | None, now: float) -> list[CapturedFrame]:
        """The frames that are due. They are valid only as long as `capture` is."""
        frame = capture and _HeldFrame(capture.get_picture)
        is_idle = not (self._deadlines or self._ready)
        if capture and frame:
            self._retimer.push(frame, None if math.isnan(capture.timestamp) else capture.timestamp, now)
            self._deadlines.append(now + MAX_HOLD_SECONDS)
        while self._deadlines and (retimed := self._retimer.pop(force=now >= self._deadlines[0])):
            self._deadlines.popleft()
            if retimed.seconds is None:
                frame = None if retimed.item is frame else frame
            elif is_idle and retimed.lag <= SLOT_TOLERANCE * self._period:
                self._next_release = now + RELEASE_SPACING * self._period
                return [CapturedFrame(retimed.seconds, retimed.item.get_picture)]
            else:
                self._ready.append((retimed.seconds, retimed.item))
        if frame:
            frame.detach()
        due = []
        while self._ready and (now >= self._next_release or len(self._ready) > MAX_HELD_FRAMES):
            seconds, released = self._ready.popleft()
            due.append(CapturedFrame(seconds, released.get_picture))
            self._next_release = now + RELEASE_SPACING * self._period
        return due


def retime_live(poll: Poll, period: float, stop: threading.Event) -> Iterator[CapturedFrame]:
    """Yield the frames of `poll` on `time.monotonic`. Held frames are flushed after a stop or a failure."""
    buffer = JitterBuffer(period)
    try:
        while not stop.is_set():
            with poll(buffer.get_timeout(time.monotonic())) as capture:
                yield from buffer.update(capture, time.monotonic())
    except CaptureError, OSError:
        yield from _drain_buffer(buffer)
        raise
    yield from _drain_buffer(buffer)


def _drain_buffer(buffer: JitterBuffer) -> Iterator[CapturedFrame]:
    now = time.monotonic()
    while (timeout := buffer.get_timeout(now)) < math.inf:
        time.sleep(min(timeout, MAX_HOLD_SECONDS))
        now = math.nextafter(now + timeout, math.inf)
        yield from buffer.update(None, now)
