"""The store thread: opens the store, runs maintenance and lock requests, and reopens it after a fault."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from mlvcd.errors import MlvcdError, StoreError, UsageError, describe_error
from mlvcd.service.pending_locks import AnyLockRequest, PendingLocks, RangeRequest
from mlvcd.service.stall_detector import StallDetector
from mlvcd.store.catalog import SegmentCatalog
from mlvcd.store.events.event import TRIGGER_PRIORITIES, Event, Trigger
from mlvcd.store.events.locks import LockRequest
from mlvcd.store.layout import MARKER_NAME
from mlvcd.store.retention.enforcer import Eviction
from mlvcd.store.retention.policy import DiskUsage, RetentionPolicy
from mlvcd.store.store import Store

log = logging.getLogger(__name__)

MAINTENANCE_SECONDS = 0.2
IDLE_FACTOR = 4  # idle time per unit of CPU time during a backlog, because maintenance shares the GIL
# Without back-off, a card that fails after a few writes would fill up with tiny segments.
RETRY_SECONDS, MAX_RETRY_SECONDS, BACKOFF_RESET_SECONDS = 0.5, 8.0, 10.0
MAX_QUEUED_JOBS = 64

type _StoreJob = tuple[Callable[[SegmentCatalog], Any], Future[Any]]


class StoreListener(Protocol):
    def handle_lock(self, event: Event) -> None: ...
    def handle_eviction(self, eviction: Eviction) -> None: ...
    def handle_failed_lock(self, trigger: Trigger, label: str | None, cause: str) -> None: ...
    def handle_recovered_locks(self, root: Path, event_ids: list[int]) -> None: ...


class StoreUsage(NamedTuple):
    space: DiskUsage
    room_bytes: int
    event_count: int


class StoreWorker:
    def __init__(
        self,
        root: Path,
        open_store: Callable[[RetentionPolicy], Store],
        policy: RetentionPolicy,
        listener: StoreListener,
        pending: PendingLocks,
    ) -> None:
        self.root, self.policy, self.pending = root, policy, pending
        self.error: BaseException | None = None  # why the store is not open
        self.close_error: StoreError | None = None
        self.has_opened = False
        self.usage: StoreUsage | None = None
        self._open_store, self._listener = open_store, listener
        self._store: Store | None = None
        self._user_count = 0
        self._condition = threading.Condition()
        self._jobs: queue.SimpleQueue[_StoreJob | None] = queue.SimpleQueue()
        self._stall_detector = StallDetector()
        self._stop_event = threading.Event()
        self._is_refusing_motion = False
        for request in pending.load_requests():
            self._queue_lock(request, MAX_QUEUED_JOBS)

    @property
    def fault(self) -> str | None:
        error, store = self.error, self._store
        return describe_error(error) if error else (store and store.fault) or self._stall_detector.fault

    @contextmanager
    def acquire_store(self, stop: threading.Event) -> Iterator[Store | None]:
        """Yield the store as soon as it is open, or None if `stop` is set first."""
        with self._condition:
            while not (stop.is_set() or (self._store and not self._store.fault)):
                self._condition.wait(MAINTENANCE_SECONDS)
            store = None if stop.is_set() else self._store
            self._user_count += 1
        try:
            yield store
        finally:
            with self._condition:
                self._user_count -= 1
                self._condition.notify_all()

    def request_lock(self, request: AnyLockRequest) -> Future[Event]:
        """Requests queue while the store is unavailable. Low priorities may fill only part of the queue."""
        trigger = request.trigger if isinstance(request, LockRequest) else "manual"
        future = self._queue_lock(
            request, MAX_QUEUED_JOBS * TRIGGER_PRIORITIES[trigger] // TRIGGER_PRIORITIES["manual"]
        )
        error = future.exception() if future.done() else None
        is_refused = isinstance(error, StoreError)
        # Motion repeats every second, so only the first of consecutive refusals is reported.
        if error and is_refused and not (trigger == "motion" and self._is_refusing_motion):
            self._listener.handle_failed_lock(trigger, request.label, describe_error(error))
        if trigger == "motion":
            self._is_refusing_motion = is_refused
        if trigger != "motion" or self.fault:
            self.pending.save_requests()
        return future

    def _queue_lock(self, request: AnyLockRequest, max_queued: int) -> Future[Event]:
        future = self._submit_job(partial(self._create_lock, request), max_queued)
        self.pending.track_request(request, future)
        return future

    def request_unlock(self, event_id: int | None, unlock_all: bool) -> Future[list[int]]:
        return self._submit_job(lambda catalog: catalog.unlock_events(event_id, unlock_all), MAX_QUEUED_JOBS)

    def _submit_job[T](self, job: Callable[[SegmentCatalog], T], max_queued: int) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()  # a client's disconnection must not cancel its lock
        if self._jobs.qsize() < max_queued:
            self._jobs.put((job, future))
        else:
            future.set_exception(StoreError(f"the store's queue is full: {max_queued} requests"))
        return future

    def _create_lock(self, request: AnyLockRequest, catalog: SegmentCatalog) -> Event:
        event, is_new = (
            catalog.lock_range(*request)
            if isinstance(request, RangeRequest)
            else catalog.lock_window(request)
        )
        if is_new:
            self._listener.handle_lock(event)
        return event

    def stop(self) -> None:
        """Call this after all users have released the store."""
        self._stop_event.set()
        self._jobs.put(None)

    def run(self) -> None:
        try:
            self._serve_until_stopped()
        finally:
            if cause := self.pending.save_requests().result():
                log.error("cannot save the pending locks: %s", cause)

    def _serve_until_stopped(self) -> None:
        delay, job = 0.0, None
        while True:
            start = time.monotonic()
            try:
                with self._stall_detector.watch_call():
                    store = self._open_store(self.policy)
            except (OSError, MlvcdError) as error:
                self.error = error
            else:
                job = self._serve_store(store, job)
            was_stable = time.monotonic() - start > BACKOFF_RESET_SECONDS
            delay = RETRY_SECONDS if was_stable or not delay else min(MAX_RETRY_SECONDS, 2 * delay)
            for _ in range(round(delay / RETRY_SECONDS)):
                delay *= self._is_store_present()  # removing the card resets the back-off
                if self._stop_event.wait(RETRY_SECONDS):
                    return
                if not delay:
                    break

    def _is_store_present(self) -> bool:
        with suppress(OSError), self._stall_detector.watch_call():
            return (self.root / MARKER_NAME).exists()
        return False

    def _serve_store(self, store: Store, job: _StoreJob | None) -> _StoreJob | None:
        """Run until a fault or `stop`. Returns the job that a fault interrupted."""
        with self._condition:
            self._store, self.error, self.has_opened = store, None, True
            self._condition.notify_all()
        if store.recovered_event_ids:
            self._listener.handle_recovered_locks(self.root, store.recovered_event_ids)
        if store.hard_stop:
            self._listener.handle_lock(store.hard_stop)
        try:
            while not (store.fault or (self._stop_event.is_set() and self._jobs.empty() and job is None)):
                with self._stall_detector.watch_call():
                    store.check_present()
                    if job:
                        _run_job(job, store.catalog)
                        job = None
                    start = time.thread_time()
                    has_backlog = self._run_maintenance(store.catalog)
                timeout = IDLE_FACTOR * (time.thread_time() - start) if has_backlog else MAINTENANCE_SECONDS
                with suppress(queue.Empty):
                    job = self._jobs.get(timeout=timeout)
        except (OSError, StoreError) as error:
            store.set_fault(error)
        with self._condition:
            self._store, self.usage = None, None
            self.error = StoreError(store.fault) if store.fault else None
            self._condition.wait_for(lambda: not self._user_count)
        try:
            with self._stall_detector.watch_call():
                store.close()
        except OSError as error:
            self.error = self.error or store.set_fault(error)
        if store.fault and self._stop_event.is_set():
            self.close_error = StoreError(store.fault)
        return job

    def _run_maintenance(self, catalog: SegmentCatalog) -> bool:
        catalog.policy = self.policy
        has_backlog = catalog.run_maintenance()
        space = catalog.usage
        self.usage = StoreUsage(space, catalog.policy.get_max_store_bytes(space), len(catalog.locks.events))
        while catalog.evictions:
            self._listener.handle_eviction(catalog.evictions.popleft())
        return has_backlog


def _run_job(job: _StoreJob, catalog: SegmentCatalog) -> None:
    function, future = job
    try:
        future.set_result(function(catalog))
    except UsageError as error:
        future.set_exception(error)
