"""Serves snapshots while the store is unavailable, so that a camera can be aimed without a store."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mlvcd.capture.source import FrameSource
from mlvcd.errors import CaptureError, MlvcdError, describe_error
from mlvcd.service.pipeline.requests import SnapshotRequest
from mlvcd.service.store_worker import StoreWorker

POLL_SECONDS = 0.05
EXPOSURE_SECONDS = 0.5  # a device's first frames precede its automatic exposure
IDLE_TIMEOUT_SECONDS = 10


class CameraPreview:
    """The source streams only on request, so that an ordinary start never has to reopen it.

    A source cannot resume a stream. `reopen_source` closes the worker's source and opens it again, and is
    called from the preview's thread only between `serve_snapshots` and `stop`.
    """

    def __init__(
        self, request: SnapshotRequest, store: StoreWorker, reopen_source: Callable[[], FrameSource]
    ) -> None:
        self._request, self._store, self._reopen_source = request, store, reopen_source
        self._stop_event = threading.Event()
        self._thread: threading.Thread | None = None
        self._has_used_source = False

    @property
    def is_available(self) -> bool:
        """Whether the camera has opened, and only a fault of the store keeps it from recording."""
        return self._thread is not None and self._store.fault is not None

    @contextmanager
    def serve_snapshots(self) -> Iterator[None]:
        self._stop_event.clear()
        self._has_used_source = False
        self._thread = threading.Thread(target=self._poll_requests, name="preview", daemon=True)
        self._thread.start()
        try:
            yield
        finally:
            self.stop()

    def stop(self) -> bool:
        """Returns whether the source was used, and so must be reopened before recording."""
        self._stop_event.set()
        if self._thread:
            self._thread.join()
        self._thread = None
        return self._has_used_source

    def _poll_requests(self) -> None:
        while not self._stop_event.wait(POLL_SECONDS):
            if self._request.future and self._store.fault:
                self._has_used_source = True
                try:
                    self._stream_until_idle(self._reopen_source())
                except (MlvcdError, OSError) as error:
                    if future := self._request.take_future():
                        future.set_exception(CaptureError(describe_error(error)))

    def _stream_until_idle(self, source: FrameSource) -> None:
        ready_time = deadline = None
        for capture in source.stream_frames(self._stop_event):
            if ready_time is None or deadline is None:
                ready_time = capture.timestamp + (EXPOSURE_SECONDS if source.is_device else 0)
                deadline = ready_time + IDLE_TIMEOUT_SECONDS
            if not self._request.future:
                if capture.timestamp > deadline:
                    return
            elif capture.timestamp >= ready_time and (picture := capture.get_picture()):
                deadline = capture.timestamp + IDLE_TIMEOUT_SECONDS
                self._request.deliver_picture(picture, source.video)
