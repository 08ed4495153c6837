"""Opens and records one camera, and restarts its pipeline after a fault of the camera or the store."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

from mlvcd.capture.device_resolver import DeviceResolver
from mlvcd.capture.source import CaptureOptions, FrameSource
from mlvcd.codec.container import Header
from mlvcd.codec.gop import Gop
from mlvcd.config.schema import CameraConfig
from mlvcd.config.settings import CodecConfig
from mlvcd.errors import BackendError, CaptureError, StoreError, UsageError, describe_error
from mlvcd.inference.backends import CPU, Backend
from mlvcd.inference.frame_encoder import FrameEncoder
from mlvcd.media.picture import VideoFormat
from mlvcd.model.package import Model
from mlvcd.service.backend_selector import BackendSelector
from mlvcd.service.camera_preview import CameraPreview
from mlvcd.service.pipeline.pipeline import Pipeline
from mlvcd.service.pipeline.stats import CameraStats
from mlvcd.service.store_worker import StoreWorker
from mlvcd.service.triggers.manager import TriggerManager
from mlvcd.store.segments.writer import SegmentWriter
from mlvcd.store.store import Store

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5


class NpuFailureError(BackendError):
    """Consecutive jobs failed while recording. The back end is selected again."""


@dataclass(frozen=True)
class CameraDependencies:
    model: Model
    store: StoreWorker
    triggers: TriggerManager
    resolver: DeviceResolver
    open_source: Callable[[str, CaptureOptions], FrameSource]


class CameraWorker:
    def __init__(
        self, camera: CameraConfig, codec_config: CodecConfig, shared: CameraDependencies, stats: CameraStats
    ) -> None:
        self.camera, self.codec_config, self.stats = camera, codec_config, stats
        self.description = camera.source
        self.video: VideoFormat | None = None
        self.has_ended = False
        self.is_finished = False  # the file source has ended
        self.error: BaseException | None = None  # the most recent error
        self._shared = shared
        self._initial_coded_count = stats.coded_count  # at the start of the current attempt
        self._source: FrameSource | None = None
        self._pipeline: Pipeline | None = None
        self._stop_event = threading.Event()
        self._preview = CameraPreview(stats.snapshot_request, shared.store, self._reopen_source)
        self._selector = BackendSelector(camera.name, shared.model, self._stop_pipeline)

    @property
    def backend(self) -> Backend | None:
        return self._selector.backend

    @property
    def camera_fault(self) -> str | None:
        """Why snapshots are unavailable. A fault of the store does not prevent them."""
        error = None if self.is_recording or self._preview.is_available else self.error
        return describe_error(error) if error and not isinstance(error, StoreError) else None

    @property
    def fault(self) -> str | None:
        """Why the camera is not recording, if known. An error persists until the next frame is written."""
        pipeline, error = self._pipeline, None if self.is_recording else self.error
        cause = describe_error(error) if error else None
        disk_fault = pipeline.write_stage.stall_detector.fault if pipeline else self._shared.store.fault
        return self.camera_fault or disk_fault or cause

    @property
    def is_recording(self) -> bool:
        return self.stats.coded_count > self._initial_coded_count

    @property
    def frame_seconds(self) -> float:
        """The frame interval of the current segment."""
        pipeline, video = self._pipeline, self.video
        return float(1 / (pipeline.capture_stage.grid.fps if pipeline else video.fps if video else 1))

    def stop(self) -> None:
        self._stop_event.set()
        self._stop_pipeline()

    def _stop_pipeline(self) -> None:
        if pipeline := self._pipeline:
            pipeline.stop()

    def run(self) -> None:
        """Record until `stop` or the end of a file source. Raises only errors that a retry cannot fix."""
        try:
            while not self._stop_event.is_set():
                try:
                    self._run_attempt()
                    if self._selector.has_replacement:
                        continue
                    self.error, self.is_finished = None, not self._stop_event.is_set()
                    return
                except (CaptureError, StoreError, UsageError, OSError, NpuFailureError) as error:
                    self.stats.fault_count += self.is_recording
                    # The traceback would keep the camera's buffers mapped.
                    self.error, self._initial_coded_count = _strip_traceback(error), self.stats.coded_count
                if self._source and self._source.is_device:
                    self._close_source()
                elif self._source and not isinstance(self.error, StoreError | NpuFailureError):
                    self.is_finished = True
                    return
                self._stop_event.wait(RETRY_SECONDS)
        finally:
            self._selector.cancel_retry()
            self._close_source()
            self.has_ended = True

    def _close_source(self) -> None:
        source, self._source = self._source, None
        if source:
            source.close()

    def _run_attempt(self) -> None:
        source = self._source or self._open_source()
        backend = self._selector.select_backend(source.video.size, self.codec_config)
        with self._preview.serve_snapshots(), self._shared.store.acquire_store(self._stop_event) as store:
            if store:
                if self._preview.stop():
                    source = self._reopen_source()
                    backend = self._selector.select_backend(source.video.size, self.codec_config)
                self._run_pipeline(source, backend, store)

    def _reopen_source(self) -> FrameSource:
        self._close_source()
        return self._open_source()

    def _open_source(self) -> FrameSource:
        camera, resolver = self.camera, self._shared.resolver
        node = resolver.resolve_path(camera.name)
        source = self._source = self._shared.open_source(node, camera.capture_options)
        resolver.register_device(camera.name, node)
        video = source.video
        if (self.description, self.video) != (source.description, video):
            log.info("%s: %s at %s, %.4g fps", camera.name, source.description, video.size, video.fps)
        self.description, self.video = source.description, video
        return source

    def _run_pipeline(self, source: FrameSource, backend: Backend, store: Store) -> None:
        config = self.codec_config
        gop = Gop(config.gop, config.ltr_start, config.ltr_period)
        header = Header(source.video, backend.model.id, config.q, gop, nonce=0, bands=backend.bands)
        writer = SegmentWriter(store, header, self.stats.writer)
        encoder = FrameEncoder(backend, gop, initial_bytes=self.stats.writer.byte_count)
        observer = self._shared.triggers.create_observer(encoder.encoder.payload.shapes)
        pipeline = Pipeline(source, encoder, lambda: self.codec_config, writer, self.stats, observer)
        self._pipeline = pipeline
        try:
            if not (self._stop_event.is_set() or self._selector.has_replacement):
                pipeline.run()
        finally:
            self._pipeline = None
        if isinstance(pipeline.error, BackendError) and backend.name != CPU:
            self._selector.mark_failed()
            raise NpuFailureError(str(pipeline.error))
        if pipeline.error:
            raise pipeline.error
        if not (self.is_recording or self._stop_event.is_set() or self._selector.has_replacement):
            raise CaptureError(f"{source.description} sent no usable frame")


def _strip_traceback(error: Exception) -> Exception:
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None)
