"""The HTTP request handlers. Work that blocks runs in thread pools, never in the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from urllib.parse import quote

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from mlvcd.control.metrics import render_metrics
from mlvcd.errors import MlvcdError, describe_error
from mlvcd.export.fix_index import SPEED_UNITS
from mlvcd.playback.timeline import Selection
from mlvcd.units.parsing import check_label, parse_integer
from mlvcd.util.thread_pool import create_thread_pool
from mlvcd.web.assets import build_document
from mlvcd.web.daemon_client import DaemonClient
from mlvcd.web.export_jobs import ExportRunner
from mlvcd.web.frame_stream import PARALLEL_GOP_COUNT, FrameStreamer, encode_part
from mlvcd.web.query import find_footage, parse_position, parse_view_range, select_clip
from mlvcd.web.timeline_index import TimelineCache

MAX_STREAMS = 6
STREAM_WRITE_TIMEOUT_SECONDS = 30
LIVE_EXPORT_SECONDS = 30


async def _run_in_pool[T](pool: ThreadPoolExecutor, function: Callable[[], T]) -> T:
    return await asyncio.wrap_future(pool.submit(function))


class RouteHandlers:
    def __init__(self, root: Path, socket_path: Path | None, has_recorder: bool) -> None:
        """If the store `has_recorder`, reading, decoding and exporting run at low priority."""
        self._cache, self._daemon = TimelineCache(root), DaemonClient(root, socket_path, has_recorder)
        self._streamer, self._exports = FrameStreamer(), ExportRunner(has_recorder)
        self._html, self._security_policy = build_document()
        self._stream_count = 0
        # The pools are separate so that a slow card or a hung camera delays no other kind of request.
        self._read_pool = create_thread_pool(2, "read", has_recorder)
        self._decode_pool = create_thread_pool(PARALLEL_GOP_COUNT, "decode", has_recorder)
        self._thumbnail_pool = create_thread_pool(1, "thumbnail", has_recorder)
        self._command_pool = ThreadPoolExecutor(4, "command")
        self._status_pool, self._live_pool = ThreadPoolExecutor(4, "status"), ThreadPoolExecutor(4, "live")

    def list_routes(self) -> list[web.RouteDef]:
        get_route = partial(web.get, allow_head=False)
        return [
            web.get("/", self.get_page),
            web.get("/metrics", self.get_metrics),
            get_route("/api/status", self.get_status),
            get_route("/api/overview", self.get_overview),
            get_route("/api/view", self.get_view),
            get_route("/api/detail", self.get_detail),
            get_route("/api/thumbnail", self.get_thumbnail),
            get_route("/api/frames", self.stream_frames),
            get_route("/api/live", self.get_live_picture),
            get_route("/api/progress", self.get_export_progress),
            get_route("/api/download", self.download_export),
            web.post("/api/lock", self.lock_clip),
            web.post("/api/unlock", self.unlock_event),
            web.post("/api/export", self.start_export),
            web.post("/api/cancel", self.cancel_export),
        ]

    def preload_decoders(self) -> None:
        def decode_one_frame_per_camera() -> None:
            with suppress(MlvcdError, OSError):
                for camera in self._cache.get_index().cameras.values():
                    list(islice(self._streamer.stream_gop(camera, camera.in_counter_order[-1], 0, False), 2))

        self._decode_pool.submit(decode_one_frame_per_camera)

    def close(self) -> None:
        self._exports.close()
        store_pools = self._read_pool, self._decode_pool, self._thumbnail_pool
        for pool in (*store_pools, self._command_pool, self._status_pool, self._live_pool):
            pool.shutdown(wait=False, cancel_futures=True)

    async def get_page(self, _: web.Request) -> web.Response:
        headers = {"Content-Security-Policy": self._security_policy}
        return web.Response(text=self._html, content_type="text/html", headers=headers)

    async def get_metrics(self, _: web.Request) -> web.Response:
        body = render_metrics((await _run_in_pool(self._status_pool, self._daemon.get_state)).status)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def get_status(self, _: web.Request) -> web.Response:
        """Separate from the overview, which a slow or hung card delays."""
        state = await _run_in_pool(self._status_pool, self._daemon.get_state)
        return web.json_response({"recorder": state.response, "fault": state.fault})

    async def get_overview(self, _: web.Request) -> web.Response:
        try:
            fields = await _run_in_pool(self._read_pool, lambda: self._cache.get_index().describe_store())
        except (MlvcdError, OSError) as error:
            fields = {"cameras": [], "events": [], "fault": describe_error(error)}
        return web.json_response({**fields, "fault": fields.get("fault"), "store": str(self._cache.root)})

    async def get_view(self, request: web.Request) -> web.Response:
        start, stop = parse_view_range(request.query)
        view = await _run_in_pool(self._read_pool, lambda: self._cache.get_last().describe_view(start, stop))
        return web.json_response(view)

    async def get_detail(self, request: web.Request) -> web.Response:
        start, stop = parse_view_range(request.query)
        detail = await _run_in_pool(self._read_pool, lambda: self._cache.get_last().read_detail(start, stop))
        return web.json_response(detail)

    async def get_thumbnail(self, request: web.Request) -> web.Response:
        def read_jpeg() -> bytes:
            _, segment, timestamp = find_footage(request.query, self._cache.get_last())
            if segment is None:
                raise MlvcdError(f"the camera has no footage at timestamp {timestamp:.3f}")
            return self._streamer.get_thumbnail(segment, timestamp)

        jpeg = await _run_in_pool(self._thumbnail_pool, read_jpeg)
        return web.Response(body=jpeg, content_type="image/jpeg")

    async def get_live_picture(self, request: web.Request) -> web.Response:
        camera = request.query.get("camera", "")
        jpeg = await _run_in_pool(self._live_pool, lambda: self._daemon.get_snapshot(camera))
        return web.Response(body=jpeg, content_type="image/jpeg")

    async def stream_frames(self, request: web.Request) -> web.StreamResponse:
        query = request.query
        footage = await _run_in_pool(self._decode_pool, lambda: find_footage(query, self._cache.get_last()))
        if footage[1] is None:  # the segment may be newer than the cached index
            footage = await _run_in_pool(
                self._read_pool, lambda: find_footage(query, self._cache.get_index())
            )
        camera, segment, timestamp = footage
        if segment is None:
            return web.Response(body=encode_part({"gap": camera.describe_gap(timestamp)}))
        if self._stream_count >= MAX_STREAMS:
            raise web.HTTPTooManyRequests(text=f"the limit of {MAX_STREAMS} concurrent streams is reached")
        parts = self._streamer.stream_gop(camera, segment, timestamp, "exact" in query)
        response = web.StreamResponse()
        self._stream_count += 1
        try:
            while (part := await _run_in_pool(self._decode_pool, lambda: next(parts, None))) is not None:
                if not response.prepared:
                    await response.prepare(request)
                await asyncio.wait_for(response.write(part), STREAM_WRITE_TIMEOUT_SECONDS)
        except OSError, MlvcdError:
            if not response.prepared:
                raise
            response.force_close()
        finally:
            self._stream_count -= 1
        return response

    async def _modify_store[T](self, modify: Callable[[], T]) -> T:
        def modify_and_invalidate() -> T:
            try:
                return modify()
            finally:
                self._cache.invalidate_index()

        return await _run_in_pool(self._command_pool, modify_and_invalidate)

    async def lock_clip(self, request: web.Request) -> web.Response:
        query, label = request.query, check_label(request.query.get("label"))

        def create_event() -> int:
            if "live" in query:
                return self._daemon.lock_current_time(label)
            index = self._cache.get_index()
            timestamp = parse_position(query, "at", index).timestamp
            return self._daemon.lock_selection(select_clip(query, index), timestamp, label)

        return web.json_response({"event": await self._modify_store(create_event)})

    async def unlock_event(self, request: web.Request) -> web.Response:
        event_id = parse_integer(request.query.get("event", ""), 10**18)
        await self._modify_store(lambda: self._daemon.unlock_event(event_id))
        return web.json_response({})

    def _select_latest_footage(self, camera: str) -> Selection:
        self._daemon.check_recording(camera)
        self._cache.invalidate_index()
        index = self._cache.get_index()
        stop = index.get_camera(camera).in_counter_order[-1].end
        return index.timeline.select_time_range(stop - LIVE_EXPORT_SECONDS, stop, include_undated=True)

    async def start_export(self, request: web.Request) -> web.Response:
        query = request.query
        kind, camera, unit = query.get("kind", ""), query.get("camera", ""), query.get("speed")
        if "live" in query:
            clip = await _run_in_pool(self._command_pool, lambda: self._select_latest_footage(camera))
        else:
            clip = await _run_in_pool(self._read_pool, lambda: select_clip(query, self._cache.get_index()))
        if kind != "zip" and not (clip := clip.select_camera(camera)).segments:
            raise MlvcdError(f"camera {camera[:40]!r} has no footage in the selected range")
        options = "burn" in query, unit if unit in SPEED_UNITS else None
        job = await _run_in_pool(self._command_pool, lambda: self._exports.start_job(clip, kind, *options))
        return web.json_response(job.to_json())

    async def get_export_progress(self, _: web.Request) -> web.Response:
        job = self._exports.current_job
        return web.json_response(job and job.to_json())

    async def cancel_export(self, _: web.Request) -> web.Response:
        await _run_in_pool(self._command_pool, self._exports.cancel_job)
        return web.json_response({})

    async def download_export(self, request: web.Request) -> web.FileResponse:
        job, job_id = self._exports.current_job, request.query.get("id", "")
        if not (job and job.id == job_id and job.is_finished) or job.error:
            raise web.HTTPNotFound(text=f"no finished export has the id {job_id[:40]!r}")
        disposition = f"attachment; filename*=UTF-8''{quote(job.file_name)}"
        return web.FileResponse(job.path, headers={"Content-Disposition": disposition})
