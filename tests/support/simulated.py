"""A simulated clock, fake disks, and a recorder without a codec that runs on them."""

import errno
import os
import random
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Self

from mlvcd.codec.container import Header
from mlvcd.codec.gop import Gop
from mlvcd.media.picture import VideoFormat
from mlvcd.store.disk import Disk
from mlvcd.store.events.locks import LockRequest
from mlvcd.store.layout import create_store
from mlvcd.store.listing import list_store
from mlvcd.store.log.keys import DeviceKey
from mlvcd.store.retention.policy import RetentionPolicy
from mlvcd.store.segments.writer import CodedFrame, SegmentWriter, WriterStats
from mlvcd.store.store import Store
from mlvcd.util.clock import Clock
from support.common import SIZE

DEVICE_KEY = DeviceKey()
UTC_2027 = 1_800_000_000
YEAR_SECONDS = 365 * 86400
SECTOR_BYTES = 512
_boot_ids = count(1)


class SimulatedClock(Clock):
    """Each instance is a new boot. `utc` is the system clock's time at its start."""

    def __init__(self, utc=UTC_2027, has_ntp=False):
        super().__init__()
        self.boot, self.now = f"boot-{next(_boot_ids)}", 10.0
        self.offset, self.has_ntp = utc - self.now, has_ntp

    def get_uptime(self):
        return self.now

    def convert_monotonic(self, monotonic):
        return monotonic

    def get_system_offset(self):
        return self.offset

    def is_synchronized(self):
        return self.has_ntp


def get_stored_bytes(root):
    return sum(path.lstat().st_size for path in root.rglob("*") if path.is_file())


