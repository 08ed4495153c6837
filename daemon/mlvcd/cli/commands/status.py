import json
from argparse import Namespace
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any, cast

from mlvcd.cli.output import format_quality, format_table, print_result
from mlvcd.control.client import send_command
from mlvcd.units.formatting import format_amount

if TYPE_CHECKING:
    from mlvcd.control.messages import CameraStatus, StatusResponse

type _Rows = Iterator[tuple[str, object]]

CLOCK_LABELS = {"ntp": "set by NTP", "gps": "set by GPS", "system": "system clock, unconfirmed"}


class _AttributeDict(dict[str, Any]):
    """Exposes a JSON object's fields as attributes. Importing msgspec for that would slow start-up by 15%."""

    __getattr__ = dict.get


def _get_recorder_rows(status: StatusResponse) -> _Rows:
    mode = ", parked" * status.parked + ", driving" * status.driving
    yield "state", f"{status.state}{mode}; up for {timedelta(seconds=round(status.uptime_seconds))}"
    yield from (("warning", warning) for warning in status.warnings)
    quality = format_quality(status.q, status.target_bitrate)
    yield "model", f"{status.model} ({status.model_id}), {quality}, gop {status.gop}"
    yield "codec", "compiled" if status.compiled else "NOT compiled, and slow; reinstall mlvcd"
    yield "clock", f"{status.time}, {CLOCK_LABELS[status.clock]}" if status.time else "not set yet"
    if gps := status.gps:
        speed = f" at {gps.speed * 3.6:.0f} km/h" if isinstance(gps.speed, int | float) else ""
        yield "GPS", f"{gps.latitude:.5f}, {gps.longitude:.5f}{speed}" if gps.fix else "no fix"
    if status.page:
        yield "page", status.page
    yield "store", status.store
    if space := status.space:
        sizes = space.stored_bytes, space.room_bytes, space.locked_bytes
        stored, limit, locked = (format_amount(size, "B") for size in sizes)
        yield "space", f"{stored} of {limit}; {locked} locked by {space.events} events"
    if status.gave_up:
        yield "last eviction", status.gave_up


def _get_camera_rows(camera: CameraStatus) -> _Rows:
    yield "", ""
    yield "camera", ": ".join(filter(None, (camera.camera, camera.state, camera.fault)))
    yield "source", camera.source
    if camera.backend:
        fps, current_fps = camera.fps or 0, camera.current_fps or 0
        suffix = f" (now {current_fps:.3g})" if current_fps < 0.99 * fps else ""
        yield "picture", f"{camera.width}x{camera.height} at {fps:.4g} fps{suffix}"
        yield "back end", f"{camera.backend}, bands {camera.bands}: {camera.backend_reason}"
    if camera.segment:
        causes = ", ".join(f"{cause} {count}" for cause, count in camera.drops.items() if count)
        yield "segment", f"{camera.camera}/{camera.segment}"
        yield "frames", f"{camera.frames}, of which keyframes: {camera.keyframes}"
        yield "dropped", f"{camera.dropped} (by cause: {causes})" if causes else 0
        yield "written", f"{format_amount(camera.bytes, 'B')} at {format_amount(camera.bitrate, 'bit/s')}"


def main(arguments: Namespace) -> None:
    response = send_command("status", arguments.socket)
    status = cast("StatusResponse", json.loads(json.dumps(response), object_hook=_AttributeDict))
    camera_rows = (row for camera in status.cameras for row in _get_camera_rows(camera))
    print_result(arguments.json, response, format_table([*_get_recorder_rows(status), *camera_rows]))
