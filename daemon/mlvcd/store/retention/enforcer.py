"""Selects the segments to delete, and the locks to evict, so that a store meets its retention policy."""

import logging
from collections.abc import Collection, Iterator
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import NamedTuple

from mlvcd.store.events.event import Event
from mlvcd.store.events.locks import LockTable
from mlvcd.store.inventory import MEASURE_BATCH_SIZE, SegmentInventory
from mlvcd.store.ledger.entries import DeletedEntry
from mlvcd.store.ledger.writer import LedgerWriter
from mlvcd.store.retention.age_index import AgeIndex
from mlvcd.store.retention.policy import DiskUsage, RetentionPolicy
from mlvcd.util.clock import Clock
from mlvcd.util.range_set import RangeSet

log = logging.getLogger(__name__)

DELETE_BATCH_SIZE = 40  # bounds the time for which a lock request or a writer waits for the mutex
AGE_CHECK_SECONDS = 60
REASON_MESSAGES = {
    "quota": "to stay within the quota",
    "space": "because the disk is nearly full",
    "age": "because it is older than max_age",
    "events quota": "to stay within the quota for events",
    "count": "because there are too many events",
}


class Eviction(NamedTuple):
    """Segments that were removed from the lock of `event`."""

    event: Event
    segment_count: int
    reason: str

    def __str__(self) -> str:
        count = self.segment_count if self.event.segments and self.segment_count else "all"
        return f"evicted {count} of the segments of {self.event} {REASON_MESSAGES[self.reason]}"


class RetentionEnforcer:
    """The caller holds the catalog's mutex, and commits the ledger before `remove_pending_files`."""

    def __init__(
        self, ledger: LedgerWriter, inventory: SegmentInventory, locks: LockTable, clock: Clock
    ) -> None:
        self.evictions: dict[int, Eviction] = {}  # by event id, since the last commit
        self._ledger, self._inventory, self._locks, self._clock = ledger, inventory, locks, clock
        self._pending_deletions: list[Path] = []
        self._locked_cache_key, self._locked_bytes = (-1, 0), 0
        self._ages = AgeIndex(inventory, ledger.state, clock)
        self._next_age_check = 0.0

    def add_eviction(self, event: Event, reason: str) -> None:
        if reason != "age":  # only hard stops expire by age, which the user has configured
            count = self.evictions[event.id].segment_count if event.id in self.evictions else 0
            self.evictions[event.id] = Eviction(event, count + (reason != "count"), reason)

    def get_usage(self) -> DiskUsage:
        inventory, locked = self._inventory, self._locks.segments
        if self._locked_cache_key != (key := (self._locks.revision, inventory.closed_bytes)):
            self._locked_cache_key, self._locked_bytes = key, sum(inventory.sizes.get(c, 0) for c in locked)
        stored, free = inventory.byte_count + self._ledger.byte_count, inventory.get_free_bytes()
        return DiskUsage(stored, self._locked_bytes, free, inventory.shared_bytes, inventory.capacity_bytes)

    def ensure_pending_deletion(self) -> bool:
        """Schedule one segment for deletion unless files are pending. Returns False if there is none."""
        if not self._pending_deletions:
            counter = next(self._iterate_unlocked(), None) or self._evict_segment("space")
            if counter is None:
                return False
            self._schedule_deletion([counter], "space")
        return True

    def enforce_size(self, policy: RetentionPolicy) -> bool:
        """Enforce the quotas and the minimum free space for one batch. Returns whether work remains."""
        inventory, usage, unlocked = self._inventory, self.get_usage(), self._iterate_unlocked()
        selected: dict[str, list[int]] = {}  # by reason
        has_more = True
        for _ in range(DELETE_BATCH_SIZE):
            reason = policy.get_deletion_reason(usage)
            # Without `events_quota`, locks are evicted only when space is needed. One segment stays locked.
            must_evict = (
                usage.locked_bytes > policy.get_max_locked_bytes(usage) and len(self._locks.segments) > 1
            )
            must_evict &= inventory.is_measured and (reason is not None or policy.events_quota is not None)
            if reason and not must_evict and (counter := next(unlocked, None)) is not None:
                size = inventory.measure_segment(counter)
                selected.setdefault(reason, []).append(counter)
                usage = usage._replace(
                    stored_bytes=usage.stored_bytes - size, free_bytes=usage.free_bytes + size
                )
                continue
            reason = "events quota" if must_evict else reason
            if not (reason and inventory.is_measured) or (counter := self._evict_segment(reason)) is None:
                has_more = False
                break
            usage = usage._replace(locked_bytes=usage.locked_bytes - inventory.sizes.get(counter, 0))
            unlocked = self._iterate_unlocked(set(chain.from_iterable(selected.values())))
        for reason, counters in selected.items():
            self._schedule_deletion(counters, reason)
        return has_more

    def enforce_age(self, policy: RetentionPolicy) -> bool:
        """The same for `max_age`. Every event except a hard stop exempts its segments."""
        max_age, uptime, inventory = policy.max_age, self._clock.get_uptime(), self._inventory
        if max_age is None or uptime < self._next_age_check:
            return False
        events = (event for event in self._locks.events.values() if event.trigger != "hard-stop")
        exempt = RangeSet(run for event in events for run in event.segments.get_ranges())
        counters = (c for c in inventory.sizes if c not in exempt and c not in inventory.open_segments)
        expired, has_more = self._ages.find_expired(counters, max_age, DELETE_BATCH_SIZE)
        for counter in expired:
            if counter in self._locks.segments:
                self._locks.evict_segment(counter, "age")
        self._schedule_deletion(expired, "age")
        self._next_age_check = 0 if has_more else uptime + min(AGE_CHECK_SECONDS, max_age / 10)
        return has_more

    def remove_pending_files(self) -> bool:
        """Returns whether any were pending."""
        paths, self._pending_deletions = self._pending_deletions, []
        self._inventory.remove_files(paths)
        return bool(paths)

    def _iterate_unlocked(self, excluded: Collection[int] = ()) -> Iterator[int]:
        """Oldest first, without the latest segment of each camera."""
        locked, latest = self._locks.segments, self._inventory.latest_counters.values()
        return (c for c in self._inventory.sizes if c not in locked and c not in latest and c not in excluded)

    def _evict_segment(self, reason: str) -> int | None:
        latest = self._inventory.latest_counters.values()
        if (counter := next((c for c in self._locks.segments if c not in latest), None)) is not None:
            self._locks.evict_segment(counter, reason)
        return counter

    def _schedule_deletion(self, counters: list[int], reason: str) -> None:
        state, inventory, deleted = self._ledger.state, self._inventory, RangeSet()
        for counter in counters:
            inventory.discard_segment(counter)
            self._ages.discard_segment(counter)
            if files := inventory.list_owned_files(
                counter, counter >= state.first_counter and counter in state.retained
            ):
                self._pending_deletions += files
                deleted.add(counter)
                log.info("deleted %s %s", files[0], REASON_MESSAGES[reason])
        self._record_deletion(deleted, reason)
        if counters:  # a segment that was removed externally is reported as missing until the loop reaches it
            older = takewhile(lambda counter: counter <= max(counters), state.retained)
            absent = (c for c in older if c not in inventory.sizes and c not in self._locks.segments)
            self._record_deletion(RangeSet.of(islice(absent, MEASURE_BATCH_SIZE)), "missing")

    def _record_deletion(self, counters: RangeSet, reason: str) -> None:
        if counters:
            utc = self._clock.get_offset().to_utc(self._clock.get_uptime())
            self._ledger.record(DeletedEntry(counters.get_ranges(), reason, round(utc) if utc else None))
