"""Saves lock requests outside the store until it has applied them, so that they survive a restart."""

import hashlib
import json
import logging
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from mlvcd.errors import UsageError, describe_error
from mlvcd.store.events.event import FootageRange, parse_trigger
from mlvcd.store.events.locks import LockRequest
from mlvcd.store.layout import FILE_MODE
from mlvcd.store.log import json_lines
from mlvcd.store.log.json_lines import Entry
from mlvcd.units.parsing import check_label
from mlvcd.util.atomic_file import sync_directory, write_atomically
from mlvcd.util.clock import Clock
from mlvcd.util.clock_offset import ClockOffset

log = logging.getLogger(__name__)


class RangeRequest(NamedTuple):
    footage: FootageRange
    label: str | None


type AnyLockRequest = LockRequest | RangeRequest


class PendingLocks:
    """Thread-safe. The file is written in a separate thread, since its disk may be the stalled one."""

    def __init__(self, state_directory: Path, store: Path, clock: Clock) -> None:
        store_id = hashlib.sha256(os.fsencode(store.absolute())).hexdigest()[:8]
        self.path = state_directory / f"pending-locks-{store_id}.json"
        self._clock = clock
        self._requests: dict[Future[Any], AnyLockRequest] = {}
        self._saved: list[Entry] = []
        self._mutex = threading.Lock()
        self._writer = ThreadPoolExecutor(1, "pending-locks")
        self._last_save: Future[str | None] | None = None

    def load_requests(self) -> list[AnyLockRequest]:
        try:
            self._saved = list(json.loads(json_lines.read_file(self.path) or "[]"))
            return [_parse_request(entry) for entry in self._saved]
        except (OSError, *json_lines.MALFORMED_ERRORS) as error:
            log.warning("cannot read the pending locks in %s: %s", self.path, describe_error(error))
            return []

    def track_request(self, request: AnyLockRequest, future: Future[Any]) -> None:
        """`request` is pending until `future` is done."""
        if isinstance(request, LockRequest) and request.boot is None:
            request = request._replace(boot=self._clock.boot, clock=self._clock.get_offset())
        with self._mutex:
            self._requests[future] = request
        future.add_done_callback(self._remove_request)

    def _remove_request(self, future: Future[Any]) -> None:
        with self._mutex:
            del self._requests[future]
            is_saving = self._last_save is not None and not self._last_save.done()
        if is_saving or self._saved:
            self.save_requests()

    def save_requests(self) -> Future[str | None]:
        """The result is None, or the reason why the requests are only in memory."""
        with self._mutex:
            if self._last_save is None or self._last_save.running() or self._last_save.done():
                self._last_save = self._writer.submit(self._write_file)
            return self._last_save

    def _write_file(self) -> str | None:
        with self._mutex:
            entries = [_serialize_request(request) for request in self._requests.values()]
        try:
            if entries and entries != self._saved:
                with write_atomically(self.path, FILE_MODE) as partial:
                    partial.write_text(json.dumps(entries))
            elif self._saved and not entries:
                self.path.unlink(missing_ok=True)
                sync_directory(self.path.parent)
        except (OSError, UsageError) as error:
            return describe_error(error)
        self._saved = entries
        return None


def _serialize_request(request: AnyLockRequest) -> Entry:
    if isinstance(request, RangeRequest):
        return {"footage": request.footage.to_json(), "label": request.label}
    times = {"uptime": request.uptime, "boot": request.boot, "clock": request.clock}
    return {"trigger": request.trigger, "label": request.label, **times}


def _parse_request(entry: Entry) -> AnyLockRequest:
    label = check_label(entry["label"])
    if "footage" in entry:
        return RangeRequest(FootageRange.parse(entry["footage"]), label)
    boot, clock = str(entry["boot"]), ClockOffset.parse(entry["clock"])
    return LockRequest(parse_trigger(entry["trigger"]), label, float(entry["uptime"]), boot, clock)
