"""The retention policy of loop recording. This module does no I/O."""

from dataclasses import dataclass
from typing import NamedTuple

from mlvcd.store.retention.quotas import SizeLimit, resolve_bytes

DEFAULT_FREE_BYTES = 100_000_000
# Deletion is concurrent with recording, so it begins this far before the quota is reached.
QUOTA_MARGIN_DIVISOR, MAX_QUOTA_MARGIN_BYTES = 20, 32_000_000


class DiskUsage(NamedTuple):
    stored_bytes: int  # all of the recorder's files
    locked_bytes: int
    free_bytes: int
    shared_bytes: int  # the stored bytes of the marker and the decoders
    capacity_bytes: int = 0  # of the disk


@dataclass(frozen=True)
class RetentionPolicy:
    quota: SizeLimit | None = None  # a percentage is of the disk
    keep_free: SizeLimit | None = None
    max_age: float | None = None  # seconds
    events_quota: SizeLimit | None = None  # a percentage is of the bytes available for footage
    before: float = 30  # seconds that an event locks
    after: float = 30
    hard_stops: int = 10  # the maximum number in each group; see `LockTable.limit_hard_stops`

    def get_min_free_bytes(self, usage: DiskUsage) -> int:
        if self.keep_free is not None:
            return resolve_bytes(self.keep_free, usage.capacity_bytes)
        # On a disk that other files have filled, a fixed minimum would delete all footage.
        return min(DEFAULT_FREE_BYTES, (usage.free_bytes + usage.stored_bytes - usage.shared_bytes) // 4)

    def get_max_store_bytes(self, usage: DiskUsage) -> int:
        available = max(0, usage.stored_bytes + usage.free_bytes - self.get_min_free_bytes(usage))
        return (
            available
            if self.quota is None
            else min(available, resolve_bytes(self.quota, usage.capacity_bytes))
        )

    def get_max_locked_bytes(self, usage: DiskUsage) -> int:
        footage_bytes = self.get_max_store_bytes(usage) - usage.shared_bytes
        quota = self.events_quota
        return footage_bytes // 2 if quota is None else resolve_bytes(quota, footage_bytes)

    def get_deletion_reason(self, usage: DiskUsage) -> str | None:
        if self.quota is not None:
            quota = resolve_bytes(self.quota, usage.capacity_bytes)
            margin = min(MAX_QUOTA_MARGIN_BYTES, max(0, quota - usage.shared_bytes) // QUOTA_MARGIN_DIVISOR)
            if usage.stored_bytes + margin > quota:
                return "quota"
        return "space" if usage.free_bytes < self.get_min_free_bytes(usage) else None
