"""The segments that the recorder owns in a store: their counters, sizes and files."""

import logging
import os
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from mlvcd.codec.container import HEADER_BYTES, MAGIC
from mlvcd.errors import describe_error
from mlvcd.store.disk import Disk
from mlvcd.store.layout import (
    SEGMENT_FILE_PATTERN,
    SEGMENT_SUFFIX,
    get_segment_name,
    list_cameras,
    normalize_camera_name,
)
from mlvcd.store.log import json_lines
from mlvcd.store.segments.entries import StartEntry
from mlvcd.store.segments.summary import SegmentSummary, summarize_segment

log = logging.getLogger(__name__)

MEASURE_BATCH_SIZE = 500  # bounds the time for which a lock request or a writer waits for the mutex
_MAGIC_BY_SUFFIX = {SEGMENT_SUFFIX: MAGIC, json_lines.JOURNAL_SUFFIX: json_lines.START_PREFIX}


class OpenSegment(Protocol):
    """A segment that is being written."""

    counter: int
    camera: str
    uptime: float

    @property
    def byte_count(self) -> int: ...


class StoredSegment(NamedTuple):
    counter: int
    camera: str
    summary: SegmentSummary


def _is_camera_directory(directory: Path) -> bool:
    """False for a directory of copies, whose journals name the camera that they came from."""
    with suppress(OSError):
        for path in directory.glob(f"[0-9]*{json_lines.JOURNAL_SUFFIX}"):
            data = json_lines.read_file(path)
            if start := StartEntry.find_last(data, json_lines.find_header_copy(data) or b""):
                camera = normalize_camera_name(start.camera)
                return camera == normalize_camera_name(directory.name) and not directory.is_symlink()
    return False


def _is_recorder_file(path: Path) -> bool:
    """Checks the magic bytes or the journal. A power cut can leave a file empty or filled with zeros."""
    magic, journal_path = _MAGIC_BY_SUFFIX[path.suffix], path.with_suffix(json_lines.JOURNAL_SUFFIX)
    with suppress(OSError), path.open("rb") as file:
        head = file.read(len(magic))
        return (
            magic.startswith(head)
            or not any(head)
            or bool(json_lines.find_header_copy(json_lines.read_file(journal_path)))
        )
    return False


class SegmentInventory:
    """Segments by counter, which all cameras share. Opening reads only names; sizes follow in batches."""

    def __init__(self, root: Path, cameras: Collection[str], disk: Disk) -> None:
        self._root, self._disk = root, disk
        self.cameras = [n for n in list_cameras(root) if n in cameras or _is_camera_directory(root / n)]
        self.initial_counters: dict[str, list[int]] = {}  # by camera, as found on opening
        for camera in self.cameras:
            matches = map(SEGMENT_FILE_PATTERN.fullmatch, os.listdir(root / camera))  # noqa: PTH208
            self.initial_counters[camera] = sorted({int(match[1]) for match in matches if match})
        self._unmeasured = sorted(set().union(*self.initial_counters.values()))
        self.sizes = dict.fromkeys(self._unmeasured, 0)  # of closed segments, oldest first
        self.open_segments: dict[int, OpenSegment] = {}
        self.latest_counters: dict[str, int] = {}  # the segment that each camera opened last
        self.closed_bytes = 0
        self.shared_bytes = 0  # the marker and the decoders
        self.capacity_bytes = disk.get_total_bytes(root)

    @property
    def byte_count(self) -> int:
        return self.closed_bytes + self.shared_bytes + sum(s.byte_count for s in self.open_segments.values())

    def get_free_bytes(self) -> int:
        return self._disk.get_free_bytes(self._root)

    def add_open_segment(self, segment: OpenSegment) -> None:
        self.open_segments[segment.counter], self.latest_counters[segment.camera] = segment, segment.counter
        self._set_size(segment.counter, 0)  # reserves its position in the order of `sizes`

    @property
    def is_measured(self) -> bool:
        return not self._unmeasured

    def measure_batch(self) -> None:
        for counter in self._unmeasured[-MEASURE_BATCH_SIZE:]:
            self.measure_segment(counter)
        del self._unmeasured[-MEASURE_BATCH_SIZE:]

    def measure_segment(self, counter: int) -> int:
        if counter in self.sizes:
            self._set_size(counter, sum(size for _, size in self._iterate_files(counter)))
        return self.sizes.get(counter, 0)

    def _set_size(self, counter: int, size: int) -> None:
        self.closed_bytes += size - self.sizes.get(counter, 0)
        self.sizes[counter] = size

    def discard_segment(self, counter: int) -> None:
        self.closed_bytes -= self.sizes.pop(counter, 0)

    def _iterate_files(self, counter: int) -> Iterator[tuple[str, int]]:
        for camera in self.cameras:
            for suffix in _MAGIC_BY_SUFFIX:
                path = f"{self._root}/{camera}/{counter:08d}{suffix}"
                try:
                    status = os.lstat(path)
                except OSError:  # the file is absent, or a power cut has corrupted its directory entry
                    continue
                if stat.S_ISREG(status.st_mode):
                    yield path, status.st_size

    def _list_segment_paths(self, counter: int) -> list[Path]:
        """At most one, except in stores from before cameras shared a counter."""
        return [Path(path) for path, _ in self._iterate_files(counter) if path.endswith(SEGMENT_SUFFIX)]

    def find_owned_segment(self, camera: str, counter: int) -> Path | None:
        path = self._root / camera / get_segment_name(counter)
        return path if path in self._list_segment_paths(counter) and _is_recorder_file(path) else None

    def iterate_summaries(self, counters: Iterable[int]) -> Iterator[StoredSegment]:
        for counter in counters:
            for path in self._list_segment_paths(counter):
                with suppress(OSError):
                    yield StoredSegment(counter, path.parent.name, summarize_segment(path))

    def read_journal(self, camera: str, counter: int) -> tuple[bytes, bytes]:
        """A journal and its salt, the segment's header. Either is empty if it cannot be read."""
        segment, data, header = self._root / camera / get_segment_name(counter), b"", None
        with suppress(OSError):
            data = json_lines.read_file(segment.with_suffix(json_lines.JOURNAL_SUFFIX))
            if data and (header := json_lines.find_header_copy(data)) is None and segment.is_file():
                with segment.open("rb") as file:
                    header = file.read(HEADER_BYTES)
        return data, header or b""

    def read_summary(self, counter: int) -> SegmentSummary | None:
        return next((segment.summary for segment in self.iterate_summaries([counter])), None)

    def list_owned_files(self, counter: int, is_in_ledger: bool) -> list[Path]:
        """Unless the ledger has the segment, only files with the recorder's content count."""
        paths = (Path(path) for path, _ in self._iterate_files(counter))
        return [path for path in paths if is_in_ledger or _is_recorder_file(path)]

    def remove_files(self, paths: Collection[Path]) -> None:
        """Segments are removed first, so that a power cut cannot leave a segment without its journal."""
        for suffix in _MAGIC_BY_SUFFIX:
            for path in paths:
                if path.suffix == suffix:
                    try:
                        self._disk.remove(path)
                    except OSError as error:  # one bad file must not stop loop recording
                        log.warning("cannot delete %s", describe_error(error))
            for directory in {path.parent for path in paths if path.suffix == suffix}:
                self._disk.sync_directory(directory)
