"""Builds the response to the `status` command."""

import os
import time
from typing import Any

from msgspec import convert, structs

from mlvcd import __version__
from mlvcd.codec import is_compiled
from mlvcd.control.messages import CameraStatus, GpsStatus, SpaceStatus, StatusResponse, SyncStatus
from mlvcd.service.application import Application
from mlvcd.service.camera_worker import CameraWorker
from mlvcd.service.health import HealthMonitor
from mlvcd.units.formatting import format_model_id, format_utc


def _build_camera_status(worker: CameraWorker, health: HealthMonitor) -> CameraStatus:
    stats, writer, video, backend = worker.stats, worker.stats.writer, worker.video, worker.backend
    return CameraStatus(
        camera=worker.camera.name,
        state=health.get_state(worker),
        fault=health.get_fault(worker),
        source=worker.description,
        width=video.size.width if video else None,
        height=video.size.height if video else None,
        fps=float(video.fps) if video else None,
        current_fps=round(stats.limiter.ratio / worker.frame_seconds, 3) if video else None,
        backend=backend.name if backend else None,
        backend_reason=backend.reason if backend else None,
        bands=backend.bands if backend else None,
        segment=writer.path.name if writer.path else None,
        frames=writer.frame_count,
        synced_frames=writer.synced_count,
        keyframes=stats.keyframe_count,
        dropped=writer.dropped_count,
        drops=dict(stats.drops),
        current_q=stats.q,
        max_bitrate=stats.max_bitrate or None,
        faults=stats.fault_count,
        stage_seconds={stage: round(seconds, 6) for stage, seconds in stats.stage_seconds.items()},
        syncs=convert(writer.sync_latency.to_json(), SyncStatus),
        bytes=writer.byte_count,
        bitrate=round(8 * writer.byte_count / writer.seconds) if writer.seconds else 0,
    )


def _build_space_status(app: Application) -> SpaceStatus | None:
    if not (usage := app.store.usage):
        return None
    sizes = usage.space.stored_bytes, usage.space.locked_bytes, usage.space.free_bytes
    return SpaceStatus(*sizes, room_bytes=usage.room_bytes, events=usage.event_count)


def _build_gps_status(app: Application) -> GpsStatus | None:
    if app.config.sensors.gps_device is None:
        return None
    fix = app.triggers.fix
    fields: dict[str, Any] = fix.to_fields() if fix and app.triggers.has_fix else {}
    return GpsStatus(fix=bool(fields), **fields)


def build_status(
    app: Application, health: HealthMonitor, start_time: float, is_stopping: bool
) -> StatusResponse:
    cameras = [_build_camera_status(worker, health) for worker in app.cameras.values()]
    states, ratio = {camera.state for camera in cameras}, health.load_balancer.ratio
    overload = f"the cameras do not all fit, so each records {ratio:.0%} of its frames" if ratio < 1 else None
    faults = [part.fault for part in (*app.sensors, app.web_process) if part]
    offset, triggers, dispatcher = app.clock.get_offset(), app.triggers, app.dispatcher
    state = next((state for state in ("recording", "starting", "waiting") if state in states), "stopping")
    return StatusResponse(
        **structs.asdict(structs.replace(cameras[0], state="stopping" if is_stopping else state)),
        version=__version__,
        pid=os.getpid(),
        uptime_seconds=round(time.monotonic() - start_time, 1),
        compiled=is_compiled(),
        model=app.model.manifest.name,
        model_id=format_model_id(app.model.id),
        q=app.config.codec.q,
        target_bitrate=app.config.codec.bitrate or None,
        gop=app.config.codec.gop,
        store=str(app.store.root.absolute()),
        space=_build_space_status(app),
        gave_up=dispatcher.last_eviction and str(dispatcher.last_eviction),
        key=app.key.public_key,
        time=format_utc(offset.to_utc(app.clock.get_uptime())),
        clock=offset.source,
        gps=_build_gps_status(app),
        driving=triggers.is_driving,
        parked=triggers.is_parked,
        frame_share=round(ratio, 3),
        warnings=[text for text in (overload, *faults, dispatcher.alerts.fault, app.key_fault) if text],
        page=app.web_process.url if app.web_process else None,
        cameras=cameras,
    )
