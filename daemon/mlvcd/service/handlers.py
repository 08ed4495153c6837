"""Handlers of the control commands that act on the cameras or the store."""

import asyncio
from base64 import b64encode
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from mlvcd.config.loader import parse_live_setting
from mlvcd.control import messages
from mlvcd.control.server import Command
from mlvcd.errors import MlvcdError, UsageError
from mlvcd.media.jpeg import FULL_QSCALE, PREVIEW_QSCALE, JpegEncoder
from mlvcd.media.picture import Picture, VideoFormat
from mlvcd.service.application import Application
from mlvcd.service.pending_locks import RangeRequest
from mlvcd.store.events.event import FootageRange
from mlvcd.store.layout import normalize_camera_name
from mlvcd.units.formatting import format_utc
from mlvcd.units.limits import MAX_SIZE, MIN_DIMENSION
from mlvcd.units.parsing import check_label, parse_event_id, parse_integer

TIMEOUT_SECONDS = 30


def _encode_snapshot(picture: Picture, video: VideoFormat, max_width: int | None) -> tuple[int, int, str]:
    encoder = JpegEncoder(video, max_width, PREVIEW_QSCALE if max_width else FULL_QSCALE)
    width, height = encoder.size
    return width, height, b64encode(encoder.encode(picture)).decode()


class CommandHandlers:
    def __init__(self, app: Application) -> None:
        self._app = app
        self._closed = asyncio.Event()
        # One thread limits snapshots to one core. It shares the GIL with the pipeline, so it must not have
        # a low priority.
        self._jpeg_executor = ThreadPoolExecutor(1, "snapshot")
        self.commands = {
            "idr": Command(self._force_keyframe),
            "lock": Command(self._lock_footage, ("label", "footage")),
            "unlock": Command(self._unlock_events, ("event",)),
            "set": Command(self._set_parameter, ("setting", "value")),
            "snapshot": Command(self._take_snapshot, ("camera", "width")),
        }

    def close(self) -> None:
        self._closed.set()
        self._jpeg_executor.shutdown(wait=False, cancel_futures=True)

    async def _wait_for_results[T](self, command: str, futures: list[Future[T]], consequence: str) -> list[T]:
        """`consequence` tells the user what happens to the request after a timeout."""
        results = asyncio.gather(*map(asyncio.wrap_future, futures))
        closed = asyncio.create_task(self._closed.wait())
        awaitables: list[asyncio.Future[Any]] = [results, closed]
        try:
            await asyncio.wait(awaitables, timeout=TIMEOUT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if results.done():
                return results.result()
        finally:
            results.add_done_callback(lambda done: done.cancelled() or done.exception())
            results.cancel()
            closed.cancel()
        if self._closed.is_set():
            raise MlvcdError(f"the recorder stopped before {command} completed")
        raise MlvcdError(f"{command} timed out after {TIMEOUT_SECONDS} s; {consequence}")

    async def _force_keyframe(self) -> messages.IdrResponse:
        consequence, workers = "the next frame will be a keyframe", self._app.cameras
        names = [name for name, worker in workers.items() if not (worker.fault or worker.has_ended)]
        if not names:
            fault = next(iter(workers.values())).fault
            raise MlvcdError(f"nothing is being recorded: {fault}; {consequence}")
        futures = [workers[name].stats.keyframe_request.submit() for name in names]
        keyframes = zip(names, await self._wait_for_results("idr", futures, consequence), strict=True)
        cameras = [messages.KeyframeLocation(name, file, number) for name, (file, number) in keyframes]
        return messages.IdrResponse(cameras[0].camera, cameras[0].segment, cameras[0].frame, cameras)

    async def _lock_footage(self, label: object = None, footage: object = None) -> messages.LockResponse:
        app, store = self._app, self._app.store
        consequence = "the footage will be locked once the store is back"
        if footage is None:
            future = store.request_lock(app.triggers.create_lock_request("manual", check_label(label)))
        else:
            future = store.request_lock(RangeRequest(FootageRange.parse(footage), check_label(label)))
        if (fault := store.fault) and not future.done():
            (cause,) = await self._wait_for_results("lock", [store.pending.save_requests()], consequence)
            condition = f", unless the recorder stops first: {cause}" if cause else ""
            raise MlvcdError(f"{fault}; {consequence}{condition}")
        (event,) = await self._wait_for_results("lock", [future], consequence)
        window = () if footage else (app.config.retention.before, app.config.retention.after)
        return messages.LockResponse(event.id, event.label, format_utc(event.get_utc(None)), *window)

    async def _unlock_events(self, event: object = None) -> messages.UnlockResponse:
        store, selector = self._app.store, None if event is None else parse_event_id(str(event))
        if store.fault:
            raise MlvcdError(store.fault)
        future = store.request_unlock(selector if isinstance(selector, int) else None, selector == "all")
        (events,) = await self._wait_for_results("unlock", [future], "it stays queued for the store")
        return messages.UnlockResponse(events)

    async def _set_parameter(self, setting: object = "", value: object = None) -> messages.SetResponse:
        name, _, rest = " ".join(str(setting).split()).partition(" ")
        self._app.override_codec_config(**parse_live_setting(name, rest if value is None else value))
        codec = self._app.config.codec
        return messages.SetResponse(codec.q, codec.bitrate or None, codec.gop)

    async def _take_snapshot(self, camera: object = None, width: object = None) -> messages.SnapshotResponse:
        workers = self._app.cameras
        name = next(iter(workers)) if camera is None else normalize_camera_name(str(camera))
        max_width = None if width is None else parse_integer(str(width), MAX_SIZE[0], MIN_DIMENSION)
        if name not in workers:
            raise UsageError(f"there is no camera {name[:40]!r}; the cameras are {', '.join(workers)}")
        if (fault := workers[name].camera_fault) or workers[name].has_ended:
            raise MlvcdError(f"{name} has no snapshot: {fault or 'its file has ended'}")
        future = workers[name].stats.snapshot_request.submit()
        ((picture, video),) = await self._wait_for_results("snapshot", [future], "no frame arrived")
        clock = self._app.clock
        time = format_utc(clock.get_offset().to_utc(clock.get_uptime()))
        if self._closed.is_set():
            raise MlvcdError("the recorder has stopped")
        jpeg = self._jpeg_executor.submit(_encode_snapshot, picture, video, max_width)
        return messages.SnapshotResponse(name, time, *await asyncio.wrap_future(jpeg))
