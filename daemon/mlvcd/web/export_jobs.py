"""Runs the page's exports, one at a time, into a temporary file."""

import secrets
import tempfile
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from mlvcd.errors import MlvcdError, UsageError, describe_error
from mlvcd.export.archive import count_progress_steps, export_original
from mlvcd.export.gpx import write_gpx
from mlvcd.export.plan import plan_export
from mlvcd.export.video import ExportOptions, export_mp4
from mlvcd.playback.timeline import Selection
from mlvcd.util.thread_pool import create_thread_pool

EXPORT_KINDS = ("mp4", "gpx", "zip")
MAX_EXPORT_MINUTES = 15  # the temporary directory may be in RAM


@dataclass
class ExportJob:
    path: Path
    file_name: str
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    completed_steps: int = 0
    total_steps: int = 1
    is_finished: bool = False
    error: str | None = None
    notes: list[str] = field(default_factory=list)
    cancel_event: threading.Event = field(default_factory=threading.Event)

    def to_json(self) -> dict[str, Any]:
        progress = min(1, self.completed_steps / self.total_steps)
        fields = {"id": self.id, "name": self.file_name, "share": progress, "notes": self.notes}
        return {**fields, "finished": self.is_finished, "error": self.error}

    def _complete_step(self) -> None:
        self.completed_steps += 1
        if self.cancel_event.is_set():
            raise MlvcdError("the export was cancelled")

    def run_export(self, selection: Selection, burn_captions: bool, speed_unit: str | None) -> None:
        options = ExportOptions(
            burn_captions, speed_unit, on_progress=self._complete_step, cancelled=self.cancel_event
        )
        try:
            if self.path.suffix == ".mp4":
                plan = plan_export(selection)
                self.total_steps = plan.frame_count
                export_mp4(self.path, plan, options)
                self.notes = [*map(str, plan.gaps), *plan.errors]
            elif self.path.suffix == ".gpx":
                write_gpx(self.path, selection)
            else:
                self.total_steps = count_progress_steps(self.path, selection)
                self.notes = export_original(self.path, selection, options).notes
        except Exception as error:  # `self.error` is the only way to report a failure to the page
            self.error = describe_error(error)
        self.is_finished = True


class ExportRunner:
    def __init__(self, is_low_priority: bool) -> None:
        self._pool = create_thread_pool(1, "export", is_low_priority)
        self._current: tuple[ExportJob, Future[None]] | None = None
        self._directory = tempfile.TemporaryDirectory(prefix="mlvcd-", ignore_cleanup_errors=True)
        self._lock = threading.Lock()

    def start_job(self, selection: Selection, kind: str, burn_captions: bool, unit: str | None) -> ExportJob:
        segments = selection.segments
        seconds = sum(min(s.end, selection.stop) - max(s.start, selection.start) for s in segments)
        if kind not in EXPORT_KINDS:
            raise UsageError(f"kind must be one of {', '.join(EXPORT_KINDS)}, not {kind[:40]!r}")
        if kind != "gpx" and seconds / len(selection.cameras) > 60 * MAX_EXPORT_MINUTES:
            raise UsageError(f"the clip is longer than {MAX_EXPORT_MINUTES} minutes; use `mlvcd export`")
        first, stem = segments[0], str(segments[0].listed.counter)
        if first.is_dated:
            start_time = datetime.fromtimestamp(max(first.start, selection.start)).astimezone()
            stem = f"{start_time:%Y-%m-%d_%H-%M-%S}"
        file_name = f"{'originals' if kind == 'zip' else first.listed.camera}_{stem}.{kind}"
        with self._lock:
            if self._current and not self._current[0].is_finished:
                raise MlvcdError("another export is running; wait for it, or cancel it")
            self._discard_job()
            job = ExportJob(Path(self._directory.name, f"{secrets.token_hex(4)}.{kind}"), file_name)
            self._current = job, self._pool.submit(job.run_export, selection, burn_captions, unit)
        return job

    @property
    def current_job(self) -> ExportJob | None:
        current = self._current
        return current[0] if current else None

    def _discard_job(self) -> None:
        if current := self._current:
            job, future = current
            job.cancel_event.set()
            future.result()
            job.path.unlink(missing_ok=True)
            self._current = None

    def cancel_job(self) -> None:
        with self._lock:
            self._discard_job()

    def close(self) -> None:
        self.cancel_job()
        self._directory.cleanup()
