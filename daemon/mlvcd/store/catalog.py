"""The catalog owns a store's ledger, inventory and locks, and the mutex that guards them.

One thread calls `run_maintenance`. Writer threads only queue notifications, so they never wait for a
deletion unless the disk is full.
"""

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from mlvcd.errors import StoreError, UsageError
from mlvcd.store.disk import Disk
from mlvcd.store.events.event import Event, FootageRange
from mlvcd.store.events.locks import LockRequest, LockTable
from mlvcd.store.events.resolver import LockResolver
from mlvcd.store.inventory import OpenSegment, SegmentInventory
from mlvcd.store.ledger.entries import BeganEntry, ClockEntry, EndedEntry, FileEntry
from mlvcd.store.ledger.writer import LedgerWriter
from mlvcd.store.log.keys import DeviceKey
from mlvcd.store.retention.enforcer import Eviction, RetentionEnforcer
from mlvcd.store.retention.policy import DiskUsage, RetentionPolicy
from mlvcd.store.segments.summary import SegmentSummary
from mlvcd.util.clock import Clock
from mlvcd.util.clock_offset import select_correction

# If a write still fails after this many deletions, a lack of space is not the cause.
MAX_DELETIONS_PER_WRITE = 32
MIN_CLOCK_STEP_SECONDS = 0.02


class SegmentCatalog:
    def __init__(
        self,
        root: Path,
        cameras: Collection[str],
        key: DeviceKey,
        policy: RetentionPolicy,
        clock: Clock,
        disk: Disk,
    ) -> None:
        self.policy = policy
        self.evictions: deque[Eviction] = deque(maxlen=64)  # committed; the caller consumes them
        self.usage = DiskUsage(0, 0, 0, 0)  # as of the last `run_maintenance`
        self.ledger = LedgerWriter(root, key, disk, self.reclaim_space)
        self.inventory = SegmentInventory(root, {*cameras, *self.ledger.state.last_closed}, disk)
        self.locks = LockTable(self.ledger, lambda event, reason: self._enforcer.add_eviction(event, reason))
        self._root, self._clock = root, clock
        self._mutex = threading.RLock()
        self._notifications: deque[Callable[[], None]] = deque()
        self._reclaim_count = 0
        self._first_counter_of_boot = self.ledger.state.last_counter + 1
        self._resolver = LockResolver(self.locks, self.inventory, self.ledger.state, clock)
        self._enforcer: RetentionEnforcer = RetentionEnforcer(self.ledger, self.inventory, self.locks, clock)

    # Called from writer threads.

    def notify_opened(self, segment: OpenSegment) -> None:
        self._notifications.append(partial(self._handle_opened, segment))

    def notify_durable(self, segment: OpenSegment) -> None:
        """The directory entry and the first seal of `segment` are synced."""
        self._reclaim_count = 0
        entry = BeganEntry(segment.counter, segment.camera)
        self._notifications.append(partial(self.ledger.record, entry))

    def notify_closed(self, camera: str, counter: int, summary: SegmentSummary, link: str) -> None:
        self._notifications.append(partial(self._handle_closed, camera, counter, summary, link))

    def record_file(self, name: str, sha256: str) -> None:
        with self._mutex:
            self.ledger.record(FileEntry(name, sha256))

    def reclaim_space(self) -> bool:
        """Delete a segment after a write found the disk full. Returns False if none can be deleted."""
        with self._mutex:
            if self._reclaim_count >= MAX_DELETIONS_PER_WRITE:
                return False
            self._reclaim_count += 1
            if not self._enforcer.ensure_pending_deletion():
                return False
            if self.ledger.is_idle:
                self._commit_changes()
            else:  # the write that failed is the ledger's own
                self._enforcer.remove_pending_files()
            return True

    # Called from the maintenance thread.

    def run_maintenance(self) -> bool:
        """Apply notifications and enforce the policy for one batch. Returns whether work remains."""
        with self._run_transaction():
            self._record_clock_correction()
            self.inventory.measure_batch()
            has_more = self._enforcer.enforce_size(self.policy) | self._enforcer.enforce_age(self.policy)
            self._commit_changes()
            self.usage = self._enforcer.get_usage()  # under the mutex, since `reclaim_space` changes locks
        return has_more or not self.inventory.is_measured

    def lock_window(self, request: LockRequest) -> tuple[Event, bool]:
        """Returns the event, after it is synced to the disk, and whether it is new."""
        with self._run_transaction():
            return self._resolver.lock_window(request, self.policy)

    def lock_range(self, footage: FootageRange, label: str | None) -> tuple[Event, bool]:
        with self._run_transaction():
            return self._resolver.lock_range(footage, label, self.policy)

    def unlock_events(self, event_id: int | None, unlock_all: bool = False) -> list[int]:
        """Returns the ids of the unlocked events. `event_id` may be None if there is only one event."""
        with self._run_transaction():
            ids = list(self.locks.events) if event_id is None else [event_id]
            if len(ids) != 1 and not unlock_all:
                hint = f"there are {len(ids)} events; give an id from `mlvcd list STORE`, or all"
                raise UsageError(hint if ids else "nothing is locked")
            for event_id in ids:
                self.locks.remove_event(event_id, "asked")
            return ids

    def flush_notifications(self) -> None:
        with self._run_transaction():
            pass

    @contextmanager
    def _run_transaction(self) -> Iterator[None]:
        with self._mutex:
            while self._notifications:
                self._notifications.popleft()()
            yield
            self._commit_changes()

    def _handle_opened(self, segment: OpenSegment) -> None:
        self.inventory.add_open_segment(segment)
        self.locks.extend_events(segment.counter, self._clock.boot, segment.uptime)

    def _handle_closed(self, camera: str, counter: int, summary: SegmentSummary, link: str) -> None:
        self.inventory.open_segments.pop(counter, None)
        if counter in self.inventory.sizes:
            self.inventory.measure_segment(counter)
            self.ledger.record(EndedEntry(counter, camera, *summary, link))

    def _record_clock_correction(self) -> None:
        clock, boot = self._clock, self.ledger.state.boots.get(self._clock.boot)
        old = boot.correction if boot else None
        new = select_correction(old, clock.get_offset(), clock.get_uptime())
        if new and not (
            old and old[1:] == new[1:] and abs(old.seconds - new.seconds) < MIN_CLOCK_STEP_SECONDS
        ):
            first_counter = boot.first_counter if boot else self._first_counter_of_boot
            self.ledger.record(ClockEntry(clock.boot, first_counter, new))

    def _commit_changes(self) -> None:
        """Files are removed after their `deleted` entry is synced, so a power cut never looks like theft."""
        self.ledger.commit()
        if not self.ledger.is_idle:
            raise StoreError(f"cannot write the ledger of {self._root}")
        if self._enforcer.remove_pending_files():
            self.ledger.update_backup()
        self.evictions.extend(self._enforcer.evictions.values())
        self._enforcer.evictions.clear()