class NoSyncDisk(Disk):
    """Skips syncs. With a `capacity` in bytes, the files under `root` can fill the disk."""

    def __init__(self, root=None, capacity=None):
        self.root, self.capacity = root, capacity

    def sync(self, descriptor):
        pass

    sync_directory = sync

    def get_free_bytes(self, directory):
        return 10**12 if self.capacity is None else max(0, self.capacity - get_stored_bytes(self.root))

    def get_total_bytes(self, directory):
        return self.capacity or 10**12

    def write(self, descriptor, data):
        if not (free := self.get_free_bytes(self.root)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return super().write(descriptor, data[:free])


class _FileState:
    def __init__(self, content, is_listed):
        self.content = bytearray(content)
        self.synced_bytes = len(content)
        self.is_listed = is_listed  # its directory entry is synced
        self.is_removed = False


class PowerCutDisk(NoSyncDisk):
    """Tracks which data is synced, and writes images of the disk as a power cut could leave it.

    Without a sync, a new file may vanish, a deleted file may reappear, a file may end at any byte, and each
    sector may hold its new data, zeros, or blocks of a deleted file, regardless of the write order.
    """

    MAX_SYNC_SECONDS = 0.06

    def __init__(self, root, clock, rng):
        super().__init__(root)
        self.clock, self.rng, self.before_each_call = clock, rng, lambda: None
        self.files = {path: _FileState(path.read_bytes(), True) for path in root.rglob("*") if path.is_file()}
        self.stale = rng.randbytes(4 * SECTOR_BYTES)

    def _get_file(self, descriptor):
        return self.files[Path(f"/proc/self/fd/{descriptor}").readlink()]

    def open(self, path, is_new):
        self.before_each_call()
        descriptor = super().open(path, is_new)
        if is_new:
            self.files[path] = _FileState(b"", False)
        return descriptor

    def write(self, descriptor, data):
        self.before_each_call()
        written = super().write(descriptor, data)
        self._get_file(descriptor).content += data[:written]
        return written

    def remove(self, path):
        self.before_each_call()
        super().remove(path)
        self.files[path].is_removed = True
        self.stale = (self.stale + self.files[path].content)[-50_000:]

    def _advance_clock(self):
        self.clock.now += self.rng.uniform(0, self.MAX_SYNC_SECONDS)
        self.before_each_call()

    def sync(self, descriptor):
        self._advance_clock()
        file = self._get_file(descriptor)
        file.synced_bytes = len(file.content)

    def sync_directory(self, directory):
        self._advance_clock()
        for path, file in list(self.files.items()):
            file.is_listed |= path.parent == directory
            if file.is_removed and path.parent == directory:
                del self.files[path]

    def _tear_content(self, file):
        rng, synced_bytes, size = self.rng, file.synced_bytes, len(file.content)
        content = file.content[: rng.choice([synced_bytes, size, size, rng.randint(synced_bytes, size)])]
        intact_ratio = rng.choice([0, 0.5, 0.9, 1])
        for sector in range(synced_bytes // SECTOR_BYTES * SECTOR_BYTES, len(content), SECTOR_BYTES):
            start, stop = max(sector, synced_bytes), min(sector + SECTOR_BYTES, len(content))
            if rng.random() >= intact_ratio:
                offset = rng.randrange(len(self.stale) // SECTOR_BYTES) * SECTOR_BYTES
                old = self.stale[offset:] if start == sector and rng.random() < 0.5 else bytes(SECTOR_BYTES)
                content[start:stop] = old[: stop - start]
        return content

    def write_crash_image(self, image):
        for path, file in self.files.items():
            if (file.is_listed and not file.is_removed) or self.rng.random() < 0.5:
                target = image / path.relative_to(self.root)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(self._tear_content(file))


class SimulatedRecorder:
    """Calls the store as the recorder's threads do, in simulated time and with random payloads."""

    def __init__(
        self, root, clock=None, disk=None, *, cameras=("cam0",), fps=2, segment=10, key=DEVICE_KEY, **policy
    ):
        create_store(root)
        self.root, self.clock = root, clock or SimulatedClock()
        self.store = Store(root, cameras, key, RetentionPolicy(**policy), self.clock, disk or NoSyncDisk())
        self.catalog = self.store.catalog
        self.fps, self.segment_frames = Fraction(fps), round(segment * fps)
        header = Header(VideoFormat(SIZE, self.fps), 1, 30, Gop(), nonce=0)
        self.writers = [SegmentWriter(self.store, header, WriterStats(camera)) for camera in cameras]
        self.frame_index, self.origin = 0, self.clock.now
        self.written_frames = {}  # by segment, each frame's uptime and payload
        self.payload_bytes = (200, 200)
        self._rng, self._last_maintenance = random.Random(0), 0

    def record(self, seconds, after_each=lambda: None) -> Self:
        clock = self.clock
        for _ in range(round(seconds * self.fps)):
            uptime, is_first = (
                self.origin + float(self.frame_index / self.fps),
                self.frame_index % self.segment_frames == 0,
            )
            clock.now = max(clock.now, uptime)
            for writer in self.writers:
                payload = self._rng.randbytes(self._rng.randint(*self.payload_bytes))
                writer.write(
                    CodedFrame(0, self.fps if is_first else None, uptime, 30, int(is_first), payload)
                )
                name = writer.stats.path.relative_to(self.root)
                self.written_frames.setdefault(name, []).append((uptime, payload))
                writer.sync_if_due()
            self.frame_index += 1
            if clock.now - self._last_maintenance >= 0.2:
                self.drain_maintenance()
            after_each()
        return self

    def drain_maintenance(self):
        self._last_maintenance = self.clock.now
        while self.catalog.run_maintenance():
            pass

    def lock(self, trigger="manual", label=None):
        return self.catalog.lock_window(LockRequest(trigger, label, self.clock.now))[0]

    def stop(self):
        for writer in self.writers:
            writer.close("stopped")
        self.drain_maintenance()
        self.store.close()

    def crash(self):
        """Simulate SIGKILL: nothing more is written."""
        for writer in self.writers:
            writer.abort_segment()
        self.store.fault = "killed"
        self.store.close()


def list_counters(root, locked=None):
    return [s.counter for s in list_store(root).segments if locked in (None, s.is_locked)]
