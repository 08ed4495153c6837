"""Monitors the cameras, and reports their state to the log, the alert command and systemd."""

import logging
import time
from collections import deque
from dataclasses import dataclass, field

from mlvcd.service import systemd
from mlvcd.service.alerts import AlertKind
from mlvcd.service.application import Application
from mlvcd.service.camera_worker import CameraWorker
from mlvcd.service.pipeline.frame_limiter import LoadBalancer
from mlvcd.service.pipeline.stats import DROP_CAUSES
from mlvcd.units.formatting import format_amount

log = logging.getLogger(__name__)

PING_SECONDS, BALANCE_SECONDS, DROP_WARNING_SECONDS = 1.0, 1.0, 60
PROGRESS_TIMEOUT_SECONDS = 10
NO_PROGRESS_FAULT = f"no frame has been written for {PROGRESS_TIMEOUT_SECONDS} s, and the cause is unknown"


@dataclass
class _CameraHealth:
    coded_count: int
    drops: dict[str, int]
    progress_time: float | None = None  # when `coded_count` last increased
    fault: str | None = None  # as last reported
    has_recorded: bool = False
    is_degraded: bool = False  # as last reported
    logged_faults: deque[str] = field(default_factory=lambda: deque(maxlen=8))  # since recording last resumed


class HealthMonitor:
    def __init__(self, app: Application) -> None:
        self.is_ready = False
        self.load_balancer = LoadBalancer()
        self._app, self._alerts = app, app.dispatcher.alerts
        self._records: dict[str, _CameraHealth] = {}
        self._ping_seconds = min(
            PING_SECONDS, (systemd.get_watchdog_timeout_seconds() or 4 * PING_SECONDS) / 4
        )
        self._ping_time = self._next_balance_time = self._next_warning_time = 0.0

    def _get_record(self, worker: CameraWorker) -> _CameraHealth:
        return self._records.setdefault(worker.camera.name, _CameraHealth(0, dict.fromkeys(DROP_CAUSES, 0)))

    def get_fault(self, worker: CameraWorker) -> str | None:
        progress_time = self._get_record(worker).progress_time
        timeout = PROGRESS_TIMEOUT_SECONDS + 2 * worker.frame_seconds
        is_stuck = progress_time is not None and time.monotonic() - progress_time > timeout
        return worker.fault or (NO_PROGRESS_FAULT if is_stuck and not worker.has_ended else None)

    def get_state(self, worker: CameraWorker) -> str:
        if worker.has_ended:
            return "ended"
        return "waiting" if self.get_fault(worker) else "recording" if worker.is_recording else "starting"

    def check_cameras(self) -> None:
        now, workers = time.monotonic(), list(self._app.cameras.values())
        for worker in workers:
            self._update_record(worker, now)
            self._report_fallback(worker)
        if now >= self._next_balance_time:
            self._next_balance_time = now + BALANCE_SECONDS
            limiters = [w.stats.limiter for w in workers if self.get_state(w) == "recording"]
            self.load_balancer.update_ratio(limiters)
        if now >= self._next_warning_time and self._report_drops():
            self._next_warning_time = now + DROP_WARNING_SECONDS
        if now - self._ping_time >= self._ping_seconds and all(self._is_responsive(w, now) for w in workers):
            if not self.is_ready:
                systemd.send_notification("READY=1")
            self.is_ready, self._ping_time = True, now
            systemd.send_notification("WATCHDOG=1", f"STATUS={self._format_status(workers)}")

    def _is_responsive(self, worker: CameraWorker, now: float) -> bool:
        """Whether frames are written or the fault is known. At a low frame rate, most pings see no frame."""
        last = self._get_record(worker).progress_time
        has_progress = last is not None and (last > self._ping_time or now - last <= worker.frame_seconds)
        return has_progress or worker.has_ended or worker.fault is not None

    def _update_record(self, worker: CameraWorker, now: float) -> None:
        record, name, coded_count = self._get_record(worker), worker.camera.name, worker.stats.coded_count
        has_advanced, record.coded_count = coded_count > record.coded_count, coded_count
        if has_advanced:
            record.progress_time = now
        elif worker.fault:
            record.progress_time = None
        if fault := self.get_fault(worker):
            self._report_stop(name, fault, logging.ERROR)
        elif worker.is_finished:
            self._report_stop(name, "its file has ended", logging.INFO)
        elif has_advanced and (record.fault or not record.has_recorded):
            if record.fault:
                log.info("%s: recording again", name)
            kind: AlertKind = "resumed" if record.fault else "started"
            self._alerts.send_alert(
                kind, f"{name} is recording", camera=name, faults=self._count_faults(name)
            )
            record.fault, record.has_recorded = None, True
            record.logged_faults.clear()

    def _report_fallback(self, worker: CameraWorker) -> None:
        record, name, backend = self._get_record(worker), worker.camera.name, worker.backend
        if backend is None or backend.is_fallback == record.is_degraded:
            return
        record.is_degraded = backend.is_fallback
        if backend.is_fallback:
            message = f"{name} is encoding on the CPU, at a lower frame rate: {backend.reason}"
            self._alerts.send_alert("degraded", message, camera=name)
        else:
            self._alerts.send_alert("restored", f"{name} is encoding on {backend.name}", camera=name)

    def _count_faults(self, excluded_name: str) -> int:
        return sum(
            bool(self._get_record(w).fault) for name, w in self._app.cameras.items() if name != excluded_name
        )

    def _report_stop(self, name: str, cause: str, level: int) -> None:
        record = self._records[name]
        if cause not in record.logged_faults:
            record.logged_faults.append(cause)
            log.log(level, "%s is not recording: %s", name, cause, extra={"MLVCD_CAMERA": name})
        if not record.fault:
            message, faults = f"{name} is not recording: {cause}", self._count_faults(name) + 1
            self._alerts.send_alert("stopped", message, camera=name, faults=faults)
        record.fault = cause

    def report_shutdown(self, cause: str) -> None:
        for worker in self._app.cameras.values():
            if self._get_record(worker).has_recorded and not self._get_record(worker).fault:
                self._report_stop(worker.camera.name, cause, logging.DEBUG)
        self._report_drops()
        if any(worker.stats.coded_count for worker in self._app.cameras.values()):
            log.info("stopped: %s", self._format_totals())

    def _report_drops(self) -> bool:
        has_drops = False
        for name, worker in self._app.cameras.items():
            record = self._get_record(worker)
            previous, record.drops = record.drops, dict(worker.stats.drops)
            for cause, count in record.drops.items():
                if count > previous[cause]:
                    fields, has_drops = {"MLVCD_DROP_CAUSE": cause, "MLVCD_CAMERA": name}, True
                    message = "%s: dropped %d frames: %s"
                    log.warning(message, name, count - previous[cause], DROP_CAUSES[cause], extra=fields)
        return has_drops

    def _format_totals(self) -> str:
        writers = [worker.stats.writer for worker in self._app.cameras.values()]
        frames, dropped, size = map(
            sum, zip(*((w.frame_count, w.dropped_count, w.byte_count) for w in writers), strict=True)
        )
        return f"{frames} frames, {dropped} of them dropped, {format_amount(size, 'B')}"

    def _format_status(self, workers: list[CameraWorker]) -> str:
        faults = [f"{w.camera.name} is not recording: {fault}" for w in workers if (fault := w.fault)]
        return "; ".join([f"Recording: {self._format_totals()}"] * (len(faults) < len(workers)) + faults)
