"""The page's client of the control socket. Without a recorder, it locks and unlocks in the store directly."""

from base64 import b64decode
from pathlib import Path
from typing import Any, NamedTuple

from mlvcd.control.client import RecorderTimeoutError, send_command
from mlvcd.control.messages import (
    CameraStatus,
    LockResponse,
    SnapshotResponse,
    StatusResponse,
    parse_response,
)
from mlvcd.errors import MlvcdError, describe_error
from mlvcd.playback.event_span import build_footage_range
from mlvcd.playback.timeline import Selection
from mlvcd.store.layout import is_write_locked
from mlvcd.store.ledger.offline import lock_offline, unlock_offline

LIVE_WIDTH = 1280
POLL_TIMEOUT_SECONDS = 3  # less than the page's own timeout, so that the page receives the cause
ACTION_TIMEOUT_SECONDS = 15
SNAPSHOT_TIMEOUT_SECONDS = 5  # in addition to one frame period


class DaemonState(NamedTuple):
    status: StatusResponse | None
    fault: str | None = None  # why there is no status, if the store should have a recorder
    response: dict[str, Any] | None = None  # the status as received, which the page gets unchanged


class DaemonClient:
    def __init__(self, root: Path, socket_path: Path | None, is_expected: bool) -> None:
        """A missing recorder is a fault only if one `is_expected`, has responded, or holds the store."""
        self._root, self._socket_path, self._is_expected = root, socket_path, is_expected

    def get_state(self, timeout: float = POLL_TIMEOUT_SECONDS) -> DaemonState:
        try:
            response = send_command("status", self._socket_path, timeout=timeout)
            status = parse_response(response, StatusResponse)
            if Path(status.store).resolve() != self._root.resolve():
                raise MlvcdError(f"the recorder at the control socket writes to {status.store}")
        except (MlvcdError, OSError) as error:
            is_fault = self._is_expected or is_write_locked(self._root)
            return DaemonState(None, describe_error(error) if is_fault else None)
        self._is_expected = True
        return DaemonState(status, response=response)

    def _require_status(self, timeout: float) -> StatusResponse:
        status, fault, _ = self.get_state(timeout)
        if status is None:
            raise MlvcdError(fault or "no recorder is writing to this store")
        return status

    def _get_camera_status(self, camera: str, timeout: float) -> CameraStatus:
        for status in self._require_status(timeout).cameras:
            if status.camera == camera:
                return status
        raise MlvcdError(f"the recorder has no camera {camera[:40]!r}")

    def _is_offline(self) -> bool:
        """Raises if a recorder holds the store but does not respond."""
        status, fault, _ = self.get_state(ACTION_TIMEOUT_SECONDS)
        if fault and is_write_locked(self._root):
            raise MlvcdError(f"{self._root} is in use by another recorder, and {fault}")
        return status is None

    def get_snapshot(self, camera: str) -> bytes:
        fps = self._get_camera_status(camera, POLL_TIMEOUT_SECONDS).fps
        timeout = SNAPSHOT_TIMEOUT_SECONDS + 1 / (fps or 1)
        try:
            response = send_command(
                "snapshot", self._socket_path, timeout=timeout, camera=camera, width=LIVE_WIDTH
            )
        except RecorderTimeoutError:
            raise MlvcdError(f"snapshot of {camera} timed out after {timeout:.0f} s") from None
        return b64decode(parse_response(response, SnapshotResponse).jpeg)

    def check_recording(self, camera: str) -> None:
        status = self._get_camera_status(camera, ACTION_TIMEOUT_SECONDS)
        if status.state != "recording":
            raise MlvcdError(f"{camera} is not recording: {status.fault or status.state}")

    def lock_current_time(self, label: str | None) -> int:
        """Locks at the recorder's current time, with its configured `before` and `after`."""
        self._require_status(ACTION_TIMEOUT_SECONDS)
        return parse_response(send_command("lock", self._socket_path, label=label), LockResponse).event

    def lock_selection(self, selection: Selection, timestamp: float, label: str | None) -> int:
        footage = build_footage_range(selection, timestamp)
        if not self._is_offline():
            response = send_command("lock", self._socket_path, label=label, footage=footage.to_json())
            return parse_response(response, LockResponse).event
        segments = {segment.listed.counter: segment.listed for segment in selection.segments}
        pivot = segments[footage.segment]
        return lock_offline(self._root, list(segments), pivot, footage.seconds, label, footage.clip)

    def unlock_event(self, event_id: int) -> None:
        if self._is_offline():
            unlock_offline(self._root, event_id)
        else:
            send_command("unlock", self._socket_path, event=event_id)
