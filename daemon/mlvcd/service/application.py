"""Starts, reconfigures and stops the store worker, the camera workers, the sensors and the web process."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlvcd.capture.device_resolver import DeviceResolver
from mlvcd.capture.factory import open_source
from mlvcd.capture.source import CaptureOptions, FrameSource
from mlvcd.config.schema import CameraConfig
from mlvcd.config.settings import Config
from mlvcd.errors import MlvcdError, UsageError
from mlvcd.inference.backends import open_backend
from mlvcd.model.catalog import load_model
from mlvcd.sensors.base import Sensor
from mlvcd.sensors.button import Button
from mlvcd.sensors.gps import GpsReceiver
from mlvcd.service.camera_worker import CameraDependencies, CameraWorker
from mlvcd.service.device_key import check_key_outside_store, get_default_key_path, load_signing_key
from mlvcd.service.event_dispatcher import EventDispatcher
from mlvcd.service.pending_locks import PendingLocks
from mlvcd.service.pipeline.stats import CameraStats
from mlvcd.service.store_worker import StoreWorker
from mlvcd.service.triggers.manager import TriggerManager
from mlvcd.service.web_process import WebProcess
from mlvcd.store.disk import Disk
from mlvcd.store.layout import create_store
from mlvcd.store.retention.policy import RetentionPolicy
from mlvcd.store.segments.entries import QueuedEntry
from mlvcd.store.store import Store
from mlvcd.units.parsing import ListenAddress
from mlvcd.units.size import Size
from mlvcd.util.clock import Clock

DEFAULT_CAMERA_SIZE = Size(1280, 720)


class Application:
    """Owned by the main thread. Cameras start in `apply_config`, and the store opens in `start_store`."""

    def __init__(
        self,
        config: Config,
        root: Path,
        create: bool,
        clock: Clock | None = None,
        disk: Disk | None = None,
        source_factory: Callable[[str, CaptureOptions], FrameSource] = open_source,
    ) -> None:
        key_path = self._key_path = config.key or get_default_key_path()
        check_key_outside_store(key_path, root)
        self.config, self.clock, self.model = config, clock or Clock(), load_model(config.model)
        self.key, self.key_fault = load_signing_key(key_path)
        self.cameras: dict[str, CameraWorker] = {}
        self.sensors: list[Sensor] = []
        self.web_process: WebProcess | None = None
        self.error: BaseException | None = None  # a fatal error of a worker
        self.dispatcher = EventDispatcher(
            lambda fix: self.triggers.handle_gps_fix(fix), self._queue_journal_entry
        )
        pending = PendingLocks(key_path.parent, root, self.clock)
        self.store = StoreWorker(root, self._open_store, config.retention, self.dispatcher, pending)
        self.triggers: TriggerManager = TriggerManager(config, self.clock, self.store.request_lock)
        self._should_create, self._disk = create, disk
        self._shared = CameraDependencies(
            self.model, self.store, self.triggers, DeviceResolver(), source_factory
        )
        self._threads: dict[CameraWorker | StoreWorker, threading.Thread] = {}

    def _open_store(self, policy: RetentionPolicy) -> Store:
        """Runs in the store thread."""
        root = self.store.root
        if self._should_create:  # only at start-up: later, a missing store means that the card was removed
            create_store(root)
            self._should_create = False
        with ExitStack() as stack:
            names = [camera.name for camera in self.config.cameras]
            store = stack.enter_context(closing(Store(root, names, self.key, policy, self.clock, self._disk)))
            store.save_decoder(self.model)
            stack.pop_all()
        return store

    def _queue_journal_entry(self, entry: QueuedEntry) -> None:
        """Thread-safe. Skips cameras with a fault, where a delayed entry would get the wrong frame number."""
        for worker in self.cameras.values():
            if worker.fault is None:
                worker.stats.writer.pending_entries.append(entry)

    def _start_worker(self, worker: CameraWorker | StoreWorker, name: str) -> None:
        def run_worker() -> None:
            try:
                worker.run()
            except BaseException as error:
                self.error = self.error or error

        self._threads[worker] = threading.Thread(target=run_worker, name=name, daemon=True)
        self._threads[worker].start()

    async def _stop_workers(self, *workers: CameraWorker | StoreWorker) -> None:
        for worker in workers:
            worker.stop()
        for worker in workers:
            while worker in self._threads and self._threads[worker].is_alive():
                await asyncio.sleep(0.005)
            self._threads.pop(worker, None)

    def start_store(self) -> None:
        if self.store not in self._threads:
            self._start_worker(self.store, "store")

    async def apply_config(self, config: Config) -> list[str]:
        """Returns the names of the cameras that it started. Unaffected cameras continue to record."""
        old, previous = self.config, self.cameras
        for key, is_changed in {
            "store.path": config.store != old.store,
            "codec.model": config.model != old.model,
            "evidence.key": config.key != old.key,
            "control.socket": config.socket != old.socket,
        }.items():
            if is_changed:
                raise UsageError(f"{key} cannot change without a restart; nothing was changed")
        kept = {
            name: worker
            for name, worker in previous.items()
            if worker.camera in config.cameras and not worker.codec_config.needs_restart_for(config.codec)
        }
        started = [camera for camera in config.cameras if camera.name not in kept]
        if previous:
            await asyncio.to_thread(self._check_backend, config, set(map(self._predict_size, started)))
        self.config = self.triggers.config = config
        self.store.policy, self.dispatcher.alerts.command = config.retention, config.alert_command
        if config.sensors != old.sensors or not self.sensors:
            await self._close_sensors()
            self._open_sensors()
        await self._stop_workers(*(worker for name, worker in previous.items() if name not in kept))
        self._shared.resolver.set_sources({camera.name: camera.source for camera in config.cameras})
        cameras = {}
        for camera in config.cameras:
            name = camera.name
            stats = previous[name].stats if name in previous else CameraStats(name)
            cameras[name] = kept.get(name) or CameraWorker(camera, config.codec, self._shared, stats)
            cameras[name].codec_config = config.codec
        self.cameras = cameras
        for camera in started:
            self._start_worker(cameras[camera.name], camera.name)
        return [camera.name for camera in started]

    def _predict_size(self, camera: CameraConfig) -> Size:
        """The size that `camera` will record at, as far as that is known without opening it."""
        if camera.size:
            return camera.size
        size, rotation = DEFAULT_CAMERA_SIZE, 0
        for worker in self.cameras.values():
            if worker.video and worker.camera.source == camera.source and not worker.camera.size:
                size, rotation = worker.video.size, worker.camera.rotation
        return Size(size.height, size.width) if (camera.rotation - rotation) % 180 else size

    def _check_backend(self, config: Config, sizes: set[Size]) -> None:
        """A back end that fails to open would end the recording, so a reload opens it first."""
        codec = config.codec
        for size in sizes:
            try:
                open_backend(self.model, "encoder", size, codec.backend, codec.bands, codec.threads)
            except MlvcdError as error:
                cause = f'codec.backend = "{codec.backend}" cannot record {size}: {error}'
                raise UsageError(f"{cause}; nothing was changed") from None

    def override_codec_config(self, **fields: Any) -> None:
        """The values apply until the next reload or restart."""
        codec_config = replace(self.config.codec, **fields)
        self.config = self.triggers.config = replace(self.config, codec=codec_config)
        for worker in self.cameras.values():
            worker.codec_config = replace(worker.codec_config, **fields)

    def _open_sensors(self) -> None:
        config = self.config.sensors
        if config.gps_device:
            self.sensors.append(
                GpsReceiver(config.gps_device, config.gps_baud, self.dispatcher.handle_gps_fix)
            )
        if config.button_device:
            self.sensors.append(
                Button(config.button_device, config.button_code, self.triggers.handle_button_press)
            )
        for sensor in self.sensors:
            sensor.start()

    async def _close_sensors(self) -> None:
        while self.sensors:
            await asyncio.to_thread(self.sensors.pop().close)

    async def stop(self) -> None:
        """Queued frames and lock requests are written first."""
        await self._stop_workers(*self.cameras.values())
        await self._close_sensors()
        await self._stop_workers(self.store)
        await self.update_web_process(None, None)

    async def update_web_process(self, address: ListenAddress | None, control_socket: Path | None) -> None:
        if self.web_process and self.web_process.listen_address != address:
            process, self.web_process = self.web_process, None
            await asyncio.to_thread(process.close)
        if address and control_socket and not self.web_process:
            self.web_process = WebProcess(address, self.store.root, control_socket, self._key_path.parent)
            self.web_process.start()
