"""Requests from the control socket that a camera's next frame fulfils."""

import threading
from concurrent.futures import Future

from mlvcd.media.picture import Picture, VideoFormat

type KeyframeFuture = Future[tuple[str, int]]  # the segment's file name, and the record number in it


class PendingRequest[T]:
    """Thread-safe. All clients that submit before the next `take_future` share one future."""

    def __init__(self) -> None:
        self.future: Future[T] | None = None
        self._lock = threading.Lock()

    def submit(self) -> Future[T]:
        with self._lock:
            if self.future is None:
                self.future = Future()
                self.future.set_running_or_notify_cancel()  # prevents cancellation by any one client
            return self.future

    def take_future(self) -> Future[T] | None:
        with self._lock:
            future, self.future = self.future, None
        return future


class SnapshotRequest(PendingRequest[tuple[Picture, VideoFormat]]):
    def deliver_picture(self, picture: Picture, video: VideoFormat) -> None:
        if future := self.take_future():
            future.set_result((Picture(*(plane.copy() for plane in picture)), video))
