"""The control socket's responses. The field names and their order are the wire format; see docs/commands.md.

Constructors do not convert values, so an int in a `float` field is sent as an int. UNSET fields are omitted.
"""

from typing import Any

from msgspec import UNSET, Struct, UnsetType, ValidationError, convert

from mlvcd.errors import MlvcdError


class SyncStatus(Struct):
    seconds: float  # the sum of all sync latencies
    within: dict[str, int]  # cumulative counts, by the histogram bucket's upper bound in seconds


class CameraStatus(Struct):
    camera: str
    state: str
    fault: str | None
    source: str
    width: int | None
    height: int | None
    fps: float | None
    current_fps: float | None
    backend: str | None
    backend_reason: str | None
    bands: int | None
    segment: str | None
    frames: int
    synced_frames: int
    keyframes: int
    dropped: int
    drops: dict[str, int]
    current_q: int | None
    max_bitrate: int | None
    faults: int
    stage_seconds: dict[str, float]
    syncs: SyncStatus
    bytes: int
    bitrate: int


class SpaceStatus(Struct):
    stored_bytes: int
    locked_bytes: int
    free_bytes: int
    room_bytes: int
    events: int


class GpsStatus(Struct):
    fix: bool  # if false, all other fields are unset
    latitude: float | UnsetType = UNSET
    longitude: float | UnsetType = UNSET
    speed: float | UnsetType | None = UNSET
    course: float | UnsetType | None = UNSET
    delay: float | UnsetType = UNSET


class StatusResponse(CameraStatus):
    """The inherited fields are those of the first camera, except that `state` is the recorder's."""

    version: str
    pid: int
    uptime_seconds: float
    compiled: bool
    model: str
    model_id: str
    q: int
    target_bitrate: int | None
    gop: int
    store: str
    space: SpaceStatus | None
    gave_up: str | None
    key: str
    time: str | None
    clock: str
    gps: GpsStatus | None
    driving: bool
    parked: bool
    frame_share: float
    warnings: list[str]
    page: str | None
    cameras: list[CameraStatus]


class KeyframeLocation(Struct):
    camera: str
    segment: str
    frame: int


class IdrResponse(KeyframeLocation):
    cameras: list[KeyframeLocation]  # the inherited fields repeat the first item


class LockResponse(Struct):
    event: int
    label: str | None
    time: str | None
    before: float | UnsetType = UNSET  # `before` and `after` are unset if the request has `footage`
    after: float | UnsetType = UNSET


class UnlockResponse(Struct):
    events: list[int]


class SetResponse(Struct):
    q: int
    target_bitrate: int | None
    gop: int


class SnapshotResponse(Struct):
    camera: str
    time: str | None
    width: int
    height: int
    jpeg: str  # base 64


class ReloadResponse(Struct):
    restarted: list[str]


def parse_response[T: Struct](response: dict[str, Any], response_type: type[T]) -> T:
    """Validates a result of `send_command`. Unknown fields are ignored."""
    try:
        return convert(response, response_type)
    except ValidationError as error:
        raise MlvcdError(f"the recorder's response is invalid: {error}") from None
